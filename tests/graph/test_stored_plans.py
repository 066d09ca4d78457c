"""A program finds on disk the plans of its convolutions and norms."""

import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.operators.planning import Planning
from jitdnn.runtime import code

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape, np.float32) for shape in [(1, 8, 9, 9), (8, 8, 3, 3)])


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """A list that grows whenever a convolution or a norm is planned."""
    calls, plan = [], Planning._plan

    def noted(planning, *arguments):
        if "conv" in planning.name or "norm" in planning.name:
            calls.append(planning.name)
        return plan(planning, *arguments)

    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Planning, "_plan", noted)
    return calls


def as_a_new_process(function):
    jitdnn.cache_clear()
    return jitdnn.jit(function)(X)


def layer(x):
    return ops.gelu(ops.conv(x, W, padding=1, algorithm="winograd"))


def norm_gradient(x):
    return jitdnn.grad(lambda x: ops.layer_norm(x, (9,))[0, 0, 0, 0])(x)


@pytest.mark.parametrize("function", [layer, norm_gradient])
def test_a_later_process_plans_nothing(planned, function):
    first = as_a_new_process(function)
    assert planned
    planned.clear()
    assert (as_a_new_process(function) == first).all()
    assert not planned


def test_layers_that_differ_share_no_plan(planned):
    for activation in ops.relu, ops.tanh:
        found = as_a_new_process(lambda x, f=activation: f(ops.conv(x, W)))
        np.testing.assert_allclose(found, activation(ops.conv(X, W)), atol=1e-4)


def test_a_plan_whose_code_is_gone_is_made_again(planned, monkeypatch):
    first = as_a_new_process(layer)
    planned.clear()
    monkeypatch.setattr(code, "is_on_disk", lambda kernel: False)
    assert (as_a_new_process(layer) == first).all()
    assert planned
