"""The less usual ways to spell an argument."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn import InvalidArgumentsError, ops

X = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.mark.parametrize(("shape", "gradient"), [((1,), 16), ((1, 4), 4)])
def test_a_bias_broadcasts(shape, gradient):
    y, pullback = ops.vjp(ops.linear, X, X, np.ones(shape, np.float32), wrt=(2,))
    assert_allclose(y, X @ X.T + 1)
    assert_array_equal(pullback(np.ones_like(y))[2], np.full(shape, gradient, "f"), strict=True)


def test_sizes_may_be_arrays_and_a_stride_empty():
    assert_array_equal(ops.max_pool(X[None], np.array([2, 2]), []), [[[5, 7], [13, 15]]])
    assert_array_equal(ops.layer_norm(X, np.array([4])), ops.layer_norm(X, 4))


def test_a_memoryview_keeps_its_type():
    assert ops.relu(memoryview(X)).dtype == np.float32
    with pytest.raises(InvalidArgumentsError, match="weight has type float64"):
        ops.linear(X, memoryview(X.astype(np.float64)))


def test_packed_weights_convert_to_an_array():
    assert_array_equal(np.asarray(ops.pack(X)), X, strict=True)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ops.relu(X, out=np.ma.array(X.copy())), "out is a masked array"),
        (lambda: ops.batch_norm(X, None, None), "with training=True both may be None"),
        (lambda: ops.softmax(X, None), "dim is None, but must be an integer of"),
    ],
)
def test_refusals(call, complaint):
    with pytest.raises(InvalidArgumentsError, match=complaint):
        call()
