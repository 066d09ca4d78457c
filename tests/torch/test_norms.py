"""Converted layer, group, instance and RMS norms, against the stock ones."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from jitdnn.torch import convert, report  # noqa: E402

NORMS = {
    "layer": (nn.LayerNorm((4, 5)), (2, 3, 4, 5)),
    "plain layer": (nn.LayerNorm(5, elementwise_affine=False), (5,)),
    "group": (nn.GroupNorm(2, 6), (2, 6, 5)),
    "instance": (nn.InstanceNorm2d(3, affine=True), (2, 3, 4, 5)),
    "instance with no batch": (nn.InstanceNorm1d(3), (3, 7)),
    "rms": (nn.RMSNorm((4, 5)), (3, 4, 5)),
    "plain rms": (nn.RMSNorm(5, 0.1, elementwise_affine=False), (3, 5)),
}


def twins(name, dtype=torch.float32):
    torch.manual_seed(0)
    stock = copy.deepcopy(NORMS[name][0]).to(dtype)
    for each in stock.parameters():
        nn.init.normal_(each)
    x = torch.randn(NORMS[name][1], dtype=dtype, requires_grad=True)
    return stock, convert(copy.deepcopy(stock)), x


def with_gradients(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y, [x, *layer.parameters()], x.detach().cos())


@pytest.mark.parametrize("name", NORMS)
def test_values_and_gradients(name):
    stock, ours, x = twins(name)
    for _ in range(2):  # The second call is replayed.
        assert_close(with_gradients(ours, x), with_gradients(stock, x))
    assert report(ours).ran
    with torch.no_grad():
        assert_close(ours(x), stock(x), check_stride=True)


def test_a_group_norm_trains_with_channels_last():
    stock = nn.GroupNorm(2, 6)
    ours = convert(copy.deepcopy(stock))
    x = torch.arange(240.0).sin().reshape(2, 4, 5, 6).movedim(-1, 1).requires_grad_()
    assert_close(with_gradients(ours, x), with_gradients(stock, x), check_stride=True)
    assert report(ours).ran


def test_a_narrow_layer_norm_trains_on_jitdnn():
    stock, ours, x = twins("layer", torch.float16)
    expected = with_gradients(stock.float(), x.float())
    assert_close(with_gradients(ours, x), expected, atol=5e-3, rtol=5e-3, check_dtype=False)
    assert report(ours).ran


@pytest.mark.parametrize("name", ["group", "instance", "layer", "rms"])
@torch.no_grad()
def test_other_strides_and_wrong_shapes_are_as_in_pytorch(name):
    stock, ours, x = twins(name)
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert_close(ours(last), stock(last), check_stride=True)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        stock(x.new_ones(2, 7, 7, 7))
    with pytest.raises(expected.type) as found:
        ours(x.new_ones(2, 7, 7, 7))
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(("name", "size"), [("layer_norm", 1), ("group_norm", 2), ("rms_norm", 1)])
def test_the_operators_have_second_derivatives(name, size):
    x, *parameters = (torch.randn(n, dtype=torch.float64) for n in ((3, 4, 4), 4, 4))
    inputs = [each.requires_grad_() for each in (x, *parameters[: 1 if name == "rms_norm" else 2])]

    def function(*tensors):
        found = getattr(torch.ops.jitdnn, name)(*tensors, size, 1e-5)
        return found if name == "rms_norm" else found[0]

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_running_statistics_of_instances_are_left():
    layer = convert(nn.InstanceNorm2d(3, track_running_stats=True))
    assert "running statistics" in report(layer).left[""]


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3, 3, 3), (2, 4, 3, 3)])
@pytest.mark.parametrize("kind", [nn.InstanceNorm2d, nn.BatchNorm2d])
def test_a_wrong_rank_or_count_of_channels_gets_pytorchs_error(kind, shape):
    stock, messages = kind(3, affine=True).eval(), []
    for layer in stock, convert(copy.deepcopy(stock)):
        with pytest.raises((ValueError, RuntimeError)) as raised:
            layer(torch.ones(shape))
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
