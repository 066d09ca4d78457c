"""Batch and layer normalization. `kind` is "batch" or "layer"."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(
    src: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale_shift: ArrayLike | None = None,
    *,
    kind: str,
    epsilon: float,
    relu: bool = False,
) -> tuple[Values, Values, Values]:
    """Dst, mean and variance. Statistics that are given are used as they are."""
    x = widen(src)
    over, others = _axes(kind, x.ndim)
    centre = _average(x, over) if mean is None else _spread(mean, over)
    square = _average((x - centre) ** 2, over) if variance is None else _spread(variance, over)
    gamma, beta = _scale_and_shift(scale_shift, others)
    y = gamma * (x - centre) / np.sqrt(square + epsilon) + beta
    return np.maximum(y, 0) if relu else y, centre.squeeze(over), square.squeeze(over)


def backward(
    src: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    diff_dst: ArrayLike,
    scale_shift: ArrayLike | None = None,
    *,
    kind: str,
    epsilon: float,
    global_stats: bool = False,
    relu: bool = False,
) -> tuple[Values, Values]:
    """The gradients of src and of scale_shift."""
    x, dy = widen(src), widen(diff_dst)
    over, others = _axes(kind, x.ndim)
    deviation = np.sqrt(_spread(variance, over) + epsilon)
    z = (x - _spread(mean, over)) / deviation
    gamma, beta = _scale_and_shift(scale_shift, others)
    if relu:
        dy = np.where(gamma * z + beta > 0, dy, 0)
    g = dy * gamma
    if not global_stats:
        g = g - _average(g, over) - z * _average(g * z, over)
    return g / deviation, np.stack([(dy * z).sum(others), dy.sum(others)])


def _axes(kind: str, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that the statistics lack, and those that the scale and shift lack."""
    channel = {"batch": 1, "layer": rank - 1}[kind]
    others = tuple(axis for axis in range(rank) if axis != channel)
    return others if kind == "batch" else (channel,), others


def _average(x: Values, over: tuple[int, ...]) -> Values:
    return widen(x.sum(over, keepdims=True) / max(1, math.prod(x.shape[axis] for axis in over)))


def _spread(values: ArrayLike, axes: tuple[int, ...]) -> Values:
    return np.expand_dims(widen(values), axes)


def _scale_and_shift(scale_shift: ArrayLike | None, axes: tuple[int, ...]) -> list[Values]:
    if scale_shift is None:
        return [widen(1), widen(0)]
    return [_spread(row, axes) for row in widen(scale_shift)]
