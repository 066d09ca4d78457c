"""Each converted layer against its stock twin."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from jitdnn.torch import convert  # noqa: E402

LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), (4, 5)),
    "linear, vector": (lambda: nn.Linear(5, 3, bias=False), (5,)),
    "linear, sequence": (lambda: nn.Linear(5, 3), (2, 4, 5)),
    "conv1d, unbatched": (lambda: nn.Conv1d(4, 6, 3, 2, "valid", groups=2), (4, 9)),
    "conv2d": (lambda: nn.Conv2d(3, 4, 3, padding=1), (2, 3, 6, 6)),
    "conv2d, uneven same": (lambda: nn.Conv2d(3, 4, (2, 3), 1, "same", (1, 2)), (2, 3, 5, 6)),
    "conv2d, reflect": (lambda: nn.Conv2d(3, 4, 3, 1, 1, padding_mode="reflect"), (2, 3, 6, 6)),
    "conv2d, circular": (
        lambda: nn.Conv2d(3, 4, 3, 1, "same", padding_mode="circular"),
        (2, 3, 6, 6),
    ),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, bias=False), (2, 2, 3, 4, 3)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2, dilation=2), (4, 5)),
    "transposed 2d": (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), (2, 3, 4, 3)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 3, 2, bias=False), (2, 2, 2, 3, 2)),
    "batch norm": (lambda: nn.BatchNorm2d(3), (2, 3, 6, 6)),
    "batch norm, frozen": (lambda: nn.BatchNorm2d(3).eval(), (2, 3, 6, 6)),
    "batch norm, cumulative": (lambda: nn.BatchNorm1d(3, momentum=None, affine=False), (5, 3)),
    "batch norm, untracked": (
        lambda: nn.BatchNorm3d(3, track_running_stats=False).eval(),
        (2, 3, 2, 3, 2),
    ),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), (2, 3, 6, 6)),
    "max pool, ceil": (lambda: nn.MaxPool1d(2, 3, dilation=2, ceil_mode=True), (3, 11)),
    "max pool 3d": (lambda: nn.MaxPool3d((1, 2, 2)), (2, 3, 2, 4, 5)),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1), (2, 3, 6, 6)),
    "average pool, ceil": (lambda: nn.AvgPool1d(3, 2, 1, True, False), (2, 3, 8)),
}
IMAGE_LAYERS = ["conv2d", "transposed 2d", "batch norm", "max pool", "average pool"]


def twins(name, dtype=torch.float32):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    stock = build()
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    ours = convert(copy.deepcopy(stock))
    return stock.to(dtype), ours.to(dtype), torch.randn(shape, dtype=dtype)


def ran_on_jitdnn(result):
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
    return any("jitdnn" in node.name() for node in nodes)


def run(layer, x, **options):
    x = x.detach().requires_grad_()
    y = layer(x, **options)
    dy = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)


def assert_same(stock, ours, x, **options):
    expected, found = run(stock, x, **options), run(ours, x, **options)
    assert ran_on_jitdnn(found[0])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    return found


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_results_gradients_and_buffers_match(name):
    stock, ours, x = twins(name)
    for scale in 1, 2:
        assert all(each.is_contiguous() for each in assert_same(stock, ours, scale * x))


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_channels_last_stays_channels_last(name):
    stock, ours, x = (each.to(memory_format=torch.channels_last) for each in twins(name))
    y, dx, *gradients = assert_same(stock, ours, x)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert dx.stride() == x.stride()
    assert [each.stride() for each in gradients] == [each.stride() for each in ours.parameters()]


def test_each_gradient_has_the_layout_of_its_tensor():
    stock, ours, x = twins("conv2d")
    _, dx, dw, _ = assert_same(stock, ours.to(memory_format=torch.channels_last), x)
    assert dx.stride() == x.stride()
    assert dw.stride() == ours.weight.stride()


@pytest.mark.parametrize("name", ["linear", "conv2d", "batch norm", "max pool"])
def test_sliced_inputs_and_broadcast_gradients(name):
    stock, ours, x = twins(name)
    wide = torch.cat([x, x + 1], -1).requires_grad_()
    found, expected = (torch.autograd.grad(f(wide[..., ::2]).sum(), wide) for f in (ours, stock))
    torch.testing.assert_close(found, expected)


def test_settings_that_are_assigned_later():
    stock, ours, x = twins("conv2d")
    for layer in stock, ours:
        layer.stride, layer.dilation, layer.padding = 1, 2, "same"
    assert_same(stock, ours, x)


def test_a_transposed_weight_gets_a_transposed_gradient():
    stock, ours, x = twins("linear")
    ours.weight = nn.Parameter(ours.weight.T.contiguous().T)
    assert assert_same(stock, ours, x)[2].stride() == (1, 3)


def test_output_size():
    stock, ours, x = twins("transposed 2d")
    assert assert_same(stock, ours, x, output_size=(7, 6))[0].shape[2:] == (7, 6)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", ["linear", "batch norm, frozen", *IMAGE_LAYERS])
def test_first_and_second_derivatives_in_f64(name):
    _, ours, x = twins(name, torch.float64)
    names = [name for name, _ in ours.named_parameters()]

    def function(x, *parameters):
        return torch.func.functional_call(ours, dict(zip(names, parameters, strict=True)), x)

    inputs = x.requires_grad_(), *ours.parameters()
    assert ran_on_jitdnn(function(*inputs))
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "name", ["linear", "conv2d", "batch norm", "batch norm, frozen", "max pool", "average pool"]
)
def test_every_operator_passes_opcheck(name, monkeypatch):
    from jitdnn.torch.library import TorchOperator

    calls, call = [], TorchOperator.__call__
    with monkeypatch.context() as patch:
        patch.setattr(TorchOperator, "__call__", lambda *each: calls.append(each) or call(*each))
        _, ours, x = twins(name)
        run(ours, x.to(memory_format=torch.channels_last) if x.dim() == 4 else x)

    (forward, *arguments), *backward_calls = calls
    torch.library.opcheck(forward._registered, arguments)
    assert backward_calls
    for backward, *arguments in backward_calls:
        constants = [each.detach() if torch.is_tensor(each) else each for each in arguments]
        torch.library.opcheck(backward._registered, constants)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(5, 3), (4, 6)),
        (nn.Linear(5, 3), ()),
        (nn.Conv2d(3, 4, 3), (2, 2, 6, 6)),
        (nn.Conv2d(3, 4, 3), (2, 3, 2, 6)),
        (nn.Conv2d(3, 4, 3), (3, 6)),
        (nn.Conv2d(3, 4, 3, padding=-1), (2, 3, 8, 8)),
        (nn.Conv2d(3, 4, 3, stride=0), (2, 3, 8, 8)),
        (nn.ConvTranspose2d(3, 4, 3, output_padding=1), (2, 3, 4, 4)),
        (nn.BatchNorm2d(3), (2, 4, 6, 6)),
        (nn.BatchNorm2d(3), (1, 3, 1, 1)),
        (nn.BatchNorm2d(3), (2, 3, 6)),
        (nn.MaxPool2d(3), (2, 3, 2, 6)),
        (nn.MaxPool2d(2, padding=2), (2, 3, 6, 6)),
        (nn.AvgPool2d(2), (6, 6)),
    ],
    ids=str,
)
def test_a_bad_call_raises_pytorchs_own_error(layer, shape):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
        layer(torch.ones(shape))
    with pytest.raises(expected.type) as found:
        convert(copy.deepcopy(layer))(torch.ones(shape))
    assert str(found.value) == str(expected.value)
