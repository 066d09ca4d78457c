"""oneDNN 3's C API, through ctypes."""

import ctypes
import ctypes.util
import functools
import os
import sys
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.notation import Dims

INSTALL = (
    "install it with `micromamba create -p DIR -c conda-forge onednn` "
    "and set JITDNN_ONEDNN_LIB=DIR/lib/libdnnl.so"
)

# From dnnl_types.h.
CPU_ENGINE = IN_ORDER_STREAM = 1
QUERY_IMPL_INFO_STR, QUERY_EXEC_ARG_MD = 8, 255
MAX_RANK = 12
# The library can name the values of its enums, so they are looked up within these ranges.
ENUM_RANGES = {
    "fmt_tag": range(2000),
    "dt": range(13),
    "rnn_direction": range(5),
    "prop_kind": range(200),
    "alg_kind": [*range(0xC00), *range(0x1FFF0, 0x1FFFF), *range(0x2FFF0, 0x30002)],
}


class Handle(c_void_p):
    """A pointer to one of oneDNN's objects."""

    keeps_alive: object


class _Argument(ctypes.Structure):
    _fields_ = (("key", c_int), ("memory", c_void_p))


class NeedsPreloadError(Exception):
    """oneDNN needs a newer libstdc++ than the one that NumPy has already loaded."""

    def __init__(self, libstdcxx: Path) -> None:
        super().__init__(f"oneDNN needs LD_PRELOAD={libstdcxx}")
        self._preload = f"{libstdcxx} {os.environ.get('LD_PRELOAD', '')}".strip()

    def restart(self) -> NoReturn:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"LD_PRELOAD": self._preload})


def find_library() -> str | None:
    if chosen := os.environ.get("JITDNN_ONEDNN_LIB"):
        return chosen
    for prefix in filter(None, (os.environ.get("CONDA_PREFIX"), sys.prefix)):
        for name in "libdnnl.so.3", "libdnnl.3.dylib":
            if (path := Path(prefix, "lib", name)).exists():
                return str(path)
    return ctypes.util.find_library("dnnl")


def _load() -> ctypes.CDLL:
    path = find_library()
    if not path:
        raise PeerError(f"libdnnl was not found; {INSTALL}")
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        own = Path(path).resolve().with_name("libstdc++.so.6")
        tried = str(own) in os.environ.get("LD_PRELOAD", "")
        if "libstdc++" in str(error) and own.exists() and not tried:
            raise NeedsPreloadError(own) from None
        raise PeerError(f"{error}; {INSTALL}") from None


class Library:
    def __init__(self) -> None:
        self._c = c = _load()
        if not hasattr(c, "dnnl_memory_desc_create_with_tag"):
            raise PeerError(f"{find_library()} is not oneDNN 3; {INSTALL}")
        if not hasattr(c, "omp_set_num_threads"):
            raise PeerError(
                f"{find_library()} does not use OpenMP, so its threads are fixed; {INSTALL}"
            )
        c.dnnl_version.restype = ctypes.POINTER(c_int * 3)
        c.dnnl_status2str.restype = c_char_p
        c.dnnl_memory_desc_get_size.restype = c_size_t
        c.dnnl_primitive_desc_query_md.restype = Handle
        self.version = ".".join(map(str, c.dnnl_version().contents))
        self._constants: dict[str, int] = {}
        for enum, values in ENUM_RANGES.items():
            name_of = getattr(c, f"dnnl_{enum}2str")
            name_of.restype = c_char_p
            self._constants |= {name_of(value).decode(): value for value in values}
        self._engine = self.create("engine", "engine_create", CPU_ENGINE, c_size_t(0))
        self._stream = self.create("stream", "stream_create", self._engine, IN_ORDER_STREAM)

    def set_threads(self, count: int) -> None:
        """Primitives keep the count under which they were made."""
        self._c.omp_set_num_threads(count)

    def memory_desc(self, dims: Dims, dtype: str, layout: str | Dims) -> Handle:
        """`layout` is strides, `any` or a tag in the letters a, b, c..."""
        if isinstance(layout, str) and layout not in self._constants:
            raise PeerError(f"it has no tag {layout}")
        function = f"memory_desc_create_with_{'tag' if isinstance(layout, str) else 'strides'}"
        return self.create("memory_desc", function, len(dims), dims, dtype, layout)

    def size(self, desc: Handle) -> int:
        return int(self._c.dnnl_memory_desc_get_size(desc))

    def equal(self, left: Handle, right: Handle) -> bool:
        return bool(self._c.dnnl_memory_desc_equal(left, right))

    def memory(self, desc: Handle, array: Any) -> Handle:
        address = c_void_p(array.ctypes.data)
        memory = self.create("memory", "memory_create", desc, self._engine, address)
        memory.keeps_alive = array
        return memory

    def primitive_desc(self, name: str, *arguments: Any) -> Handle:
        """A name that ends in `_v2` is for the second version of the function."""
        kind, version, _ = name.partition("_v2")
        function = f"{kind}_primitive_desc_create{version}"
        return self.create("primitive_desc", function, self._engine, *arguments)

    def reorder_desc(self, src: Handle, dst: Handle, attr: Handle | None = None) -> Handle:
        arguments = src, self._engine, dst, self._engine, attr
        return self.create("primitive_desc", "reorder_primitive_desc_create", *arguments)

    def argument_desc(self, pd: Handle, key: int) -> Handle:
        desc: Handle = self._c.dnnl_primitive_desc_query_md(pd, QUERY_EXEC_ARG_MD, key)
        desc.keeps_alive = pd
        return desc

    def implementation(self, pd: Handle) -> str:
        name = c_char_p()
        self.call("primitive_desc_query", pd, QUERY_IMPL_INFO_STR, 0, byref(name))
        return (name.value or b"").decode()

    def bind(self, pd: Handle, memories: dict[int, Handle]) -> Callable[[], object]:
        """Run the primitive, and return a call that runs it again. With OpenMP, none need wait."""
        primitive = self.create("primitive", "primitive_create", pd)
        primitive.keeps_alive = memories
        arguments = (_Argument * len(memories))(*(_Argument(*pair) for pair in memories.items()))
        execution = primitive, self._stream, len(memories), arguments
        self.call("primitive_execute", *execution)  # The timed calls ignore their status.
        return functools.partial(self._c.dnnl_primitive_execute, *execution)

    def create(self, kind: str, function: str, *arguments: Any) -> Handle:
        """Call a function that makes an object of this kind, which is destroyed with the handle."""
        handle = Handle()
        self.call(function, byref(handle), *arguments)
        destroy = getattr(self._c, f"dnnl_{kind}_destroy")
        weakref.finalize(handle, destroy, c_void_p(handle.value)).atexit = False
        return handle

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._c, f"dnnl_{function}")(*map(self._to_c, arguments)):
            raise PeerError(f"dnnl_{function} says {self._c.dnnl_status2str(status).decode()}")

    def _to_c(self, argument: Any) -> Any:
        """A string, or a member of one of jitdnn's enums, names one of oneDNN's constants."""
        if isinstance(argument, Enum):
            return self._constants[argument.name]
        if isinstance(argument, str):
            return self._constants[argument]
        if isinstance(argument, tuple):
            return (c_int64 * MAX_RANK)(*argument)
        return c_float(argument) if isinstance(argument, float) else argument
