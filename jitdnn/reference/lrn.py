"""Local response normalization and its gradient."""

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(
    src: ArrayLike, *, algorithm: str, local_size: int, alpha: float, beta: float, k: float
) -> Values:
    x = widen(src)
    return widen(x * (k + alpha * _window_mean(x * x, algorithm, local_size)) ** -beta)


def backward(
    src: ArrayLike,
    diff_dst: ArrayLike,
    *,
    algorithm: str,
    local_size: int,
    alpha: float,
    beta: float,
    k: float,
) -> Values:
    x, dy = widen(src), widen(diff_dst)
    w = k + alpha * _window_mean(x * x, algorithm, local_size)
    through_w = _window_mean(dy * x * w ** (-beta - 1), algorithm, local_size)
    return widen(dy * w**-beta - 2 * alpha * beta * x * through_w)


def _window_mean(values: Values, algorithm: str, size: int) -> Values:
    """The divisor is always `size`, even for a window at an edge or of an even size."""
    axes = [1] if algorithm == "lrn_across_channels" else range(2, values.ndim)
    for axis in axes:
        positions = np.arange(values.shape[axis])
        near = np.abs(positions[:, None] - positions) <= (size - 1) // 2
        values = np.moveaxis(np.moveaxis(values, axis, -1) @ near, -1, axis) / size
    return values
