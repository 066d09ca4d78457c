"""Constant weights, kept in the layouts that kernels read fastest."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine
from jitdnn.core.keys import DST, SRC
from jitdnn.core.memory import memory
from jitdnn.ops._arguments import Array, floats
from jitdnn.ops._layouts import describe
from jitdnn.primitives.reorder import reorder


class PackedWeight:
    """What `pack` returns: a snapshot of weights, which later changes to them do not reach."""

    def __init__(self, weight: ArrayLike) -> None:
        self._values: Array = floats("pack", weight=weight)[0].copy()
        self._values.flags.writeable = False
        self._copies: dict[object, memory] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights."""
        return self._values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the weights."""
        return self._values.dtype

    def numpy(self) -> Array:
        """The values, read-only."""
        return self._values.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        # The layouts suit this CPU only.
        return PackedWeight, (self._values,)

    def __repr__(self) -> str:
        return f"<PackedWeight {self.shape} {self.dtype}>"

    def _laid_out(self, view: Array, desc: MemoryDesc) -> memory:
        """A view of the snapshot, copied to a primitive's layout when that is first asked for."""
        key = view.strides, desc.identity()
        if (copy := self._copies.get(key)) is None:
            engine = Engine()
            copy = memory(desc, engine)
            pd = reorder.primitive_desc(engine, describe(view), engine, desc)
            reorder(pd)({SRC: view, DST: copy})
            self._copies[key] = copy
        return copy


Weight = ArrayLike | PackedWeight


def pack(weight: ArrayLike) -> PackedWeight:
    """A snapshot of constant weights for `linear`, `matmul`, `conv` or `conv_transpose`.

    The first call that uses it rearranges it for its kernel, and later calls skip that work.
    """
    return weight if isinstance(weight, PackedWeight) else PackedWeight(weight)


def unpacked(weight: object) -> tuple[object, PackedWeight | None]:
    """The values of weights that may be packed, and their packing if so."""
    return (weight._values, weight) if isinstance(weight, PackedWeight) else (weight, None)


def describe_weight(view: Array, is_packed: bool) -> MemoryDesc:
    return MemoryDesc(view.shape, view.dtype, "any") if is_packed else describe(view)
