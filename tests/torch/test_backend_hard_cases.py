"""The kinds of whole network that have broken other graph compilers."""

import math
from types import SimpleNamespace

import pytest

from jitdnn.codegen.target import TARGETS
from jitdnn.graph.program import stopwatch
from tests.sweeps import slow
from tests.torch.backend import as_eager, compiled, fresh_compiler  # noqa: F401

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
attend = F.scaled_dot_product_attention


def equations(f, *inputs):
    """Those of the kernels that a call runs."""
    token = stopwatch.set(laps := [])
    try:
        f(*inputs)
    finally:
        stopwatch.reset(token)
    return [step.equation for program, _ in laps for step in program.steps]


class Sharing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))
        for tensor in self.norms.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, x):
        y = self.conv(x)
        return y, y.relu(), self.norms[0](self.conv(x + 1)), self.norms[1](self.conv(x + 2))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_fused_value_and_folded_weights_are_needed_elsewhere(freeze):
    as_eager(Sharing().eval(), torch.randn(2, 4, 5, 5), freeze=freeze)


@slow
def test_residuals_that_broadcast_or_are_read_again():
    def f(x, w, channels):
        broadcast = F.conv2d(x, w) + channels, F.conv2d(channels, w) + x
        return *broadcast, (F.conv2d(x, w * 2) + x) * x

    as_eager(f, torch.randn(2, 4, 5, 5), torch.randn(4, 4, 1, 1), torch.randn(1, 4, 1, 1))


def test_padded_zeros_count_as_data():
    def f(x):
        padded = F.pad(x, (1, 1, 1, 1))
        return F.avg_pool2d(padded, 3, 1, count_include_pad=False), F.max_pool2d(padded, 2)

    as_eager(f, -torch.rand(1, 2, 4, 4) - 1)


@slow
def test_what_only_looks_like_attention():
    def f(q, k, v):
        shown = (k @ q.mT / math.sqrt(8)).softmax(-1)
        return (q @ k.mT * 0.7).softmax(-1) @ v, (q @ v.mT).softmax(-2) @ k, shown @ v, shown

    as_eager(f, *[torch.randn(1, 2, 5, 8) for _ in range(3)])


@slow
def test_masked_rows():
    def f(q, k, v, seen, added):
        spelled = (q @ k.mT + added).softmax(-1) @ v
        return attend(q, k, v, seen), attend(q, k, v, added), spelled

    q, k, v = (torch.randn(1, 2, 5, 8) for _ in range(3))
    seen, added = torch.ones(5, 5, dtype=torch.bool), torch.zeros(5, 5)
    seen[1], added[2] = False, torch.finfo().min
    as_eager(f, q, k, v, seen, added)
    q[0, 0, 3, 0] = math.nan
    for y in compiled(f, fullgraph=True)(q, k, v, seen, added):
        assert y[0, 0, 3].isnan().all()
        assert y.isnan().sum() == 8


@slow
def test_causal_attention_of_unequal_lengths():
    def f(short, long):
        return attend(short, long, long, is_causal=True), attend(long, short, short, is_causal=True)

    as_eager(f, torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8))


@slow
def test_sizes_0_and_1():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(1))
    fast, parameters = compiled(model, dynamic=True), list(model.parameters())
    for shape in (2, 9, 4), (2, 1, 4), (0, 9, 4):
        x = torch.randn(shape)
        results = fast(x), model(x)
        assert_close(*results)
        assert_close(*[torch.autograd.grad(y.square().sum(), parameters) for y in results])


@slow
def test_negative_integers_and_indices_past_2_to_the_24():
    def f(a, b, table, place):
        quotients = a // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b)
        return *quotients, table[place + 1], place * 3 + 1

    table = torch.zeros((1 << 24) + 4, dtype=torch.uint8)
    table[-3] = 7
    a, b = torch.tensor([7, -7, 7, -7, 0]), torch.tensor([2, 2, -2, -2, -3])
    as_eager(f, a, b, table, torch.tensor([1 << 24]))


@pytest.mark.parametrize("f", [torch.floor_divide, torch.remainder, torch.fmod])
@slow
def test_an_integer_divisor_of_zero_is_an_error(f):
    fast, least = compiled(f), torch.tensor([torch.iinfo(torch.int64).min, 4])
    assert fast(least, torch.tensor([-1, 3]))[1] == 1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(least, torch.tensor([2, 0]))


@slow
def test_a_costly_factor_is_computed_once():
    fast = compiled(lambda x, i, w: x[i // 3].erf().exp() @ w)
    *before, product = equations(fast, torch.randn(8, 8), torch.arange(20), torch.randn(8, 30))
    assert product.operator.kind == "matmul"
    assert product.inputs["src"] is before[-1].result


def round_as_for(isa, monkeypatch):
    """The kernels are still the host's, which computes on bf16 without dot products if it must."""
    host = SimpleNamespace(host_target=lambda: TARGETS[isa])
    monkeypatch.setattr("jitdnn.graph.passes.rounding.host", host)


def products():
    return nn.Sequential(nn.Conv2d(16, 32, 1), nn.ReLU(), nn.Linear(8, 32), nn.Linear(32, 1))


@pytest.mark.parametrize(
    ("isa", "mode", "expected"),
    [("avx512_bf16", "bf16", 2), ("avx512_bf16", "strict", 0), ("avx512_vnni", "bf16", 0)],
)
@torch.no_grad()
@slow
def test_factors_are_rounded_only_on_request_and_where_that_gains(isa, mode, expected, monkeypatch):
    round_as_for(isa, monkeypatch)
    found = equations(compiled(products(), math_mode=mode), torch.randn(1, 16, 8, 8))
    types = [each.inputs["weights"].dtype.name for each in found if "weights" in each.inputs]
    assert types == ["bfloat16"] * expected + ["float32"] * (3 - expected)


def test_rounded_factors_are_summed_in_f32(monkeypatch):
    round_as_for("neon_bf16", monkeypatch)
    x, w = torch.randn(32, 40, requires_grad=True), torch.randn(40, 32, requires_grad=True)
    y = compiled(torch.mm, math_mode="bf16")(x, w)
    y.backward(dy := torch.randn(32, 32))
    a, b, c = (each.bfloat16().float() for each in (x, w, dy))
    assert_close((y, x.grad, w.grad), (a @ b, c @ b.T, a.T @ c), atol=1e-4, rtol=1e-4)
