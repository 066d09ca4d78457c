"""Softmax and its logarithm."""

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(src: ArrayLike, *, axis: int, is_log: bool) -> Values:
    with np.errstate(all="ignore"):
        shifted = widen(src) - widen(src).max(axis, keepdims=True, initial=-np.inf)
        total = np.exp(shifted).sum(axis, keepdims=True)
        return widen(shifted - np.log(total) if is_log else np.exp(shifted) / total)


def backward(dst: ArrayLike, diff_dst: ArrayLike, *, axis: int, is_log: bool) -> Values:
    y, dy = widen(dst), widen(diff_dst)
    if is_log:
        return widen(dy - np.exp(y) * dy.sum(axis, keepdims=True))
    return widen(y * (dy - (dy * y).sum(axis, keepdims=True)))
