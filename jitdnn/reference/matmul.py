"""dst = src @ weights + bias, where batch dims and the bias broadcast."""

from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(src: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None) -> Values:
    dst = widen(src) @ widen(weights)
    return dst if bias is None else dst + widen(bias)
