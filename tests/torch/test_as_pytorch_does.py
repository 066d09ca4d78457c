"""Memory formats, saved tensors and odd storages, where converted layers act as stock ones."""

import pickle
import weakref
from copy import deepcopy
from itertools import permutations

import pytest

from tests.sweeps import each_value

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import jitdnn.torch.layer  # noqa: E402
from jitdnn.torch import Report, convert, report  # noqa: E402
from jitdnn.torch.library import TorchOperator  # noqa: E402

IMAGE = 2, 3, 6, 6
LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), (4, 5)),
    "conv": (lambda: nn.Conv2d(3, 4, 3, padding=1), IMAGE),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), (2, 3, 4, 3)),
    "norm": (lambda: nn.BatchNorm2d(3), IMAGE),
    "frozen norm": (lambda: nn.BatchNorm2d(3).eval(), IMAGE),
    "average": (lambda: nn.AvgPool2d(3, 2, 1), IMAGE),
    "gru": (lambda: nn.GRU(3, 3), (5, 2, 3)),
}


def twins(name):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    stock = build()
    return stock, convert(deepcopy(stock)), torch.randn(shape)


def output(layer, x):
    y = layer(x)
    return y[0] if isinstance(y, tuple) else y


def results(layer, x):
    y = output(layer, x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def layouts(shape):
    """Every order of the axes: dense, with gaps, and broadcast."""
    for order in permutations(range(len(shape))):
        dense = torch.empty_permuted(shape, order).zero_()
        yield dense
        yield torch.empty_permuted((*shape[:-1], 2 * shape[-1]), order).zero_()[..., ::2]
        yield dense[:1].expand(shape)


def telling_strides(y):
    return [stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1]


@each_value
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "BatchNorm", "MaxPool", "AvgPool"])
def test_results_have_pytorchs_memory_format_for_any_strides(kind, axes, monkeypatch):
    # Allocation decides the format, so the test need not compile a kernel for each layout.
    def allocate(operator, *arguments):
        return torch._library.simple_registry.singleton.find(
            f"jitdnn::{operator._name}"
        ).fake_impl.kernel(*arguments)

    monkeypatch.setattr(TorchOperator, "__call__", allocate)
    for leading in (2, 3), (1, 3), (2, 1), (3,):
        channels = leading[-1]
        sizes = {"BatchNorm": [channels], "MaxPool": [2], "AvgPool": [2]}.get(
            kind, [channels, 4, 2]
        )
        stock = getattr(nn, f"{kind}{axes}d")(*sizes).eval()
        ours = convert(deepcopy(stock))
        for number, x in enumerate(layouts((*leading, *(4, 5, 6)[:axes]))):
            try:
                expected = stock(x.requires_grad_(number % 2 == 0))
            except (RuntimeError, ValueError):  # Some take no input without a batch.
                continue
            assert telling_strides(ours(x)) == telling_strides(expected), (x.shape, x.stride())


@pytest.mark.parametrize(
    ("layer", "shape", "order"),
    [
        (nn.Conv3d(3, 4, 3), (2, 3, 5, 6, 6), (0, 2, 1, 3, 4)),
        (nn.AvgPool1d(2), (2, 3, 8), (0, 2, 1)),
        (nn.AvgPool3d(2), (2, 3, 4, 4, 4), (0, 2, 3, 4, 1)),
    ],
    ids=str,
)
def test_values_in_unusual_formats(layer, shape, order):
    x = torch.empty_permuted(shape, order).normal_()
    assert_close(convert(deepcopy(layer))(x), layer(x), check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.fixture
def nan_in_new_tensors():
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize("creates_graph", [False, True])
@pytest.mark.parametrize(
    ("name", "wanted", "unread"),
    [
        *((name, "input", "input bias") for name in ("linear", "conv", "frozen norm")),
        *((name, "weight", "weight bias") for name in ("linear", "conv", "norm", "frozen norm")),
        *((name, "bias", "input weight bias") for name in LAYERS if name not in ("average", "gru")),
        ("norm", "input", "bias"),
        ("average", "input", "input"),
        ("gru", "input", "input bias_ih_l0 bias_hh_l0"),
    ],
)
def test_what_no_gradient_reads_may_change(name, wanted, unread, creates_graph, nan_in_new_tensors):
    def gradient(layer, x, changed):
        x = x.clone()
        tensors = {"input": x, **dict(layer.requires_grad_(False).named_parameters())}
        tensors[wanted].requires_grad_()
        loss = output(layer, x).sin().sum()
        for each in changed:
            tensors[each].detach().fill_(torch.nan)
        found = torch.autograd.grad(loss, tensors[wanted], create_graph=creates_graph)
        if creates_graph:
            found += torch.autograd.grad(found[0].square().sum(), tensors[wanted])
        return found

    stock, ours, x = twins(name)
    assert_close(gradient(ours, x, unread.split()), gradient(stock, x, []), rtol=1e-3, atol=1e-3)


def test_a_frozen_layer_does_not_keep_its_input_alive():
    _, ours, x = twins("linear")
    h = x.requires_grad_() + 1
    y, storage = ours.requires_grad_(False)(h), weakref.ref(h.untyped_storage())
    del h
    assert y.requires_grad
    assert storage() is None


def shifted(tensor, offset):
    """A copy that begins so many bytes into a buffer."""
    buffer = bytearray(offset + tensor.nbytes)
    copy = torch.frombuffer(buffer, dtype=tensor.dtype, offset=offset).view(tensor.shape)
    return copy.copy_(tensor.detach())


@pytest.mark.parametrize(
    "disguise", [lambda t: shifted(t, 1), lambda t: torch._neg_view(-t)], ids=["shifted", "negated"]
)
@pytest.mark.parametrize("name", LAYERS)
def test_unaligned_and_lazily_negated_tensors_run_on_jitdnn(name, disguise):
    stock, ours, x = twins(name)
    for key, each in list(ours.named_parameters()):
        setattr(ours, key, nn.Parameter(disguise(each.detach())))
    assert_near(results(ours, disguise(x)), results(stock, x))
    assert report(ours).ran == ("",)


def test_an_unaligned_weight_is_read_where_it_lies():
    _, ours, x = twins("linear")
    ours.weight = nn.Parameter(weight := shifted(ours.weight, 2))
    convert(ours)(x)
    weight.zero_()
    assert_close(ours(x), ours.bias.expand(4, 3))


def at_an_offset(tensor):
    return torch.cat([tensor.detach().flatten()] * 2)[tensor.numel() :].view(tensor.shape)


@pytest.mark.parametrize("name", LAYERS)
def test_a_freed_storage_is_an_error(name):
    stock, _, _ = twins(name)
    for key in "input", *stock.state_dict().keys() - {"num_batches_tracked"}:
        _, ours, x = twins(name)
        tensor = x if key == "input" else getattr(ours, key)
        tensor.data = at_an_offset(tensor)
        tensor.untyped_storage().resize_(0)
        for casts in False, True:
            with torch.autocast("cpu", enabled=casts), pytest.raises(RuntimeError, match="freed"):
                ours(x)


@pytest.mark.parametrize("creates_graph", [False, True])
@pytest.mark.parametrize("freed", ["weight", "input", "gradient"])
@pytest.mark.parametrize("name", ["linear", "conv", "norm"])
def test_so_is_one_that_is_freed_before_the_backward_pass(name, freed, creates_graph):
    _, ours, x = twins(name)
    ours.weight.data = at_an_offset(ours.weight)
    y = ours(x := at_an_offset(x).requires_grad_())
    tensors = {"weight": ours.weight, "input": x, "gradient": at_an_offset(y)}
    tensors[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.autograd.grad(y, [x, ours.weight], tensors["gradient"], create_graph=creates_graph)


@pytest.mark.parametrize("switch", ["argument", "variable"])
def test_direct_convolution_keeps_nan_in_its_windows(switch, monkeypatch):
    stock, x = nn.Conv1d(16, 16, 3), torch.randn(1, 16, 66)
    x[..., 63:] = torch.nan
    ours = convert(deepcopy(stock))
    ours(x)
    if switch == "variable":
        monkeypatch.setenv("JITDNN_CONV_ALGORITHM", "direct")
    else:
        ours = convert(pickle.loads(pickle.dumps(convert(ours, algorithm="direct"))))
    assert_near(ours(x)[..., :61], stock(x)[..., :61])
    with pytest.raises(ValueError, match="algorithm is 'fft'"):
        convert(ours, algorithm="fft")


def test_a_saved_graph_that_names_no_algorithm_still_runs():
    stock, _, x = twins("conv")

    class Graph(nn.Conv2d):
        def forward(self, x):
            settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
            return torch.ops.jitdnn.convolution(x, self.weight, self.bias, *settings)

    (graph := deepcopy(stock)).__class__ = Graph
    assert_near(results(graph, x), results(stock, x))


def test_autocast_casts_a_weight_once_in_a_region(monkeypatch):
    _, ours, x = twins("linear")
    weights, call = [], TorchOperator.__call__
    monkeypatch.setattr(
        TorchOperator, "__call__", lambda *each: weights.append(each[2]) or call(*each)
    )
    with torch.no_grad(), torch.autocast("cpu"):
        ours(x), ours(x)
        assert weights[0] is weights[1]
        ours.weight.zero_()
        assert_close(ours(x), ours.bias.bfloat16().expand(4, 3))
    cast = weakref.ref(weights.pop())
    assert cast() is None
    ours.weight.data.fill_(1)  # which no version counter sees
    with torch.no_grad(), torch.autocast("cpu"):
        ours(x)
        assert (weights[-1] == 1).all()
        with torch.enable_grad():
            ours(x).sum().backward()
    assert ours.weight.grad.any()


@pytest.mark.parametrize("name", ["linear", "conv", "transposed", "gru"])
def test_bf16_products_are_left_to_amx(name, monkeypatch):
    monkeypatch.setattr(jitdnn.torch.layer, "AMX_TYPES", (torch.bfloat16,))
    stock, ours, x = (each.bfloat16() for each in twins(name))
    assert_close(ours(x), stock(x), rtol=0, atol=0)
    assert "AMX" in report(ours).declined[""]


def test_the_report_is_a_short_table_of_what_ran(monkeypatch):
    monkeypatch.setitem(jitdnn.torch.layer.LEAST_WORK, "batch_norm", 100)
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.ReLU()) for _ in range(50)]
    model = convert(nn.Sequential(*blocks))
    model[:40](torch.randn(4, 5))
    assert str(found := report(model)).splitlines() == [
        "Layers on jitdnn: 60. Left to PyTorch: 90.",
        "Runs on  Kind         Count  First  Note",
        "jitdnn   Linear       40     0.0",
        "jitdnn   Linear       10     40.0   no eager call yet",
        "jitdnn   BatchNorm1d  10     40.1   no eager call yet",
        "PyTorch  BatchNorm1d  40     0.1    the input is too small to gain",
        "PyTorch  ReLU         50     0.2    jitdnn does not replace ReLU",
    ]
    assert list(map(len, (found.converted, found.left, found.ran))) == [100, 50, 40]


def test_a_report_that_was_pickled_with_two_fields_still_prints():
    old = Report.__new__(Report)
    vars(old).update(converted=("0",), left={"1": "a reason"})
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded == Report(("0",), {"1": "a reason"})
    assert "a reason" in str(loaded)
