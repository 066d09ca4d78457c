"""Cubic resampling along one axis, as a weighted sum of four lookups."""

from typing import Any

import numpy as np

from jitdnn.graph.arrays.creation import counting
from jitdnn.graph.arrays.lookups import gather
from jitdnn.graph.arrays.shaping import expand_dims

# The free parameter of Keys' kernel, as PyTorch and OpenCV choose it.
_SLOPE = -0.75


def cubic_resampled(x: Any, axis: int, count: int, step: float, aligns_corners: bool) -> Any:
    """To `count` pixels. Unless their corners are aligned, they are `step` input pixels apart."""
    size, inner = x.shape[axis], (1,) * (x.ndim - axis - 1)
    numbers = counting(x.trace, count).astype(x.dtype).reshape(count, *inner)
    if aligns_corners:
        places = numbers * ((size - 1) / max(count - 1, 1))
    else:
        places = (numbers + 0.5) * step - 0.5
    taps = np.floor(places) + np.arange(-1, 3, dtype=x.dtype).reshape(4, 1, *inner)
    gap = abs(taps - places)
    near = ((_SLOPE + 2) * gap - (_SLOPE + 3)) * gap * gap + 1
    far = (((gap - 5) * gap + 8) * gap - 4) * _SLOPE
    positions = np.clip(taps.astype(np.int64), 0, size - 1).reshape(*(1,) * axis, *taps.shape)
    neighbours = gather(expand_dims(x, axis), {axis + 1: positions})
    return (neighbours * np.where(gap <= 1, near, far)).sum(axis)
