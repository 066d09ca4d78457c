"""Describes arrays to primitives, and lays out and allocates results."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from jitdnn.core.buffers import ALIGNMENT, address_of
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import Ints, dense_layout
from jitdnn.ops._arguments import Array, DType

# Below this many bytes, aligning a result takes longer than it saves.
_WORTH_ALIGNING = 16 << 10


def describe(array: Array | None) -> MemoryDesc:
    """An array as it lies; the zero descriptor for None."""
    if array is None:
        return MemoryDesc()
    strides = [step // array.itemsize for step in array.strides]
    # The strides of empty arrays and of axes of 1 mean nothing, and must not sway a planner.
    return MemoryDesc(array.shape, array.dtype, () if array.flags.c_contiguous else strides)


def is_channels_last(array: Array) -> bool:
    """Whether axis 1 of (batch, channels, space...) lies inside the spatial axes."""
    if array.ndim < 3 or prod(array.shape[1:]) <= 1:
        return False
    channel, pixel = abs(array.strides[1]), min(map(abs, array.strides[2:]))
    if array.shape[1] > 1:
        axes = zip(array.shape[2:], array.strides[2:], strict=True)
        pixel = min((abs(step) for size, step in axes if size > 1), default=pixel)
        return 0 < channel < pixel
    return 0 < channel <= pixel


def dense(shape: Ints, dtype: DType, channels_last: bool = False) -> MemoryDesc:
    """A result in C order, or with axis 1 innermost."""
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    return MemoryDesc(shape, dtype, dense_layout(shape, order, ())[1])


def dense_like(array: Array, shape: Ints | None = None, dtype: DType | None = None) -> MemoryDesc:
    """A result with its channels last if the array has, and by default of its shape and type."""
    shape = array.shape if shape is None else shape
    return dense(shape, array.dtype if dtype is None else dtype, is_channels_last(array))


def allocator(desc: MemoryDesc) -> Callable[[], Array]:
    """Makes uninitialized arrays with a strided layout."""
    shape, dtype, size = desc.dims, desc.data_type.numpy_dtype, desc.get_size()
    strides = tuple(step * dtype.itemsize for step in desc.strides)
    if not size:
        return partial(np.empty, shape, dtype)
    if size < _WORTH_ALIGNING and size == prod(shape) * dtype.itemsize:
        return lambda: np.ndarray(shape, dtype, None, 0, strides)

    def aligned() -> Array:
        # malloc hands back pages that are already mapped, which `buffers.allocate` never does.
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT, strides)

    return aligned
