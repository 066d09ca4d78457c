"""Pooling and resampling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.core.data_types import is_float
from jitdnn.graph.arrays.cubic import cubic_resampled
from jitdnn.graph.arrays.lookups import scatter
from jitdnn.graph.arrays.maxima import adaptive_windows, flat_images, maxima, sliding_windows
from jitdnn.graph.sizes import is_symbolic
from jitdnn.operators.pooling import Windows
from jitdnn.operators.resampling import Resampling
from jitdnn.torch import private
from jitdnn.torch.backend import decompositions, resampling  # noqa: F401 (they define operators)
from jitdnn.torch.backend.translation import gradient_of, overloads, translates, wide
from jitdnn.torch.layer import per_axis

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
        counts = settings.counts(sizes, ceil_mode)
        return maxima(x, [*map(sliding_windows, sizes, counts, *settings)])

    if not is_float(x.dtype):
        return with_positions()
    return ops.max_pool(x, *settings, ceil_mode), lambda: with_positions()[1]


def adaptive_max_pool(x: Any, counts: Sequence[int]) -> Any:
    return maxima(x, [*map(adaptive_windows, x.shape[-len(counts) :], counts)])


def adaptive_max_pool_backward(axes: int, dy: Any, x: Any, positions: Any) -> Any:
    dy, zeros, positions = (flat_images(each, axes) for each in (dy, np.zeros_like(x), positions))
    return scatter(zeros, {zeros.ndim - 1: positions}, dy, "add").reshape(x.shape)


@translates(torch.ops.jitdnn.max_pool_backward_from_input.default)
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
    }
    for name, function in functions.items():
        translates(*overloads(name))(function)
    adaptive = f"adaptive_avg_pool{axes}d"
    translates(private.aten(adaptive))(ops.adaptive_avg_pool)
    translates(private.aten(f"{adaptive}_backward"))(partial(adaptive_avg_pool_backward, axes))


# Pooling along one axis arrives as pooling along two.
_enter_pooling(2)
_enter_pooling(3)


@translates(torch.ops.jitdnn.resample.default)
def resample(x: Any, sizes: Sequence[int], factors: Any, mode: str, aligns_corners: Any) -> Any:
    if is_symbolic((x.shape[2:], tuple(sizes))) and _takes_exact_ratios(x, sizes, factors, mode):
        # Steps that are floats would tie the graph to one size.
        own_mode = "linear" if mode.endswith("linear") else mode
        operator = Resampling(tuple(sizes), own_mode, None, bool(aligns_corners))
        return x.trace.apply(operator, {"src": x})["dst"]
    if mode != "bicubic":
        return ops.interpolate(x, None if factors else sizes, factors, mode, aligns_corners)
    y = wide(x)
    for axis in 3, 2:
        count = sizes[axis - 2]
        step = 1 / factors[axis - 2] if factors else x.shape[axis] / count
        y = cubic_resampled(y, axis, count, step, bool(aligns_corners))
    return y.astype(x.dtype)


def _takes_exact_ratios(x: Any, sizes: Sequence[int], factors: Any, mode: str) -> bool:
    """PyTorch rounds its steps, and so may pick another nearest pixel, but for powers of 2."""
    if mode == "bicubic" or not all(factor == int(factor) for factor in factors or ()):
        return False
    axes = zip(x.shape[2:], sizes, strict=True)
    scaled = (any(new == old * 2**power for power in range(6)) for old, new in axes)
    return mode.endswith("linear") or all(scaled)


@translates(torch.ops.jitdnn.resample_backward.default)
def resample_backward(dy: Any, sizes: Sequence[int], *settings: Any) -> Any:
    x = np.zeros_like(dy, shape=(*dy.shape[:2], *sizes))
    return gradient_of(resample, dy, x, dy.shape[2:], *settings)
