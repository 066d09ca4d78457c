"""Raw access to other libraries' tensors."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from jitdnn.core import system
from jitdnn.core.data_types import data_type
from jitdnn.core.errors import InvalidArgumentsError, OutOfMemoryError

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_SLAB, _MANY_PAGES = 4 * HUGE_PAGE, 128 << 10

_read_pointer = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """The address of element 0."""
    # NumPy's ABI puts it right after the object header; `array.ctypes.data` is ten times slower.
    return _read_pointer(id(array) + _OBJECT_HEADER).value


def allocate(size: int, is_brief: bool = False) -> NDArray[np.uint8]:
    """`size` zero bytes that start on a cache line, or on a huge page if they would fill one.

    If it `is_brief` and not tiny, its pages go back to the system, where malloc might keep them.
    """
    is_mapped = size >= (_MANY_PAGES if is_brief else HUGE_PAGE)
    alignment = HUGE_PAGE if size >= HUGE_PAGE else ALIGNMENT
    total = size + alignment
    # A last huge page that would be mostly empty is left to small ones, wherever the first starts.
    advised = (size + HUGE_PAGE // 4) // HUGE_PAGE * HUGE_PAGE + HUGE_PAGE - system.page_size()
    try:
        pages = system.huge_pages(total, advised) if is_mapped else None
        padded = np.zeros(total, np.uint8) if pages is None else np.frombuffer(pages, np.uint8)
    except (MemoryError, OSError, OverflowError, ValueError):
        raise OutOfMemoryError(f"could not allocate {size:,} bytes") from None
    start = -address_of(padded) % alignment
    return padded[start : start + size]


class Slabs:
    """Places buffers that are too small for a huge page side by side, so that they share some.

    It suits those that live and die together, since a slab is freed only with its last buffer.
    Calls must not overlap.
    """

    def __init__(self) -> None:
        self._slab: Callable[[], NDArray[np.uint8] | None] = lambda: None
        self._start = self._stop = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        if not _MANY_PAGES <= size < HUGE_PAGE:
            return allocate(size)
        if (slab := self._slab()) is None or self._start + size > self._stop:
            space = allocate(_SLAB)
            slab = cast(NDArray[np.uint8], space.base)  # This is what each slice keeps alive.
            self._slab, self._start = weakref.ref(slab), address_of(space) - address_of(slab)
            self._stop = self._start + _SLAB
        start, self._start = self._start, self._start + size + -size % ALIGNMENT
        return slab[start : start + size]


def array_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    itemsize: int = 1,
    owner: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Unsigned integers at `address`, which keep `owner` alive and are writable if it is."""
    interface = {
        "version": 3,
        "data": (address, owner is None or not owner.flags.writeable),
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"=u{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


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
