"""One argument of a problem."""

import math
import re
import string
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn import memory
from jitdnn.cli.problems.notation import NIBBLES, Dims

Array = NDArray[Any]
Arrays = dict[str, Array]
"""Values in logical order, by tensor name."""

PAGE_BYTES = 4096


def allocate(size: int) -> Array:
    """Every side's bytes come from here, so that none has better alignment or larger pages."""
    raw = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -raw.ctypes.data % PAGE_BYTES
    return raw[start : start + size]


def _at_rank(tag: str, axes: str) -> str:
    """In benchdnn's tags `x` is every axis not named, and `y` also swaps the last two."""
    if not re.fullmatch("[a-lA-L]*[xy][a-lA-L]*([0-9]+[a-l])*", tag):
        return tag
    others = "".join(axis for axis in axes if axis not in tag.lower())
    # Axes that this rank does not have are dropped, with their blocks.
    parts = re.findall("[0-9]*[a-zA-Z]", re.sub("[xy]", others, tag))
    parts = [part for part in parts if part[-1].lower() in axes]
    if "y" in tag:
        parts[-2:] = reversed(parts[-2:])
    return "".join(parts)


@dataclass(frozen=True)
class Tensor:
    dims: Dims
    dtype: str
    layout: str
    """`any`, `plain`, `last` or a format tag."""
    channel_axis: int = 1
    """The axis that `last` makes innermost."""
    start: float | None = None
    """The scale of what an output that the primitive adds to holds before a checked call."""
    strides: Dims = ()
    """If there are any, they replace those of the layout."""

    @property
    def accumulates(self) -> bool:
        return self.start is not None

    def initial_values(self) -> Array:
        """What an accumulating output starts with. They vary, to show a read of the wrong one."""
        multiples = np.random.default_rng(0).integers(1, 4, self.dims, np.int8)
        return self.saturated(np.asarray((self.start or 0) * multiples))

    @property
    def tag(self) -> str:
        axes = string.ascii_lowercase[: len(self.dims)]
        if self.layout == "plain":
            return axes
        if self.layout == "last":
            channels = axes[self.channel_axis : self.channel_axis + 1]
            return axes.replace(channels, "") + channels
        return _at_rank(self.layout, axes)

    @property
    def desc(self) -> memory.desc:
        return memory.desc(self.dims, self.dtype, self.strides or self.tag)

    @property
    def is_blocked(self) -> bool:
        return any(map(str.isdigit, self.layout))

    @property
    def is_strided(self) -> bool:
        return self.layout != "any" and not self.is_blocked

    @property
    def as_array(self) -> "Tensor":
        """The tensor as an array holds it: in C order, unless its layout is strided."""
        if self.dtype in NIBBLES:
            return replace(self, dtype=self.dtype.replace("4", "8"), layout="plain", strides=())
        return self if self.is_strided else replace(self, layout="plain")

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return self.desc.data_type.numpy_dtype

    @property
    def nbytes(self) -> int:
        size = math.prod(self.dims) * self.numpy_dtype.itemsize
        return (size + 1) // 2 if self.dtype in NIBBLES else size

    def saturated(self, values: Array) -> Array:
        """Within the range of 4 bits, if that is its type. NumPy has the ranges of the others."""
        if self.dtype not in NIBBLES:
            return values
        low = -8 if self.dtype == "s4" else 0
        return np.asarray(np.clip(values, low, low + 15))

    def array(self, values: Array | None = None) -> Array:
        """A new array of `values`, or of poison that shows what a primitive left unwritten."""
        dtype = self.numpy_dtype
        desc = self.as_array.desc
        strides = [step * dtype.itemsize for step in desc.strides]
        storage = allocate(desc.get_size())
        array: Array = np.ndarray(self.dims, dtype, storage, strides=strides)
        if values is not None:
            array[...] = self.saturated(values)
        elif self.accumulates:
            array[...] = self.initial_values()
        else:
            storage.fill(7 if self.dtype in NIBBLES else 0xFF)  # NaN in every floating-point type.
        return array
