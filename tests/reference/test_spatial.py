import numpy as np
import pytest

from jitdnn.reference import pooling, resampling
from tests.reference.gradients import finite_differences

SRC = np.random.default_rng(0).permutation(40).reshape(1, 2, 4, 5) / 10
DIFF_DST = np.random.default_rng(1).normal(size=(1, 2, 2, 7))
LINE = np.array([[[1.0, 2, 6]]])


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [("max", [1, 6]), ("avg_include_padding", [0.5, 4]), ("avg_exclude_padding", [1, 4])],
)
def test_pooling(algorithm, expected):
    named = {"algorithm": f"pooling_{algorithm}", "dst_dims": (1, 1, 2)}
    named |= {"kernel": (2,), "strides": (2,), "dilates": (0,), "padding_l": (1,)}
    assert pooling.forward(LINE, **named).ravel().tolist() == expected
    named |= {"dst_dims": DIFF_DST.shape, "kernel": (2, 3), "strides": (2, 1)}
    named |= {"dilates": (1, 0), "padding_l": (1, 2)}
    slopes = finite_differences(lambda x: (pooling.forward(x, **named) * DIFF_DST).sum(), SRC)
    np.testing.assert_allclose(pooling.backward(SRC, DIFF_DST, **named), slopes, atol=1e-8)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [("resampling_nearest", [1, 1, 2, 2, 6, 6]), ("resampling_linear", [1, 1.25, 1.75, 3, 5, 6])],
)
def test_resampling(algorithm, expected):
    def resized(src, dims):
        return resampling.forward(src, algorithm=algorithm, dst_dims=dims)

    assert resized(LINE, (1, 1, 6)).ravel().tolist() == expected
    slopes = finite_differences(lambda x: (resized(x, DIFF_DST.shape) * DIFF_DST).sum(), SRC)
    gradient = resampling.backward(DIFF_DST, algorithm=algorithm, src_dims=SRC.shape)
    np.testing.assert_allclose(gradient, slopes, atol=1e-8)
