"""Element types, and their NumPy counterparts."""

from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitdnn.core.enums import NamedEnum
from jitdnn.core.errors import InvalidArgumentsError


class data_type(NamedEnum):
    """The type of a tensor's elements; known to users as `memory.data_type`."""

    undef = 0
    f16 = 1
    bf16 = 2
    f32 = 3
    s32 = 4
    s8 = 5
    u8 = 6
    f64 = 7
    # Only the arrays of a traced function have these.
    boolean = 8
    s16 = 9
    u16 = 10
    u32 = 11
    s64 = 12
    u64 = 13
    # Only a `memory` holds these: two to a byte, the first in the low half.
    s4 = 14
    u4 = 15

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        """NumPy's type for the same bits or, for 4 bits, the byte that holds the same value."""
        if self is data_type.undef:
            raise InvalidArgumentsError("data_type.undef has no NumPy counterpart")
        if self is data_type.bf16:
            import ml_dtypes  # It can take over a second to load, so only bf16's users pay.

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return _NUMPY_DTYPES[NIBBLES.get(self, self)]

    @cached_property
    def itemsize(self) -> int:
        """The bytes in one element, rounded up; 0 for `undef`."""
        return 0 if self is data_type.undef else self.numpy_dtype.itemsize


_DNNL_DTYPES: dict[data_type, np.dtype[Any]] = {
    data_type.f16: np.dtype(np.float16),
    data_type.f32: np.dtype(np.float32),
    data_type.f64: np.dtype(np.float64),
    data_type.s32: np.dtype(np.int32),
    data_type.s8: np.dtype(np.int8),
    data_type.u8: np.dtype(np.uint8),
}
_ARRAY_DTYPES: dict[data_type, np.dtype[Any]] = {
    data_type.boolean: np.dtype(np.bool_),
    data_type.s16: np.dtype(np.int16),
    data_type.u16: np.dtype(np.uint16),
    data_type.u32: np.dtype(np.uint32),
    data_type.s64: np.dtype(np.int64),
    data_type.u64: np.dtype(np.uint64),
}
ONLY_IN_GRAPHS = frozenset(_ARRAY_DTYPES)
# The 4-bit types, each with the byte that its values widen to.
NIBBLES = {data_type.s4: data_type.s8, data_type.u4: data_type.u8}
_NUMPY_DTYPES = _DNNL_DTYPES | _ARRAY_DTYPES
_NUMPY_FLOATS = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16)
_BY_NAME = {member.name: member for member in data_type if member not in _ARRAY_DTYPES}
_BY_NUMPY_DTYPE = {dtype: member for member, dtype in _DNNL_DTYPES.items()}


def as_data_type(value: data_type | DTypeLike) -> data_type:
    """The member meant by a member, a string in DNNL's spelling or a NumPy dtype."""
    if isinstance(value, data_type):
        return value
    if isinstance(value, np.dtype) and (member := _BY_NUMPY_DTYPE.get(value)):
        return member
    # DNNL's spelling comes first: to NumPy, "u8" is uint64 and "f16" is a long double.
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    if value is not None:  # NumPy reads None as float64
        with suppress(TypeError, ValueError, SyntaxError, KeyError):
            return _BY_NUMPY_DTYPE[np.dtype(value)]
        with suppress(TypeError, ValueError, SyntaxError):
            if data_type.bf16.numpy_dtype == np.dtype(value):
                return data_type.bf16
    known = ", ".join(name for name in _BY_NAME if name != "undef")
    raise InvalidArgumentsError(
        f"unsupported data type {value!r}; expected one of {known}, in native byte order"
    )


def wide_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of sums, statistics and intermediate values: f32 for bf16 and f16, else its own."""
    return np.dtype(np.float32) if dtype.itemsize < 4 and dtype.kind not in "biu" else dtype


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether kernels have this floating-point type. bfloat16 goes by name, being slow to load."""
    return dtype in _NUMPY_FLOATS or (dtype.type.__name__ == "bfloat16" and dtype.isnative)


@lru_cache(maxsize=64)
def data_type_of(dtype: np.dtype[Any]) -> data_type:
    """For an array's type, which may also be bool or an integer type that DNNL lacks."""
    for member, own in _NUMPY_DTYPES.items():
        if own == dtype:
            return member
    if is_float(dtype):
        return data_type.bf16
    raise InvalidArgumentsError(
        f"unsupported data type {dtype!r}; expected float16, bfloat16, float32, float64, "
        "an integer type or bool, in native byte order"
    )
