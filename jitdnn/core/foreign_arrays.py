"""Takes arrays from other libraries, and gives ours to them, through DLPack or as buffers."""

import ctypes
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.core.buffers import address_of, array_at
from jitdnn.core.data_types import data_type
from jitdnn.core.errors import InvalidArgumentsError


def as_array(value: object, name: str) -> NDArray[Any]:
    """A plain ndarray that shares the memory of an ndarray or a CPU DLPack tensor."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise InvalidArgumentsError(
                f"{name} is a masked array, whose mask would be lost; use filled()"
            )
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InvalidArgumentsError(
            f"{name} is of type {type(value).__name__}, "
            "but must be a memory, a NumPy array or a CPU DLPack tensor"
        )
    try:
        return _from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as refusal:
        raise InvalidArgumentsError(
            f"{name} could not be shared as a CPU DLPack tensor: {refusal}"
        ) from refusal


def as_values(value: Any, name: str) -> NDArray[Any]:
    """A plain ndarray of whatever NumPy can read, for reading only, since it may be a copy."""
    try:
        return as_array(np.asanyarray(_with_plain_arrays(value, name)), name)
    except InvalidArgumentsError:
        raise
    except (RecursionError, TypeError, ValueError) as failure:
        raise InvalidArgumentsError(f"{name} cannot be read as an array: {failure}") from None


def _with_plain_arrays(value: Any, name: str) -> Any:
    """Checks the arrays in a nested list. NumPy would drop masks, and read freed tensors."""
    if is_torch_tensor(value):
        if value.is_neg() and fits_storage(value):
            value = value.resolve_neg()
        return as_array(value, name)
    if isinstance(value, np.ndarray):
        return as_array(value, name)
    if isinstance(value, list | tuple | deque) and not {*map(type, value)} <= {float, int}:
        item = name if name.endswith("[...]") else f"{name}[...]"
        return [_with_plain_arrays(each, item) for each in value]
    return value


def is_torch_tensor(value: object) -> bool:
    return hasattr(value, "untyped_storage")


def fits_storage(tensor: Any) -> bool:
    """Whether a PyTorch tensor still has all its elements. Sharded training frees storages."""
    span = span_of(tensor)
    end = (tensor.storage_offset() + span) * tensor.itemsize
    return not span or bool(end <= tensor.untyped_storage().nbytes())


def span_of(tensor: Any) -> int:
    """How many elements of its storage lie from a PyTorch tensor's first to its last."""
    count: int = tensor.numel()
    if not count or tensor.is_contiguous():
        return count
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum([(size - 1) * stride for size, stride in axes]))


def as_bytes(buffer: Any, name: str) -> NDArray[np.uint8]:
    """The bytes of a contiguous array, tensor or Python buffer."""
    if hasattr(buffer, "__dlpack__"):
        array = as_array(buffer, name)
    else:
        try:
            array = np.asarray(memoryview(buffer))
        except (TypeError, ValueError):
            raise InvalidArgumentsError(
                f"{name} is of type {type(buffer).__name__}, "
                "but must be an array, a CPU DLPack tensor or an object with the buffer protocol"
            ) from None
    if array.dtype.hasobject:
        raise InvalidArgumentsError(f"{name} holds Python objects, not numbers")
    if not array.flags.forc:
        raise InvalidArgumentsError(
            f"{name} is not contiguous; memory.from_numpy wraps an array as it lies"
        )
    return array_at(address_of(array), [array.nbytes], [1], owner=array)


# NumPy's DLPack support lacks bf16, so such tensors cross it labelled as uint16.
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_TYPE_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_dlpack(array: NDArray[Any], **options: Any) -> object:
    """`array.__dlpack__(**options)`, for bf16 too."""
    if array.dtype != data_type.bf16.numpy_dtype:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, _DLPACK_UINT, _DLPACK_BFLOAT)
    return capsule


def _from_dlpack(tensor: Any) -> NDArray[Any]:
    is_bf16 = False

    def export(**options: Any) -> object:
        nonlocal is_bf16
        capsule = tensor.__dlpack__(**options)
        is_bf16 = _relabel(capsule, _DLPACK_BFLOAT, _DLPACK_UINT)
        return capsule

    array = np.from_dlpack(SimpleNamespace(__dlpack__=export))
    if array.size and array.flags.owndata:  # NumPy allocates in place of a null pointer
        raise BufferError("it has no storage")
    if is_torch_tensor(tensor):  # PyTorch exports such tensors with no complaint.
        if not fits_storage(tensor):
            raise BufferError("its storage has been freed or shrunk")
        if tensor.is_neg():
            raise BufferError("its negative bit is set; use resolve_neg()")
    return array.view(data_type.bf16.numpy_dtype) if is_bf16 else array


def _relabel(capsule: object, old: int, new: int) -> bool:
    """Change the type code in a DLPack capsule if it is `old`, and say whether it was."""
    name = _capsule_name(capsule)
    if name not in _TYPE_CODE_OFFSET:
        raise BufferError("its capsule is not a fresh DLPack tensor")
    code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSET[name])
    if code.value != old:
        return False
    code.value = new
    return True
