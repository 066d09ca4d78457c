"""`jitdnn.torch.explain`."""

import copy
from unittest import mock

import pytest

import jitdnn
from tests.sweeps import slow
from tests.torch.backend import fresh_compiler  # noqa: F401

torch = pytest.importorskip("torch")
explain = pytest.importorskip("jitdnn.torch").explain
nn, assert_close = torch.nn, torch.testing.assert_close


@torch.no_grad()
def test_it_names_fusions_fallbacks_and_graph_breaks():
    layer, calls = nn.Linear(6, 6), torch.zeros(())

    def f(x):
        calls.add_(1)
        y = torch.special.i0e(layer(layer(x).relu()).relu())
        return y.exp() if y.sum() > 0 else y

    found = explain(f, torch.randn(4, 6))
    (linear,) = (each for each in found.kernels if each.operations == ("linear", "relu"))
    assert (linear.calls, linear.detail) == (2, "f32[4,6], f32[6,6], f32[6] -> f32[4,6]")
    (fallback,), (graph_break, cause) = found.fallbacks, found.graph_breaks
    assert fallback.operations == ("aten.special_i0e.default",)
    assert fallback.detail.startswith("jitdnn lacks this operator (test_explain.py:")
    assert graph_break.startswith("test_explain.py:")
    assert "Data-dependent branching" in cause
    assert min(found.seconds, linear.seconds, fallback.seconds) > 0
    for text in "linear | relu", "special_i0e", "1 fallback\n", graph_break:
        assert text in str(found)
    assert calls == 0


def test_training_leaves_the_model_the_inputs_and_the_generator_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(6), nn.Dropout())
    leaf = torch.randn(4, 6, requires_grad=True)
    x, before, state = leaf * 1, copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = explain(model, x, fallback=False)
    assert {each.role for each in found.kernels} == {"forward", "backward"}
    assert not found.fallbacks + found.graph_breaks
    assert_close((model.state_dict(), x, torch.get_rng_state()), (before, leaf, state))
    assert leaf.grad is model[1].weight.grad is None


@slow
@torch.no_grad()
def test_a_part_that_falls_back_at_run_time():
    refusal = jitdnn.UnimplementedError("no plan suits")
    with mock.patch("jitdnn.torch.backend.part_tracer.optimized", side_effect=refusal):
        found = explain(nn.Tanh(), torch.randn(3))
        with pytest.raises(jitdnn.UnimplementedError, match=r"fallback=False.*no plan suits"):
            explain(nn.Tanh(), torch.randn(3), fallback=False)
    assert not found.kernels
    assert found.fallbacks[0][1:3] == (("aten.tanh.default",), "found at run time: no plan suits")


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2


@slow
@torch._dynamo.config.patch(recompile_limit=2)
def test_it_spares_the_limit_on_recompiling_and_takes_a_compiled_model():
    fast = torch.compile(Doubling(), backend="jitdnn", fullgraph=True)
    for size in 2, 3, 4:
        assert f"[{size}]" in explain(fast, torch.ones(size)).kernels[0].detail
    assert_close(fast(torch.ones(5)), torch.full([5], 2.0))


def test_bad_arguments():
    with pytest.raises(jitdnn.InvalidArgumentsError, match="no option 'frozen'"):
        explain(nn.Tanh(), torch.ones(1), frozen=True)
    with pytest.raises(TypeError, match="model is a dict"):
        explain({})
