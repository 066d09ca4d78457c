"""Pooling and resampling."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.core.data_types import is_float
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays.cubic import cubic_resampled
from jitdnn.graph.arrays.lookups import scatter
from jitdnn.operators.pooling import Windows
from jitdnn.torch.backend import substitutes
from jitdnn.torch.backend.aten.layers import per_axis
from jitdnn.torch.backend.decompositions import max_pool_backward
from jitdnn.torch.backend.translation import gradient_of, overloads, translates, wide

aten = torch.ops.aten


def max_pool(
    axes: int,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    settings = Windows(
        *(per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
    )

    def with_positions() -> Any:
        sizes = x.shape[-axes:]
        return _maxima(x, [*map(_windows, sizes, settings.counts(sizes, ceil_mode), *settings)])

    if not is_float(x.dtype):
        return with_positions()
    return ops.max_pool(x, *settings, ceil_mode), lambda: with_positions()[1]


def _windows(size: int, count: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
    """The positions in each window along an axis. Its ends stand in for the padding."""
    taps = np.arange(int(count))[:, None] * stride - padding + np.arange(kernel) * dilation
    is_inside = (taps >= 0) & (taps < int(size))
    if not is_inside.any(1).all():
        raise UnimplementedError("a window holds nothing but padding")
    return np.where(is_inside, taps, np.where(is_inside, taps, 0).max(1, keepdims=True))


def adaptive_max_pool(x: Any, counts: Sequence[int]) -> Any:
    windows = []
    for size, count in zip(map(int, x.shape[-len(counts) :]), map(int, counts), strict=True):
        numbers = np.arange(count)[:, None]
        starts, ends = numbers * size // count, -(-(numbers + 1) * size // count)
        windows.append(np.minimum(starts + np.arange((ends - starts).max()), ends - 1))
    return _maxima(x, windows)


def _maxima(x: Any, windows: Sequence[Any]) -> Any:
    """Each window's maximum, and its position in the image: the first, or that of the last NaN."""
    axes, positions = len(windows), np.zeros((1, 1), np.int64)
    for size, own in zip(x.shape[-axes:], windows, strict=True):
        positions = positions[:, None, :, None] * int(size) + own[:, None]
        positions = positions.reshape(prod(positions.shape[:2]), -1)
    values = _flat(x, axes)[..., positions]
    y = values.max(-1, keepdims=True)
    first = np.where(values == y, positions, positions.max()).min(-1)
    last_nan = np.where(np.isnan(values), positions, -1).max(-1)
    shape = *x.shape[:-axes], *map(len, windows)
    return y.reshape(shape), np.where(last_nan < 0, first, last_nan).reshape(shape)


def _flat(x: Any, axes: int) -> Any:
    return x.reshape(*x.shape[:-axes], prod(x.shape[-axes:]))


def adaptive_max_pool_backward(axes: int, dy: Any, x: Any, positions: Any) -> Any:
    zeros = np.zeros_like(_flat(x, axes))
    dx = scatter(zeros, {zeros.ndim - 1: _flat(positions, axes)}, _flat(dy, axes), "add")
    return dx.reshape(x.shape)


@translates(max_pool_backward._opoverload)
def _max_pool_backward(dy: Any, x: Any, kernel: Any, *settings: Any) -> Any:
    return gradient_of(lambda x: max_pool(len(kernel), x, kernel, *settings)[0], dy, x)


def avg_pool(
    axes: int,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    kernel, stride, padding = (per_axis(each, axes) for each in (kernel, stride, padding))
    y = ops.avg_pool(
        x, kernel, stride, padding, ceil_mode, counts_padding, divisor and abs(divisor)
    )
    return -y if divisor and divisor < 0 else y


def adaptive_avg_pool_backward(axes: int, dy: Any, x: Any) -> Any:
    return gradient_of(ops.adaptive_avg_pool, dy, x, dy.shape[-axes:])


def _enter_pooling(axes: int) -> None:
    functions: dict[str, Callable[..., Any]] = {
        f"max_pool{axes}d_with_indices": partial(max_pool, axes),
        f"adaptive_max_pool{axes}d": adaptive_max_pool,
        f"adaptive_max_pool{axes}d_backward": partial(adaptive_max_pool_backward, axes),
        f"avg_pool{axes}d": partial(avg_pool, axes),
        f"avg_pool{axes}d_backward": partial(gradient_of, partial(avg_pool, axes)),
        f"_adaptive_avg_pool{axes}d": ops.adaptive_avg_pool,
        f"_adaptive_avg_pool{axes}d_backward": partial(adaptive_avg_pool_backward, axes),
    }
    for name, function in functions.items():
        translates(*overloads(name))(function)


# Pooling along one axis arrives as pooling along two.
_enter_pooling(2)
_enter_pooling(3)


@translates(substitutes.resample._opoverload)
def resample(x: Any, sizes: Sequence[int], factors: Any, mode: str, aligns_corners: Any) -> Any:
    if mode != "bicubic":
        return ops.interpolate(x, None if factors else sizes, factors, mode, aligns_corners)
    y = wide(x)
    for axis in 3, 2:
        count = sizes[axis - 2]
        step = 1 / factors[axis - 2] if factors else x.shape[axis] / count
        y = cubic_resampled(y, axis, count, step, bool(aligns_corners))
    return y.astype(x.dtype)


@translates(substitutes.resample_backward._opoverload)
def resample_backward(dy: Any, sizes: Sequence[int], *settings: Any) -> Any:
    x = np.zeros_like(dy, shape=(*dy.shape[:2], *sizes))
    return gradient_of(resample, dy, x, dy.shape[2:], *settings)
