"""PReLU. The weights have the rank of src, and broadcast."""

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(src: ArrayLike, weights: ArrayLike) -> Values:
    x = widen(src)
    return np.where(x > 0, x, x * widen(weights))


def backward(src: ArrayLike, weights: ArrayLike, diff_dst: ArrayLike) -> tuple[Values, Values]:
    """The gradients of src and of the weights."""
    x, w, dy = widen(src), widen(weights), widen(diff_dst)
    shared = tuple(axis for axis, size in enumerate(w.shape) if size == 1)
    return np.where(x > 0, dy, dy * w), np.where(x > 0, 0, dy * x).sum(shared, keepdims=True)
