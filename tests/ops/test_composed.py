"""The arguments of `pad`, `prelu`, `rms_norm` and `mse_loss`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitdnn import ops

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def test_out_may_be_the_input():
    x = X.copy()
    assert ops.prelu(x, [0.5], out=x) is x
    assert_array_equal(x, np.maximum(X, X / 2), strict=True)


def test_only_the_wanted_gradients_are_given():
    loss, pullback = ops.vjp(ops.mse_loss, X, [1, 0, 0], reduction="sum", wrt=(1,))
    assert_array_equal(loss, np.float32(23), strict=True)
    dx, d_target = pullback(1.0)
    assert dx is None
    assert_array_equal(d_target, [6, -2, -6])


def test_empty_inputs():
    assert np.isnan(ops.mse_loss(X[:0], X[:0]))
    assert ops.rms_norm(X[:0], 3).shape == (0, 3)
    assert_array_equal(ops.pad(X[:0], (0, 0, 1, 0), value=4), [[4, 4, 4]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.pad(X, (1,)), "must have pairs"),
        (lambda: ops.pad(X, (1, 1) * 3), "at most 2 axes"),
        (lambda: ops.pad(X, (1, 0.5)), "must be an integer"),
        (lambda: ops.pad(X, (-2, -2)), "leaves nothing"),
        (lambda: ops.pad(X, (3, 0), "reflect"), "at most 2 to an axis of 3"),
        (lambda: ops.pad(X, (0, 4), "circular"), "at most 3 to an axis of 3"),
        (lambda: ops.pad(X, (1, 1), "edge"), "mode is 'edge'"),
        (lambda: ops.pad(X, (1, 1), "reflect", 1), "value is for the constant mode"),
        (lambda: ops.prelu(X, [1, 2]), r"input needs \(1,\) or \(3,\)"),
        (lambda: ops.rms_norm(X, 2), "normalized_shape"),
        (lambda: ops.rms_norm(X, 3, [1, 2]), "weight has shape"),
        (lambda: ops.mse_loss(X, X.T), "do not broadcast"),
        (lambda: ops.mse_loss(X, X, weight=X[0]), "weight has shape"),
        (lambda: ops.mse_loss(X, X, reduction="max"), "reduction is"),
        (lambda: ops.mse_loss(X, X, out=X), "out has shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
