"""The quick way through a call: generated code checks the usual arguments and runs the kernel.

It only accepts or declines. `Signature.bind` judges what it declines, and words every refusal.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from jitdnn.codegen import entry
from jitdnn.core import system
from jitdnn.core.arguments import InPlace, Parameter, in_place_outputs
from jitdnn.core.descriptor import reach_of
from jitdnn.core.errors import OutOfMemoryError
from jitdnn.core.layout import Ints
from jitdnn.core.memory import has_array_form, memory
from jitdnn.core.tags import MAX_RANK
from jitdnn.runtime import code
from jitdnn.runtime.launch import Header, Launcher

_Enter = Callable[[bytes, tuple[object, ...], Header], bool]

_METH_FASTCALL = 0x80
_HEAD = object.__basicsize__
_LAYOUT = entry.ObjectLayout(
    type=_HEAD - 8,
    length=_HEAD,
    bytes_data=bytes.__basicsize__ - 1,
    tuple_items=tuple.__basicsize__,
    data=_HEAD,
    rank=_HEAD + 8,
    dims=_HEAD + 16,
    strides=_HEAD + 24,
    dtype=_HEAD + 40,
    flags=_HEAD + 48,
)
_OBJECTS = {"ndarray": np.ndarray, "memory": memory, "_storage": sys.intern("_storage")}
# For each rank, an `entry.Tensor` with its dims and strides.
_TENSOR_RECORDS = [
    struct.Struct(f"{len(entry.Tensor._fields)}q" + 2 * f"{rank}q{8 * (MAX_RANK - rank)}x")
    for rank in range(MAX_RANK + 1)
]
_CALL_RECORD = struct.Struct(f"{len(entry.Call._fields)}q")


class _Shortcut:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._prepared: tuple[_Enter, bytes] | None = None

    def run(self, values: tuple[object, ...]) -> bool:
        """Runs on a value for each parameter, or does nothing and returns False."""
        try:
            header = self._launcher.header()
        except OutOfMemoryError:  # a wrong argument is the better thing to report
            return False
        enter, table = self._prepared or self._prepare()
        return enter(table, values, header)

    def _prepare(self) -> tuple[_Enter, bytes]:
        """Left for the first call, since many primitives are made only to be looked at."""
        launcher, tensors = self._launcher, self._tensors()
        if tensors is None:
            self._prepared = _decline, b""
        else:
            call = _CALL_RECORD.pack(launcher.address, len(launcher.table), len(launcher.places))
            self._prepared = _entry_point(), b"".join([call, launcher.table.tobytes(), *tensors])
        return self._prepared

    def _tensors(self) -> list[bytes] | None:
        """A record for each value, which points into this object; or None to decline all calls."""
        raise NotImplementedError


class Shortcut(_Shortcut):
    """Runs a kernel on plain arrays and memories that have exactly its layouts."""

    def __init__(
        self, parameters: Sequence[Parameter], in_place: InPlace, launcher: Launcher
    ) -> None:
        super().__init__(launcher)
        self._parameters, self._in_place = parameters, in_place

    def _tensors(self) -> list[bytes] | None:
        if len(self._parameters) < 2:
            return None
        records, same = [], in_place_outputs(self._parameters, self._in_place)
        for number, (_, desc, is_output, _) in enumerate(self._parameters):
            dims, dtype = desc.dims, desc.data_type
            if 0 in dims:
                return None
            record = _TENSOR_RECORDS[len(dims)].pack(
                self._launcher.places[number],
                is_output,
                same.get(number, -1),
                id(desc.identity()),
                id(dtype.numpy_dtype),
                dtype.itemsize,
                len(dims) if has_array_form(desc) else -1,
                *reach_of(desc),
                *dims,
                *desc.strides,
            )
            records.append(record)
        return records


class ArrayShortcut(_Shortcut):
    """Takes plain arrays, each of a type, a shape and strides in elements.

    Its caller makes the outputs anew, so it looks for no overlap, which would take every pair.
    """

    def __init__(
        self, layouts: Sequence[tuple[np.dtype[Any], Ints, Ints]], launcher: Launcher
    ) -> None:
        super().__init__(launcher)
        self._layouts = layouts

    def _tensors(self) -> list[bytes] | None:
        records = []
        for place, (dtype, shape, strides) in zip(
            self._launcher.places, self._layouts, strict=True
        ):
            if len(shape) > MAX_RANK:
                return None
            tensor = entry.Tensor(
                place, 0, -1, id(None), id(dtype), dtype.itemsize, len(shape), 0, 0
            )
            records.append(_TENSOR_RECORDS[len(shape)].pack(*tensor, *shape, *strides))
        return records


def _decline(table: bytes, values: tuple[object, ...], header: Header) -> bool:
    return False


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def load_entry_point() -> None:
    """Does now what the first call would."""
    _entry_point()


@cache
def _entry_point() -> _Enter:
    """The generated function as a Python builtin, if this interpreter's objects are as it needs."""
    if not _describes_objects(_LAYOUT):
        return _decline
    loaded = code.load(f"entry for {_LAYOUT}", lambda target: entry.entry_ir(target, _LAYOUT))
    definition = _MethodDef(b"enter", loaded.address("enter"), _METH_FASTCALL, None)
    # A daemon thread may be inside the function while the interpreter frees its objects.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, _OBJECTS)))
    addresses = [
        id(_OBJECTS[name]) if name in _OBJECTS else system.python_address(name)
        for name in entry.IMPORTS
    ]
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    imports = struct.pack(f"{len(addresses)}P", *addresses)
    function: _Enter = create(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), imports, None
    )
    return function


def _describes_objects(at: entry.ObjectLayout) -> bool:
    """Whether some samples have their fields at these offsets."""

    def read(format: str, address: int) -> tuple[int, ...]:
        return struct.unpack(format, ctypes.string_at(address, struct.calcsize(format)))

    array, data = np.empty((3, 5, 14), np.float32)[:, :, 1::2], b"sample"
    items = array, data
    fields = [
        ("P", id(array) + at.type, id(np.ndarray)),
        ("6s", id(data) + at.bytes_data, data),
        ("n", id(items) + at.length, len(items)),
        ("P", id(items) + at.tuple_items, id(array)),
        ("P", id(array) + at.data, array.ctypes.data),
        ("i", id(array) + at.rank, array.ndim),
        ("P", id(array) + at.dtype, id(array.dtype)),
        ("i", id(array) + at.flags, array.flags.num | entry.WRITEABLE),
    ]
    # Pointers are followed only once the fields on both sides of them have been found.
    return all(read(format, address) == (value,) for format, address, value in fields) and all(
        read("3n", *read("P", id(array) + offset)) == axes
        for offset, axes in ((at.dims, array.shape), (at.strides, array.strides))
    )
