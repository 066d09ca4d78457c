"""Pooling."""

from math import prod
from typing import Any

import numpy as np

from jitdnn import ops
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays import creation
from jitdnn.graph.arrays.maxima import maxima, sliding_windows
from jitdnn.onnx.table.windows import WINDOW, Sliding
from jitdnn.onnx.translation import translates
from jitdnn.operators.pooling import AveragePooling, MaxPooling, Windows


def _windows(own: Sliding) -> Windows:
    return Windows(own.kernel, own.stride, own.before, own.dilation)


@translates("MaxPool", attributes=WINDOW)
def max_pool(x: Any, *, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> Any:
    window, sizes = Sliding.of(x, **sliding), x.shape[2:]
    counts = window.counts(sizes, ceil_mode)

    def positions() -> Any:
        """In the whole tensor, as if it were flat."""
        if storage_order:
            raise UnimplementedError("jitdnn lacks storage_order=1")
        images = creation.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
        within = maxima(x, [*map(sliding_windows, sizes, counts, *_windows(window))])[1]
        return images * prod(sizes) + within

    operator = MaxPooling(counts, _windows(window))
    return x.trace.apply(operator, {"src": x}, name="max_pool")["dst"], positions


def _pooled(x: Any, window: Sliding, counts: Any, *settings: Any) -> Any:
    operator = AveragePooling(counts, _windows(window), *settings)
    return x.trace.apply(operator, {"src": x}, name="avg_pool")["dst"]


@translates("AveragePool", attributes=WINDOW)
def average_pool(x: Any, *, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Any:
    window = Sliding.of(x, **sliding)
    counts = window.counts(x.shape[2:], ceil_mode)
    is_dilated = max(window.dilation) > 1
    if count_include_pad and is_dilated and counts != window.counts(x.shape[2:], ceil_mode=0):
        # ONNX's reference then counts what a window overhangs, and ONNX Runtime does not.
        raise UnimplementedError("jitdnn lacks count_include_pad with ceil_mode and dilations")
    if count_include_pad and window.before != window.after:
        # The operator counts as much padding at the far end as at the near one.
        x = np.pad(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
        window = window.padded("VALID", x.shape[2:])
    return _pooled(x, window, counts, bool(count_include_pad))


@translates("LpPool", attributes=WINDOW)
def norm_pool(x: Any, *, ceil_mode: int = 0, p: int = 2, **sliding: Any) -> Any:
    window = Sliding.of(x, **sliding)
    return _pooled(abs(x) ** p, window, window.counts(x.shape[2:], ceil_mode), False, 1) ** (1 / p)


@translates("GlobalAveragePool")
def global_average_pool(x: Any) -> Any:
    if 3 <= x.ndim <= 5:
        return ops.adaptive_avg_pool(x, (1,) * (x.ndim - 2))
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@translates("GlobalMaxPool")
def global_max_pool(x: Any) -> Any:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@translates("GlobalLpPool")
def global_norm_pool(x: Any, *, p: int = 2) -> Any:
    return (abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)
