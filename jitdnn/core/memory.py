"""The memory object: a descriptor and the buffer that it describes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitdnn.core import buffers, data_types, foreign_arrays, tags
from jitdnn.core.data_types import NIBBLES
from jitdnn.core.descriptor import MemoryDesc, reach_of
from jitdnn.core.engine import Engine, checked_engine
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import factors, flat_factors


class Storage(NamedTuple):
    """A buffer and what calls need to know of it, in one tuple that is replaced atomically."""

    raw: NDArray[np.uint8]
    address: int  # of logical element 0
    writable: bool
    identity: tuple[object, ...]  # of the descriptor


class memory:
    """A tensor: a `memory.desc` and a buffer.

    `memory(md, engine)` allocates a zeroed buffer, aligned to 64 bytes.
    `memory(md, engine, buffer)` wraps a contiguous buffer without copying, keeps it alive, and
    writes zeros into its padding. `memory.from_numpy(array)` wraps an array as it lies.
    """

    desc: TypeAlias = MemoryDesc
    data_type: TypeAlias = data_types.data_type
    format_tag: TypeAlias = tags.format_tag

    def __init__(self, md: MemoryDesc, engine: Engine, buffer: object = None) -> None:
        if not isinstance(md, MemoryDesc):
            raise InvalidArgumentsError(
                f"memory: expected a memory.desc, but got {type(md).__name__}; "
                "memory.from_numpy wraps an array"
            )
        if md.is_any:
            raise InvalidArgumentsError(
                f"memory: {md} has no layout yet; ask the primitive descriptor for the one "
                "that it chose, as in pd.weights_desc()"
            )
        if md.has_runtime_dims:
            raise InvalidArgumentsError(
                f"memory: {md} is for a primitive descriptor; "
                "a memory needs the real dims and strides"
            )
        self._desc, self._engine = md, checked_engine("memory", engine)
        if buffer is None:
            self._storage = _storage(md, buffers.allocate(max(md.get_size(), _placement(md)[1])))
        else:
            self.set_data_handle(buffer)

    @staticmethod
    def from_numpy(array: NDArray[Any]) -> memory:
        """Wrap an array with whatever strides it has, without copying."""
        array = foreign_arrays.as_array(array, "memory.from_numpy: the array")
        dtype = data_types.as_data_type(array.dtype)
        if array.ndim == 0:
            raise InvalidArgumentsError("memory.from_numpy: the array has no dims; reshape it to 1")
        if array.size == 0:
            return memory(MemoryDesc(array.shape, dtype), Engine())
        if not array.flags.aligned:
            raise InvalidArgumentsError(
                f"memory.from_numpy: the elements are not aligned to {dtype.itemsize} bytes; "
                "pass a copy"
            )
        md = MemoryDesc(array.shape, dtype, [step // dtype.itemsize for step in array.strides])
        start, size = _placement(md)
        raw = buffers.array_at(buffers.address_of(array) - start, [size], [1], owner=array)
        return memory(md, Engine(), raw)

    def get_desc(self) -> MemoryDesc:
        """The descriptor."""
        return self._desc

    def get_engine(self) -> Engine:
        """The engine that the memory was made for."""
        return self._engine

    def get_data_handle(self) -> NDArray[np.uint8]:
        """The raw storage as bytes, writable unless a read-only buffer was wrapped."""
        return self._storage.raw.view()

    def set_data_handle(self, buffer: object) -> None:
        """Use another contiguous buffer from now on, and write zeros into its padding."""
        storage = _storage(self._desc, foreign_arrays.as_bytes(buffer, "memory: the buffer"))
        _zero_padding(self._desc, storage)
        self._storage = storage

    def map_data(self) -> NDArray[np.uint8]:
        """The same as `get_data_handle`: CPU memory is always mapped."""
        return self.get_data_handle()

    def unmap_data(self, mapped: object) -> None:
        """Do nothing: CPU memory is always mapped."""

    def numpy(self) -> NDArray[Any]:
        """The values in logical order: a view of a strided layout, or a read-only copy of a
        blocked or 4-bit one."""
        view = _factored_view(self._desc, self._storage)
        if has_array_form(self._desc):
            return view
        values = _unblocked(self._desc, view)[tuple(map(slice, self._desc.dims))]
        values = np.ascontiguousarray(values)
        values.flags.writeable = False
        return values

    def write(self, array: ArrayLike) -> None:
        """Copy in values that are in logical order, whatever the layout."""
        md, storage = self._desc, self._storage
        with _editing(md, storage) as view:
            if not storage.writable:
                raise InvalidArgumentsError("memory.write: the buffer is read-only")
            values = _checked_values(md, array)
            if md.inner_blocks:
                padded = _unblocked(md, view)
                padded[tuple(map(slice, md.dims))] = values
                values = padded.reshape(view.shape)
            view[...] = values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and not has_array_form(self._desc):
            form = "blocked" if self._desc.inner_blocks else "two to a byte"
            raise InvalidArgumentsError(f"memory: {self._desc} is {form}, so it has no NumPy view")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if self._desc.inner_blocks:
            raise _NotExportableError(
                f"memory: DLPack cannot describe the blocked layout of {self._desc}; "
                "reorder it to a strided one, or copy it with numpy()"
            )
        if self._desc.data_type in NIBBLES:
            raise _NotExportableError(
                f"memory: {self._desc} has two elements to a byte; copy it with numpy()"
            )
        return foreign_arrays.to_dlpack(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._storage.raw.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy needs an aligned buffer and an address of its own.
        raw = self._storage.raw[: _placement(self._desc)[1]]
        if has_array_form(self._desc) and (values := self.numpy()).nbytes < raw.size:
            # The gaps between the elements may belong to another tensor, so leave them out.
            return _restored_from_values, (self._desc, self._engine, values.copy())
        return _restored, (self._desc, self._engine, raw)

    def __repr__(self) -> str:
        return f"memory({self._desc})"


class _NotExportableError(InvalidArgumentsError, BufferError):
    """DLPack's consumers expect a BufferError."""


def has_array_form(md: MemoryDesc) -> bool:
    """Whether an array can lie in memory as such a tensor does."""
    return not md.inner_blocks and md.data_type not in NIBBLES


def _restored(md: MemoryDesc, engine: Engine, raw: NDArray[np.uint8]) -> memory:
    restored = memory(md, engine)
    restored.get_data_handle()[: raw.size] = raw
    return restored


def _restored_from_values(md: MemoryDesc, engine: Engine, values: NDArray[Any]) -> memory:
    restored = memory(md, engine)
    restored.numpy()[...] = values
    return restored


def _placement(md: MemoryDesc) -> tuple[int, int]:
    """The byte of a buffer at which element 0 lies, and the least size of that buffer."""
    first, end = reach_of(md)
    if first == end:
        return 0, 0
    start = max(md.offset0, -first)  # negative strides reach back from element 0
    return start * md.data_type.itemsize, (start + end) * md.data_type.itemsize


def _storage(md: MemoryDesc, raw: NDArray[np.uint8]) -> Storage:
    start, size = _placement(md)
    address = buffers.address_of(raw) + start
    if raw.size < size:
        raise InvalidArgumentsError(
            f"memory: the buffer has {raw.size} bytes, but {md} needs {size}"
        )
    if size and address % md.data_type.itemsize:
        raise InvalidArgumentsError(
            f"memory: the buffer is not aligned to the {md.data_type.itemsize} bytes "
            f"of one {md.data_type.name}"
        )
    return Storage(raw, address, raw.flags.writeable, md.identity())


def _factored_view(md: MemoryDesc, storage: Storage) -> NDArray[Any]:
    """A view with an axis for each dim, followed by one for each of that dim's blocks.

    4-bit elements are first copied to a byte each.
    """
    if md.is_zero():
        raise InvalidArgumentsError("memory: the zero descriptor marks a tensor with no values")
    dtype = md.data_type.numpy_dtype
    shape, strides = zip(*flat_factors(md), strict=True)
    if 0 in shape:
        return np.empty(shape, dtype)
    byte_strides = [stride * dtype.itemsize for stride in strides]
    start, end = _placement(md)
    raw = _unpacked(storage.raw[:end], dtype) if md.data_type in NIBBLES else storage.raw
    return np.ndarray(shape, dtype, raw.data, start, byte_strides)


def _unpacked(raw: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[Any]:
    in_high_halves = np.stack([raw << 4, raw], axis=1).ravel()
    return np.asarray(in_high_halves.view(dtype) >> 4)


@contextmanager
def _editing(md: MemoryDesc, storage: Storage) -> Iterator[NDArray[Any]]:
    """A factored view whose changes reach the buffer, even if it is of a copy."""
    view = _factored_view(md, storage)
    yield view
    if md.data_type in NIBBLES and storage.writable:
        nibbles = view.ravel("K").view(np.uint8) & 15
        storage.raw[: (nibbles.size + 1) // 2] = nibbles[::2]
        storage.raw[: nibbles.size // 2] |= nibbles[1::2] << 4


def _unblocked(md: MemoryDesc, view: NDArray[Any]) -> NDArray[Any]:
    """A row-major copy of a factored view, with one axis for each dim and its padding."""
    return view.copy().reshape([prod(size for size, _ in of_dim) for of_dim in factors(md)])


def _zero_padding(md: MemoryDesc, storage: Storage) -> None:
    if md.padded_dims == md.dims or 0 in md.dims:
        return
    with _editing(md, storage) as view:
        _zero_padding_of(view, md, storage.writable)


def _zero_padding_of(view: NDArray[Any], md: MemoryDesc, is_writable: bool) -> None:
    outer_axes: tuple[slice, ...] = ()
    for dim, of_dim in enumerate(factors(md)):
        sizes = [size for size, _ in of_dim]
        indices = np.unravel_index(np.arange(md.dims[dim], md.padded_dims[dim]), sizes)
        padding: tuple[Any, ...] = (*outer_axes, *indices)
        if is_writable:
            view[padding] = 0
        elif view[padding].any():
            raise InvalidArgumentsError(
                f"memory: the buffer is read-only, and its padding for {md} is not zero"
            )
        outer_axes += (slice(None),) * len(sizes)


def _checked_values(md: MemoryDesc, array: ArrayLike) -> NDArray[Any]:
    values, dtype = (
        foreign_arrays.as_values(array, "memory.write: the array"),
        md.data_type.numpy_dtype,
    )
    if values.shape != md.dims:
        raise InvalidArgumentsError(
            f"memory.write: the array has shape {values.shape}, but the dims are {md.dims}"
        )
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise InvalidArgumentsError(f"memory.write: expected real numbers, but got {values.dtype}")
    is_nibble = md.data_type in NIBBLES
    if dtype.kind in "iu" and (values.dtype != dtype or is_nibble):
        with np.errstate(invalid="ignore"):
            held = values.astype(dtype)
        if not np.array_equal(held << 4 >> 4 if is_nibble else held, values):
            raise InvalidArgumentsError(
                f"memory.write: {md.data_type.name} cannot hold these {values.dtype} values; "
                "a reorder rounds and saturates"
            )
    return values
