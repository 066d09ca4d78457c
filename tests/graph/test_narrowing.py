"""Only the part of a value that is read is computed."""

from math import prod

import numpy as np
import pytest

from jitdnn import jit, ops
from tests.graph.as_eager import check, normal

X, WEIGHTS, MASK = normal(2, 6, 8), normal(8, 8) / 3, normal(6, 6)


def block(x, **settings):
    heads = [each.reshape(2, 6, 2, 4).swapaxes(1, 2) for each in (x @ WEIGHTS, x, x)]
    mixed = ops.scaled_dot_product_attention(*heads, **settings)
    x = x + mixed.swapaxes(1, 2).reshape(x.shape)
    return x + ops.relu(ops.layer_norm(x, 8) @ WEIGHTS.T)


def largest_result(function):
    equations = jit(function).graph(X).equations
    views = "reshape", "transpose", "slice"
    return max(prod(each.result.shape) for each in equations if each.names[0] not in views)


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x: block(x)[:, 0], 16),
        (lambda x: block(x, attn_mask=MASK)[:, -1], 16),
        (lambda x: block(x)[:, 1::2], 48),
        (lambda x: (x - x.max(axis=2, keepdims=True))[1:, 2:4], 16),
        (lambda x: (x * 2).reshape(4, 24).T[8:16, ::2], 16),
        # Each of these needs the whole of something.
        (lambda x: block(x, is_causal=True)[:, 3], 96),
        (lambda x: ops.layer_norm(x, 8)[..., :2], 96),
        (lambda x: (x @ WEIGHTS)[:, 1:3], 96),
        (lambda x: (x * 2).reshape(4, 24)[1:3, 3:9], 96),
        (lambda x: (y := x @ WEIGHTS)[:, 0] + y[:, 1], 96),
    ],
)
def test_a_slice_of_a_result(function, elements):
    check(function, X)
    assert largest_result(function) == elements


def test_a_reduction_still_sees_all_of_its_axis():
    check(lambda x: (np.exp(x) / x.sum(axis=1, keepdims=True))[:, :2], X, tolerance=1e-4)
