"""The normalizations. `kind` is "batch", "layer", "rms" or "group", which takes `groups`."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(
    src: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale_shift: ArrayLike | None = None,
    src_1: ArrayLike = 0,
    *,
    kind: str,
    epsilon: float,
    groups: int = 1,
    relu: bool = False,
) -> tuple[Values, Values, Values]:
    """Dst, mean and variance. Statistics that are given are used as they are."""
    x, rows = widen(src), _Rows(kind, np.shape(src), groups)
    if kind == "rms":
        mean = np.zeros(x.shape[:-1])
    mean = rows.average(x) if mean is None else widen(mean)
    gap = x - rows.spread(mean)
    variance = rows.average(gap**2) if variance is None else widen(variance)
    gamma, beta = _scale_and_shift(scale_shift, rows.unweighted)
    y = gamma * gap / np.sqrt(rows.spread(variance) + epsilon) + beta + widen(src_1)
    return np.maximum(y, 0) if relu else y, mean, variance


def backward(
    src: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    diff_dst: ArrayLike,
    scale_shift: ArrayLike | None = None,
    src_1: ArrayLike = 0,
    *,
    kind: str,
    epsilon: float,
    groups: int = 1,
    global_stats: bool = False,
    relu: bool = False,
) -> tuple[Values, Values, Values]:
    """The gradients of src, of scale_shift and of src_1."""
    x, dy, rows = widen(src), widen(diff_dst), _Rows(kind, np.shape(src), groups)
    deviation = np.sqrt(rows.spread(variance) + epsilon)
    z = (x if kind == "rms" else x - rows.spread(mean)) / deviation
    gamma, beta = _scale_and_shift(scale_shift, rows.unweighted)
    if relu:
        dy = np.where(gamma * z + beta + widen(src_1) > 0, dy, 0)
    g = dy * gamma
    if not global_stats:
        centred = g if kind == "rms" else g - rows.spread(rows.average(g))
        g = centred - z * rows.spread(rows.average(g * z))
    return g / deviation, np.stack([(dy * z).sum(rows.unweighted), dy.sum(rows.unweighted)]), dy


class _Rows:
    """The sets of elements that share their statistics."""

    def __init__(self, kind: str, shape: tuple[int, ...], groups: int) -> None:
        channel = 1 if kind in ("batch", "group") else len(shape) - 1
        # The axes that the scale and shift lack.
        self.unweighted = tuple(axis for axis in range(len(shape)) if axis != channel)
        self._shape = self._seen_as = shape
        self._over = self.unweighted if kind == "batch" else (channel,)
        if kind == "group":
            self._seen_as, self._over = (shape[0], groups, math.prod(shape[1:]) // groups), (2,)

    def average(self, x: Values) -> Values:
        count = math.prod(self._seen_as[axis] for axis in self._over)
        return widen(x.reshape(self._seen_as).sum(self._over) / max(1, count))

    def spread(self, statistic: ArrayLike) -> Values:
        each = np.expand_dims(widen(statistic), self._over)
        return np.broadcast_to(each, self._seen_as).reshape(self._shape)


def _scale_and_shift(scale_shift: ArrayLike | None, axes: tuple[int, ...]) -> list[Values]:
    if scale_shift is None:
        return [widen(1), widen(0)]
    return [np.expand_dims(row, axes) for row in widen(scale_shift)]
