"""dst[n, g, o, y] = bias[g, o] + the sum of src[n, g, i, x] * weights[g, o, i, k], and gradients.

On each spatial axis x = y * stride + k * (dilate + 1) - padding_l, and src is zero outside itself.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen

Dims = tuple[int, ...]
Index = tuple[int | slice, ...]


class Geometry(NamedTuple):
    """Weights with one more dim than src have groups. The right padding follows from the sizes."""

    src_dims: Dims
    weights_dims: Dims
    dst_dims: Dims
    strides: Dims
    dilates: Dims
    padding_l: Dims

    @property
    def grouped_weights_dims(self) -> Dims:
        has_groups = len(self.weights_dims) > len(self.src_dims)
        return tuple(self.weights_dims) if has_groups else (1, *self.weights_dims)


def forward(
    src: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None, *, geometry: Geometry
) -> Values:
    dst = np.zeros(geometry.dst_dims)
    x, w, y = _grouped(geometry, src, weights, dst)
    for at_x, at_w, at_y in _taps(geometry):
        y[at_y] += np.einsum("ngi...,goi->ngo...", x[at_x], w[at_w], optimize=True)
    return add_bias(dst, bias)


def backward_data(diff_dst: ArrayLike, weights: ArrayLike, *, geometry: Geometry) -> Values:
    diff_src = np.zeros(geometry.src_dims)
    x, w, y = _grouped(geometry, diff_src, weights, diff_dst)
    for at_x, at_w, at_y in _taps(geometry):
        x[at_x] += np.einsum("ngo...,goi->ngi...", y[at_y], w[at_w], optimize=True)
    return diff_src


def backward_weights(
    src: ArrayLike, diff_dst: ArrayLike, *, geometry: Geometry
) -> tuple[Values, Values]:
    """Return diff_weights and diff_bias."""
    diff_weights = np.zeros(geometry.weights_dims)
    x, w, y = _grouped(geometry, src, diff_weights, diff_dst)
    space = "dhw"[: len(geometry.strides)]
    for at_x, at_w, at_y in _taps(geometry):
        w[at_w] = np.einsum(f"ngo{space},ngi{space}->goi", y[at_y], x[at_x], optimize=True)
    return diff_weights, bias_gradient(diff_dst)


def add_bias(dst: Values, bias: ArrayLike | None) -> Values:
    return dst if bias is None else dst + np.expand_dims(widen(bias), tuple(range(1, dst.ndim - 1)))


def bias_gradient(diff_dst: ArrayLike) -> Values:
    return widen(widen(diff_dst).sum(axis=(0, *range(2, np.ndim(diff_dst)))))


def _grouped(
    geometry: Geometry, src: ArrayLike, weights: ArrayLike, dst: ArrayLike
) -> tuple[Values, Values, Values]:
    """The tensors with an axis for the groups. Those that are C-ordered float64 give views."""
    groups, outputs, inputs, *_ = geometry.grouped_weights_dims
    batch = geometry.src_dims[0]
    return (
        widen(src).reshape(batch, groups, inputs, *geometry.src_dims[2:]),
        widen(weights).reshape(geometry.grouped_weights_dims),
        widen(dst).reshape(batch, groups, outputs, *geometry.dst_dims[2:]),
    )


def _taps(geometry: Geometry) -> Iterator[tuple[Index, ...]]:
    """For each tap, the parts of the grouped src, weights and dst that meet."""
    sizes = geometry.src_dims[2:], geometry.grouped_weights_dims[3:], geometry.dst_dims[2:]
    axes = zip(*sizes, geometry.strides, geometry.dilates, geometry.padding_l, strict=True)
    whole = (slice(None),) * 3
    for tap in itertools.product(*(_axis_taps(*axis) for axis in axes)):
        yield tuple((*whole, *part) for part in zip(*tap, strict=True))


def _axis_taps(
    src: int, kernel: int, dst: int, stride: int, dilate: int, padding: int
) -> Iterator[tuple[slice, int, slice]]:
    for k in range(kernel):
        x = np.arange(dst) * stride + k * (dilate + 1) - padding
        y = np.flatnonzero((x >= 0) & (x < src))
        if y.size:
            yield slice(x[y[0]], x[y[-1]] + 1, stride), k, slice(y[0], y[-1] + 1)
