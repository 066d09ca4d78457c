"""Constant weights, kept in the layouts that kernels read fastest."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.operators.eager import Constant
from jitdnn.ops._arguments import Array, floats
from jitdnn.ops._tape import Tracked


class PackedWeight:
    """What `pack` returns: a snapshot of weights, which later changes to them do not reach."""

    def __init__(self, weight: ArrayLike) -> None:
        self._values: Array = floats("pack", weight=weight)[0].copy().view(Constant)
        self._values.flags.writeable = False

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
        return np.asarray(self._values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        # The layouts suit this CPU only.
        return PackedWeight, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<PackedWeight {self.shape} {self.dtype}>"


Weight = ArrayLike | PackedWeight


def pack(weight: ArrayLike) -> PackedWeight:
    """A snapshot of constant weights for `linear`, `matmul`, `conv` or `conv_transpose`.

    The first call that uses it rearranges it for its kernel, and later calls skip that work.
    """
    return weight if isinstance(weight, PackedWeight) else PackedWeight(weight)


def snapshot(weight: Any) -> Any:
    """The array inside weights that are packed. Any other value stays as it is."""
    if type(weight) is Tracked and isinstance(weight.value, PackedWeight):
        return weight.derived(weight.value._values, lambda dy: dy)
    return weight._values if isinstance(weight, PackedWeight) else weight
