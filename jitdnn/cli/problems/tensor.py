"""One argument of a problem."""

import math
import string
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitdnn
from jitdnn import memory
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import Dims
from jitdnn.core.tags import parse_tag, spell_tag

Array = NDArray[Any]
Arrays = dict[str, Array]
"""Values in logical order, by tensor name."""

PAGE_BYTES = 4096


def argument_key(name: str) -> int:
    """The key of the tensor called `name`, in jitdnn and in oneDNN."""
    if name.startswith("multiple_src_"):
        return jitdnn.MULTIPLE_SRC + int(name.removeprefix("multiple_src_"))
    return int(getattr(jitdnn, name.upper()))


def allocate(size: int) -> Array:
    """Every side's bytes come from here, so that none has better alignment or larger pages."""
    raw = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -raw.ctypes.data % PAGE_BYTES
    return raw[start : start + size]


@dataclass(frozen=True)
class Tensor:
    dims: Dims
    dtype: str
    layout: str
    """`any`, `plain`, `last` or a format tag."""
    channel_axis: int = 1
    """The axis that `last` makes innermost."""
    start: float | None = None
    """What an output that the primitive adds to holds before a checked call."""

    @property
    def accumulates(self) -> bool:
        return self.start is not None

    @property
    def tag(self) -> str:
        axes = string.ascii_lowercase[: len(self.dims)]
        channels = axes[self.channel_axis : self.channel_axis + 1]
        channels_last = axes.replace(channels, "") + channels
        tags = {"plain": axes, "abx": axes, "last": channels_last, "axb": channels_last}
        return tags.get(self.layout, self.layout)

    @property
    def desc(self) -> memory.desc:
        return memory.desc(self.dims, self.dtype, self.tag)

    @property
    def is_blocked(self) -> bool:
        return any(map(str.isdigit, self.layout))

    @property
    def is_strided(self) -> bool:
        return self.layout != "any" and not self.is_blocked

    @property
    def as_array(self) -> "Tensor":
        """The tensor as an array holds it: in C order, unless its layout is strided."""
        return self if self.is_strided else replace(self, layout="plain")

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return self.desc.data_type.numpy_dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.numpy_dtype.itemsize

    def onednn_desc(self, library: Library) -> Handle:
        tag = spell_tag(*parse_tag(self.tag)) if self.is_blocked else self.tag
        layout = self.desc.strides if self.is_strided else tag
        return library.memory_desc(self.dims, self.dtype, layout)

    def array(self, values: Array | None = None) -> Array:
        """A new array of `values`, or of poison that shows what a primitive left unwritten."""
        dtype = self.numpy_dtype
        strides = [step * dtype.itemsize for step in self.as_array.desc.strides]
        storage = allocate(self.nbytes)
        array: Array = np.ndarray(self.dims, dtype, storage, strides=strides)
        if values is not None:
            array[...] = values
        elif self.accumulates:
            array[...] = self.start
        else:
            storage.fill(0xFF)  # NaN in every floating-point type.
        return array
