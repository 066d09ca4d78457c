"""Max pooling by lookups. It is slower than the operator, but finds positions and takes integers.

The windows along an axis are a NumPy array, with a row of positions for each. A short window
repeats its last position.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from jitdnn.core.errors import UnimplementedError


def sliding_windows(
    size: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> Any:
    taps = np.arange(int(count))[:, None] * stride - padding + np.arange(kernel) * dilation
    is_inside = (taps >= 0) & (taps < int(size))
    if not is_inside.any(1).all():
        raise UnimplementedError("a window holds nothing but padding")
    return np.where(is_inside, taps, np.where(is_inside, taps, 0).max(1, keepdims=True))


def adaptive_windows(size: int, count: int) -> Any:
    size, count = int(size), int(count)
    numbers = np.arange(count)[:, None]
    starts, ends = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    return np.minimum(starts + np.arange((ends - starts).max()), ends - 1)


def maxima(x: Any, windows: Sequence[Any]) -> Any:
    """Each window's maximum, and its position in the flat image: the first, or the last NaN's."""
    axes, positions = len(windows), np.zeros((1, 1), np.int64)
    for size, own in zip(x.shape[-axes:], windows, strict=True):
        positions = positions[:, None, :, None] * int(size) + own[:, None]
        positions = positions.reshape(prod(positions.shape[:2]), -1)
    values = flat_images(x, axes)[..., positions]
    y = values.max(-1, keepdims=True)
    first = np.where(values == y, positions, positions.max()).min(-1)
    last_nan = np.where(np.isnan(values), positions, -1).max(-1)
    shape = *x.shape[:-axes], *map(len, windows)
    return y.reshape(shape), np.where(last_nan < 0, first, last_nan).reshape(shape)


def flat_images(x: Any, axes: int) -> Any:
    """With so many of its last axes as one."""
    return x.reshape(*x.shape[:-axes], prod(x.shape[-axes:]))
