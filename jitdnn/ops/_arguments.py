"""Turns what a caller passes into arrays and numbers, or into an error in the caller's terms."""

import array as array_module
import operator
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

from jitdnn.core import foreign_arrays
from jitdnn.core.data_types import is_float, wide_type
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.eager import Constant
from jitdnn.operators.losses import IGNORED
from jitdnn.ops._tape import Tracked, plain

Array = NDArray[Any]
DType = np.dtype[Any]

_ARRAY_TYPES = np.ndarray, Constant
_LARGEST = 2**31 - 1


def refusal(op: str, complaint: str) -> InvalidArgumentsError:
    return InvalidArgumentsError(f"{op}: {complaint}")


def floats(
    op: str, optional: Collection[str] = (), may_be_wide: Collection[str] = (), /, **named: Any
) -> list[Any]:
    """The values as aligned, native arrays of one floating-point type. The optional may be None.

    Those that `may_be_wide` may also have its `wide_type`. Lists and Python numbers take the type
    of the arrays beside them, or else float64.
    """
    dtype = None
    for name, value in named.items():
        if type(value) is Tracked:
            value = value.value
        if type(value) in _ARRAY_TYPES and value.flags.aligned:
            if dtype is None and is_float(value.dtype):
                dtype = value.dtype
            if value.dtype is dtype:
                continue
        elif value is None and name in optional:
            continue
        return _converted(op, optional, may_be_wide, named)
    return [*named.values()]


def _converted(
    op: str, optional: Collection[str], may_be_wide: Collection[str], given: dict[str, object]
) -> list[Any]:
    named = {name: plain(value) for name, value in given.items()}
    arrays = {n: as_array(op, n, v) for n, v in named.items() if v is not None or n not in optional}
    typed = [name for name, array in arrays.items() if _has_type(named[name])]
    dtype = arrays[typed[0]].dtype if typed else np.dtype(np.float64)
    for name in typed:
        if not is_float(found := arrays[name].dtype):
            known = "float32 or float64, or else bfloat16 or float16"
            raise refusal(op, f"{name} has type {found}, but must be {known}; use astype")
        if found != dtype and not (name in may_be_wide and found == wide_type(dtype)):
            raise refusal(
                op, f"{name} has type {found}, but {typed[0]} has {dtype}; use astype on one"
            )
    arrays |= {
        name: array.astype(dtype, copy=False) for name, array in arrays.items() if name not in typed
    }
    return [
        value.derived(arrays[name], lambda dy: dy) if type(value) is Tracked else arrays.get(name)
        for name, value in given.items()
    ]


def _has_type(value: object) -> bool:
    if type(value) is Tracer:
        return not value.is_weak
    return hasattr(value, "dtype") or isinstance(value, memoryview | array_module.array)


def as_array(op: str, name: str, value: object) -> Array:
    """An aligned array of real numbers in native byte order. It is a copy only if it has to be."""
    if type(value) is Constant or type(value) is Tracer:
        return cast(Array, value)
    if hasattr(value, "__dlpack__") and not foreign_arrays.is_torch_tensor(value):
        array = foreign_arrays.as_array(value, f"{op}: {name}")
    else:
        array = foreign_arrays.as_values(value, f"{op}: {name}")
    if array.dtype.kind not in "biuf" and not is_float(array.dtype):
        found = f"has type {array.dtype}" if array.ndim else f"is {_brief(value)}"
        raise refusal(op, f"{name} {found}, but must be an array of real numbers")
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def integer(op: str, name: str, value: Any, least: int = 1) -> int:
    with suppress(TypeError):
        if least <= (number := value if is_size(value) else operator.index(value)) <= _LARGEST:
            return number
    bounds = f"from {least} to 2**31 - 1" if least >= 0 else "of moderate size"
    raise refusal(op, f"{name} is {_brief(value)}, but must be an integer {bounds}")


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1


def per_axis(op: str, name: str, value: Any, axes: int, least: int = 1) -> Ints:
    """An integer for each spatial axis, from one for all or from a sequence."""
    if type(value) is int and least <= value <= _LARGEST:
        return (value,) * axes
    values = [integer(op, name, each, least) for each in (value if is_sequence(value) else [value])]
    if len(values) not in (1, axes):
        raise refusal(
            op, f"{name} is {value!r}, but needs one value, or one for each of {axes} spatial axes"
        )
    return tuple(values * (axes // len(values)))


def checked_out(op: str, out: object, shape: Ints, dtype: DType) -> Array:
    """The caller's `out`, if a result of this shape and type can be written to it."""
    if not isinstance(out, np.ndarray):
        raise refusal(op, f"out is of type {type(out).__name__}, but must be a NumPy array")
    if type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray):
        raise refusal(op, "out is a masked array, whose mask would hide results")
    if out.shape != shape:
        raise refusal(op, f"out has shape {out.shape}, but the result has {shape}")
    if out.dtype != dtype and out.dtype.newbyteorder("=") != dtype:
        raise refusal(op, f"out has type {out.dtype}, but the result has {dtype}")
    if 0 in out.strides and out.size:
        axes = zip(shape, out.strides, strict=True)
        if any(size > 1 and not stride for size, stride in axes):
            raise refusal(op, "out is a broadcast view, whose elements share memory")
    if not out.flags.writeable:
        raise refusal(op, "out is read-only")
    return out


def check_rank(op: str, x: Array, least: int, most: int = MAX_RANK) -> None:
    if not least <= x.ndim <= most:
        raise refusal(op, f"input has shape {x.shape}, but must have {least} to {most} axes")


def checked_indices(
    op: str, name: str, value: object, count: int, things: str, ignored: int | None = None
) -> Array:
    """A copy, which no other thread can change, with a negative number for each `ignored`."""
    copy = as_array(op, name, value).copy()
    if copy.size and copy.dtype.kind not in "iu":
        raise refusal(
            op, f"{name} has type {copy.dtype}, but must hold integer indices of {things}"
        )
    complaint = f"{name} has the value {{index}}, but there are {{length}} {things}"
    if type(value) is Tracer:
        return _traced_indices(op, copy, count, complaint, ignored)
    indices, used = copy.astype(np.int32 if count <= _LARGEST else np.int64), copy
    if ignored is not None and (skips := copy == ignored).any():
        indices[skips], used = IGNORED, copy[~skips]
    for extreme in (used.min(), used.max()) if used.size else ():
        if not 0 <= int(extreme) < count:
            raise refusal(op, complaint.format(index=extreme, length=count))
    return indices


def _traced_indices(op: str, given: Any, count: int, complaint: str, ignored: int | None) -> Array:
    indices = used = given if given.dtype.kind == "i" else given.astype(np.int64)
    if count == 0 and given.size:
        raise refusal(op, complaint.format(index="of a traced array", length=0))
    if ignored is not None:
        skips = indices == ignored
        used = np.where(skips, 0, indices)
        indices = indices if ignored < 0 else np.where(skips, IGNORED, indices)
    check_range(used, 0, count - 1, count, InvalidArgumentsError, f"{op}: {complaint}")
    return cast(Array, indices)


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"of type {type(value).__name__}"
