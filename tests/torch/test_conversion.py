"""A converted model in the rest of PyTorch."""

import copy
import io
import pickle
from collections import defaultdict

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from jitdnn.torch import convert, report, revert  # noqa: E402
from jitdnn.torch.library import TorchOperator  # noqa: E402


def network():
    torch.manual_seed(0)
    features = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 5), nn.ReLU(True))


@pytest.fixture
def stock():
    return network()


@pytest.fixture
def ours():
    return convert(network())


@pytest.fixture
def x():
    return torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def calls(monkeypatch):
    """The names of the operators that have been called."""
    names, call = [], TorchOperator.__call__
    monkeypatch.setattr(
        TorchOperator, "__call__", lambda *each: names.append(each[0]._name) or call(*each)
    )
    return names


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_layers_parameters_and_keys_stay_the_same_objects(stock):
    modules, state = list(stock.modules()), stock.state_dict(keep_vars=True)
    assert convert(convert(stock)) is stock
    assert list(stock.modules()) == modules
    assert list(stock.state_dict()) == list(state)
    assert all(each is state[key] for key, each in stock.state_dict(keep_vars=True).items())
    assert isinstance(stock[0], nn.Conv2d)
    assert repr(stock[0]).startswith("jitdnn.Conv2d(3, 4")


def test_an_optimizer_and_hooks_from_before_keep_working(stock, x):
    model, seen = network(), []
    optimizers = [torch.optim.SGD(each.parameters(), 0.01, 0.9) for each in (stock, model)]
    model[0].register_forward_hook(lambda *_: seen.append("forward"))
    model[5].weight.register_hook(lambda _: seen.append("backward"))
    convert(model)
    for each, optimizer in 3 * list(zip((stock, model), optimizers, strict=True)):
        optimizer.zero_grad()
        each(x).square().sum().backward()
        optimizer.step()
    assert_near(model.state_dict(), stock.state_dict())
    assert seen == 3 * ["forward", "backward"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(stock, ours, x, calls, mode):
    with mode():
        assert_near(ours(x), stock(x))
        assert_near(ours.eval()(x), stock.eval()(x))
        assert not ours(x).requires_grad
    assert len(calls) == 3 * 4


def test_only_the_needed_gradients_are_computed(ours, x, calls):
    ours[5].requires_grad_(False)
    ours(x).sum().backward()
    assert [name for name in calls if name.startswith(("linear_", "convolution_"))] == [
        "linear_backward_data",
        "convolution_backward_weights",
    ]


def test_a_weight_that_changed_before_backward_is_noticed(ours, x):
    loss = ours(x).sum()
    with torch.no_grad():
        ours[5].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_training_pass_may_come_between_an_evaluation_and_its_backward(stock, ours, x):
    loss = ours.eval()(x).square().sum()
    ours.train()(x)
    assert_near(torch.autograd.grad(loss, list(ours.parameters())), gradients(stock.eval(), x))


def test_inputs_and_results_can_still_be_resized(ours, x):
    with torch.no_grad():
        y = ours[0](x)
    assert x.resize_(1000).numel() == y.resize_(1000).numel()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_copies_are_converted_and_independent(stock, ours, x, duplicate):
    twin = duplicate(ours)
    nn.init.zeros_(ours[0].weight)
    assert report(twin).converted == ("0", "1", "3", "5")
    assert_near(gradients(twin, x), gradients(stock, x))


def test_a_shared_layer_and_its_second_derivative():
    layer = nn.Linear(4, 4)
    stock, x = nn.Sequential(layer, nn.Tanh(), layer), torch.randn(3, 4)
    ours = convert(copy.deepcopy(stock))

    def penalty_gradients(model):
        (dw,) = torch.autograd.grad(model(x).square().sum(), model[0].weight, create_graph=True)
        return dw, torch.autograd.grad(dw.square().sum(), list(model.parameters()))

    assert ours[0] is ours[2]
    assert_near(gradients(ours, x), gradients(stock, x))
    assert_near(penalty_gradients(ours), penalty_gradients(stock))


@pytest.mark.parametrize("converts_first", [False, True])
def test_parametrizations(stock, x, calls, converts_first):
    parametrizations.weight_norm(stock[0])
    if converts_first:
        parametrizations.weight_norm((ours := convert(network()))[0])
    else:
        ours = convert(copy.deepcopy(stock))
    expected = gradients(stock, x)
    assert not calls
    assert_near(gradients(ours, x), expected)
    assert "convolution" in calls
    parametrize.remove_parametrizations(ours[0], "weight")
    assert "0" in report(ours).converted
    assert_near(ours(x), stock(x))


def test_the_report_says_what_was_left_and_why():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(2, 2)
    patched.forward = torch.neg
    left = Doubled(2, 2), nn.LazyLinear(2), patched, nn.MaxPool2d(2, return_indices=True), nn.GELU()
    found = report(convert(nn.Sequential(nn.Linear(2, 2), *left)))
    assert found.converted == ("0",)
    causes = "subclass of Linear", "no shape", "replaced", "return_indices", "GELU"
    for (name, reason), cause in zip(found.left.items(), causes, strict=True):
        assert cause in reason
        assert [name, reason] in [line.split(maxsplit=4)[3:] for line in str(found).splitlines()]
    assert type(left[0]) is Doubled
    assert report(nn.Linear(2, 2)).left == {"": "convert has not been called on it"}


def test_a_filter_chooses_the_layers(stock):
    convert(stock, filter=lambda name, layer: name == "0" or isinstance(layer, nn.Linear))
    assert report(stock).converted == ("0", "5")
    assert report(revert(stock, filter=lambda name, _: name == "5")).converted == ("0",)
    with pytest.raises(TypeError, match="filter must be a function"):
        convert(stock, filter=["0"])


def test_reverting_leaves_no_trace(stock, ours, x, calls):
    convert(ours, algorithm="direct")(x)
    assert revert(ours) is ours
    assert b"jitdnn" not in pickle.dumps(ours)
    parametrizations.weight_norm(convert(ours)[0])
    calls.clear()
    assert_near(revert(ours)(x), stock(x))
    assert not calls
    assert type(parametrize.remove_parametrizations(ours[0], "weight")) is nn.Conv2d


def test_small_layers_give_pytorchs_own_bits(monkeypatch, stock, ours, x, calls):
    monkeypatch.setattr("jitdnn.torch.layer.LEAST_WORK", defaultdict(lambda: 1 << 20))
    for training in True, False:
        found, expected = (gradients(each.train(training), x) for each in (ours, stock))
        assert_close(found, expected, rtol=0, atol=0)
    assert not calls
    assert set(report(ours).declined.values()) == {"the input is too small to gain"}
    assert not report(copy.deepcopy(ours)).declined


@pytest.mark.parametrize(
    ("layer", "shape", "dtype"),
    [
        (nn.BatchNorm1d(4), (256, 4, 1024), torch.bfloat16),
        (nn.BatchNorm1d(512), (2048, 512), torch.float32),
        (nn.LayerNorm(1024), (4096, 1024), torch.float64),
        (nn.GroupNorm(2, 4), (1024, 4, 1024), torch.bfloat16),
        (nn.MaxPool1d(2), (8, 64, 1024), torch.float32),
    ],
)
def test_large_calls_that_would_lose_stay_with_pytorch(monkeypatch, layer, shape, dtype):
    monkeypatch.undo()
    layer, x = layer.to(dtype), torch.randn(shape[1:], dtype=dtype).expand(shape).contiguous()
    model = convert(nn.Sequential(copy.deepcopy(layer)))
    assert_close(model(x), layer(x), rtol=0, atol=0)
    assert "faster" in report(model).declined["0"]


@torch.no_grad()
def test_a_repeated_call_follows_its_own_tensors():
    layer, a, b = convert(nn.Linear(6, 6)), torch.randn(6, 6), torch.randn(6, 6)
    strided = torch.randn(2, 2, 3, 6).transpose(1, 2)
    for x in layer.weight, a, b, layer.weight, torch._neg_view(a), a.T, strided[0], strided[1]:
        layer.bias.add_(1)
        assert_near(layer(x), nn.functional.linear(x, layer.weight, layer.bias))


def test_only_a_module_can_be_converted(stock):
    with pytest.raises(TypeError, match="model is a OrderedDict, not a torch"):
        convert(stock.state_dict())


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
        return tuple(torch.autograd.forward_ad.unpack_dual(dual))


OTHER_USES = {
    "forward mode": forward_mode,
    "vmap": lambda model, x: torch.vmap(model.eval())(torch.stack([x, -x])),
    "jacrev": lambda model, x: torch.func.jacrev(model.eval())(x),
    "complex": lambda model, x: nn.Module.to(model[0], torch.complex64)(x * 1j),
    "meta": lambda model, x: model.to("meta")(x.to("meta")).shape,
    "sparse": lambda model, x: model[5](x.view(-1, 36).to_sparse()),
    "empty": lambda model, x: model.eval()(x[:0]),
    "export": lambda model, x: torch.export.export(model.eval(), (x,)).module()(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model[0])(x),
}
if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has dropped it.
    OTHER_USES["trace"] = lambda model, x: torch.jit.trace(model.eval(), x, check_trace=False)(-x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", OTHER_USES.values(), ids=OTHER_USES)
def test_other_uses_get_the_stock_forward(stock, ours, x, calls, use):
    assert_close(use(ours, x), use(stock, x), rtol=0, atol=0)
    assert not calls


def test_checkpointing(stock, ours, x):
    from torch.utils.checkpoint import checkpoint

    checkpoint(ours, x, use_reentrant=False).square().sum().backward()
    assert_near(tuple(each.grad for each in ours.parameters()), gradients(stock, x))


def test_compile_takes_the_operators_in_one_graph(stock, ours, x):
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for batch in x, torch.cat([x, x.cos()]):  # The second makes the batch size symbolic.
        with torch.profiler.profile() as profile:
            found = gradients(compiled, batch)
        assert_near(found, gradients(stock, batch))
        assert {event.name for event in profile.events()} >= {
            f"jitdnn::{name}"
            for name in ("convolution", "convolution_backward_weights", "linear", "max_pool")
        }
    assert_near(ours.state_dict(), stock.state_dict())


def test_layers_leave_small_tensors_to_pytorch(monkeypatch):
    monkeypatch.undo()
    for layer in nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8):
        convert(layer)
        small, large = (torch.randn(1, 8, n, n, requires_grad=True) for n in (8, 400))
        assert "jitdnn" not in layer(small).grad_fn.name()
        assert "jitdnn" in layer(large).grad_fn.name()


def test_compile_takes_images_of_any_size():
    stock = nn.Sequential(nn.BatchNorm2d(4))
    ours = convert(nn.Sequential(nn.BatchNorm2d(4)))
    compiled = torch.compile(ours, backend="aot_eager", dynamic=True)
    for x in torch.randn(2, 4, 5, 6), torch.randn(2, 4, 7, 3):
        assert_close(compiled(x), stock(x))


def test_a_channels_last_weight_gives_channels_last_output():
    layer, x = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), torch.randn(2, 3, 6, 6)
    expected = layer(x)
    assert_close(convert(layer)(x), expected, check_stride=True)


def test_pytorch_words_the_error_for_a_misshapen_recurrent_weight():
    layer = convert(nn.GRU(3, 4))
    layer.weight_ih_l0 = nn.Parameter(torch.ones(12, 5))
    with pytest.raises(RuntimeError):
        layer(torch.ones(2, 1, 3))
