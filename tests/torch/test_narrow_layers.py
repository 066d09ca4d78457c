"""bf16 and f16 models, and autocast."""

from copy import deepcopy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch import nn  # noqa: E402

from jitdnn.torch import convert  # noqa: E402
from jitdnn.torch.library import TorchOperator  # noqa: E402
from jitdnn.torch.tensors import as_array  # noqa: E402

IMAGE = 2, 4, 5, 6
LAYERS = {
    "linear": (lambda: nn.Linear(40, 5), (3, 40)),
    "conv": (lambda: nn.Conv2d(4, 3, 3, padding=1), IMAGE),
    "transposed": (lambda: nn.ConvTranspose1d(4, 3, 3, stride=2), (2, 4, 7)),
    "norm": (lambda: nn.BatchNorm2d(4), IMAGE),
    "pool": (lambda: nn.AvgPool2d(3, 1), IMAGE),
    "gru": (lambda: nn.GRU(3, 3), (5, 2, 3)),
}


@pytest.fixture
def calls(monkeypatch):
    """Each call of an operator, with its arguments."""
    seen, call = [], TorchOperator.__call__
    monkeypatch.setattr(TorchOperator, "__call__", lambda *each: seen.append(each) or call(*each))
    return seen


def make(name):
    torch.manual_seed(0)
    layer, shape = LAYERS[name]
    return layer(), torch.randn(shape)


def run(layer, x):
    """The result, the gradients and the buffers."""
    x = x.detach().requires_grad_()
    y = layer(x)
    y = y[0] if isinstance(y, tuple) else y
    dy = (torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y.dtype)
    buffers = [each for each in layer.buffers() if each.is_floating_point()]
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy), *buffers


def assert_rounded_once(found, exact, dtype):
    for ours, theirs in zip(found, exact, strict=True):
        slack = 2e-6 * max(1, theirs.abs().max().item())
        half_step = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(ours.double(), theirs, rtol=half_step, atol=slack)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in LAYERS), ("linear", torch.float16)]
)
def test_narrow_layers(name, dtype, calls):
    layer, x = make(name)
    ours = convert(layer).to(dtype) if name == "conv" else convert(layer.to(dtype))
    exact = make(name)[0].to(dtype).double()
    found = run(ours, x.to(dtype))
    assert len(calls) > 1
    assert {each.dtype for each in found} == {dtype}
    assert_rounded_once(found, run(exact, x.to(dtype).double()), dtype)


@pytest.mark.parametrize("name", ["linear", "norm", "gru"])
def test_opcheck(name, calls):
    layer, x = make(name)
    run(convert(layer).bfloat16(), x.bfloat16())
    for operator, *arguments in list(calls):
        constants = [each.detach() if torch.is_tensor(each) else each for each in arguments]
        torch.library.opcheck(
            operator._registered, constants, test_utils=("test_schema", "test_faketensor")
        )


def test_bf16_crosses_without_a_copy():
    tensor = torch.arange(6.0).bfloat16().view(2, 3).T
    array = as_array(tensor)
    assert array.astype(float).tolist() == tensor.tolist()
    assert array.ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in ("linear", "conv", "transposed", "norm", "pool")),
        ("linear", torch.float16),
    ],
)
def test_autocast_runs_on_jitdnn(name, dtype, calls):
    stock, x = make(name)
    x = x.to(dtype) if name in ("norm", "pool") else x  # as a convolution would hand it over
    ours, exact = convert(deepcopy(stock)), deepcopy(stock).to(dtype).double()
    with torch.autocast("cpu", dtype):
        found, expected = run(ours, x), run(stock, x)
    assert len(calls) > 1
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert_rounded_once(found, run(exact, x.to(dtype).double()), dtype)


def test_autocast_leaves_f64_alone():
    layer, x = make("linear")
    with torch.autocast("cpu"):
        y = convert(layer.double())(x.double())
    assert y.dtype == torch.float64
    assert "jitdnn" in y.grad_fn.name()


def test_autocast_leaves_some_layers_to_pytorch(calls):
    gru, x = make("gru")
    for stock, input in (gru, x), (nn.AvgPool3d(2), torch.randn(1, *IMAGE).bfloat16()):
        with torch.autocast("cpu"):
            found, expected = convert(deepcopy(stock))(input), stock(input)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not calls


def test_autocast_compiles_in_one_graph():
    layer, x = make("linear")
    compiled = torch.compile(convert(layer), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(run(compiled, x), run(layer, x), rtol=0, atol=0)
