"""The programs of one graph share a blueprint, and each is right for its own sizes and strides."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn import jit, ops
from jitdnn.graph import blueprint
from tests.graph.as_eager import normal

WEIGHTS = normal(8, 8) / 3


def decode(x, keys):
    keys = np.concatenate([keys, ops.linear(x, WEIGHTS)[:, None]], axis=1)
    y = ops.scaled_dot_product_attention(x[:, None], keys, keys)
    return ops.linear(y[:, 0], WEIGHTS) + keys[:, -2] / keys.shape[1], keys


def assert_as_eager(compiled, *arguments):
    for own, expected in zip(compiled(*arguments), decode(*arguments), strict=True):
        assert_allclose(own, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("is_slice", [False, True])
def test_a_new_size_lowers_only_the_layers_that_it_changes(monkeypatch, is_slice):
    compiled, x, lowered = jit(decode), normal(2, 8), []
    lower = blueprint.Layer.lowered

    def noted(layer, *arguments):
        lowered.append(layer)
        return lower(layer, *arguments)

    for length in range(17, 31):
        if length == 20:
            monkeypatch.setattr(blueprint.Layer, "lowered", noted)
        keys = normal(2, 2 * length, 8)[:, :length] if is_slice else normal(2, length, 8)
        assert_as_eager(compiled, x, keys)
    assert lowered
    assert all(layer.varies for layer in lowered)


def test_strides_may_change_their_pattern_from_call_to_call():
    compiled, x, table = jit(decode), normal(2, 8), normal(2, 64, 16)
    for n in range(18, 22):
        for keys in table[:, :n, :8], table[:, :n, :8].copy(), table[:, n:0:-1, ::2]:
            assert_as_eager(compiled, x, keys)
        assert_as_eager(compiled, x, np.broadcast_to(table[:1, :n, :8], (2, n, 8)))


def test_programs_stay_right_when_later_ones_outgrow_their_arena():
    def layers(x):
        return ops.linear(ops.softmax(ops.linear(x, WEIGHTS), 0), WEIGHTS)

    compiled, first = jit(layers), {}
    for rows in [33, 34, 35, 64, 40, 50] * 2:
        y = compiled(normal(rows, 8))
        assert_allclose(y, layers(normal(rows, 8)), 1e-5, 1e-6)
        assert_array_equal(y, first.setdefault(rows, y))
