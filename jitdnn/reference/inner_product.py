"""dst[n, o] = bias[o] + the sum of src[n, ...] * weights[o, ...], and its gradients."""

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(src: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None) -> Values:
    features = range(1, np.ndim(src))
    dst = np.tensordot(widen(src), widen(weights), axes=(features, features))
    return dst if bias is None else dst + widen(bias)


def backward_data(diff_dst: ArrayLike, weights: ArrayLike) -> Values:
    return np.tensordot(widen(diff_dst), widen(weights), axes=(1, 0))


def backward_weights(src: ArrayLike, diff_dst: ArrayLike) -> tuple[Values, Values]:
    """Return diff_weights and diff_bias."""
    diff_dst = widen(diff_dst)
    return np.tensordot(diff_dst, widen(src), axes=(0, 0)), diff_dst.sum(axis=0)
