"""oneDNN 3's C API, through ctypes."""

import ctypes
import ctypes.util
import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NoReturn

from jitdnn import algorithm, prop_kind, rnn_direction
from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.post_ops import Chain
from jitdnn.reference import eltwise

INSTALL = (
    "install it with `micromamba create -p DIR -c conda-forge onednn` "
    "and set JITDNN_ONEDNN_LIB=DIR/lib/libdnnl.so"
)

# From dnnl_types.h.
DATA_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6, "f64": 7}
ALGORITHMS = {
    algorithm.convolution_direct: 0x1,
    algorithm.convolution_winograd: 0x2,
    algorithm.convolution_auto: 0x3,
    algorithm.deconvolution_direct: 0xA,
    algorithm.deconvolution_winograd: 0xB,
    algorithm.eltwise_relu: 0x20,
    algorithm.eltwise_tanh: 0x21,
    algorithm.eltwise_elu: 0x22,
    algorithm.eltwise_square: 0x23,
    algorithm.eltwise_abs: 0x24,
    algorithm.eltwise_sqrt: 0x25,
    algorithm.eltwise_linear: 0x26,
    algorithm.eltwise_soft_relu: 0x27,
    algorithm.eltwise_logistic: 0x29,
    algorithm.eltwise_exp: 0x2A,
    algorithm.eltwise_gelu: 0x2B,
    algorithm.eltwise_swish: 0x2C,
    algorithm.eltwise_log: 0x2D,
    algorithm.eltwise_clip: 0x2E,
    algorithm.eltwise_gelu_erf: 0x31,
    algorithm.eltwise_mish: 0x33,
    algorithm.eltwise_hardswish: 0x34,
    algorithm.pooling_max: 0x1FF,
    algorithm.pooling_avg_include_padding: 0x2FF,
    algorithm.pooling_avg_exclude_padding: 0x3FF,
    algorithm.lrn_across_channels: 0xAFF,
    algorithm.lrn_within_channel: 0xBFF,
    algorithm.binary_add: 0x1FFF0,
    algorithm.binary_mul: 0x1FFF1,
    algorithm.binary_max: 0x1FFF2,
    algorithm.binary_min: 0x1FFF3,
    algorithm.binary_div: 0x1FFF4,
    algorithm.binary_sub: 0x1FFF5,
    algorithm.resampling_nearest: 0x2FFF0,
    algorithm.resampling_linear: 0x2FFF1,
}
SOFTMAX_ACCURATE, SOFTMAX_LOG = 0x30000, 0x30001
CPU_ENGINE = IN_ORDER_STREAM = 1
QUERY_IMPL_INFO_STR, QUERY_EXEC_ARG_MD = 8, 255
SCALES, ZERO_POINTS, POST_OP = 4096, 8192, 32768
MAX_RANK = 12
MAX_TAG = 2000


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


def _dims(sizes: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * MAX_RANK)(*sizes)


def eltwise_arguments(kind: algorithm, alpha: float, beta: float) -> list[Any]:
    """Version 3's algorithm, alpha and beta for the same function."""
    if kind is algorithm.eltwise_bounded_relu:
        kind, alpha, beta = algorithm.eltwise_clip, 0.0, alpha
    alpha, beta = eltwise.parameters(kind.name.removeprefix("eltwise_"), alpha, beta)
    return [ALGORITHMS[kind], c_float(alpha), c_float(beta)]


def _to_c(argument: Any) -> Any:
    if isinstance(argument, algorithm):
        return ALGORITHMS[argument]
    if isinstance(argument, prop_kind):
        return argument.value
    if isinstance(argument, rnn_direction):
        return argument.value + 1  # Version 3 put `undef` first.
    return _dims(argument) if isinstance(argument, tuple) else argument


class Library:
    def __init__(self) -> None:
        self._c = c = _load()
        if not hasattr(c, "dnnl_memory_desc_create_with_tag"):
            raise PeerError(f"{c._name} is not oneDNN 3; {INSTALL}")
        if not hasattr(c, "omp_set_num_threads"):
            raise PeerError(f"{c._name} does not use OpenMP, so its threads are fixed; {INSTALL}")
        c.dnnl_version.restype = ctypes.POINTER(c_int * 3)
        c.dnnl_status2str.restype = c.dnnl_fmt_tag2str.restype = c_char_p
        c.dnnl_memory_desc_get_size.restype = c_size_t
        c.dnnl_primitive_desc_query_md.restype = Handle
        self.version = ".".join(map(str, c.dnnl_version().contents))
        self._tags = {c.dnnl_fmt_tag2str(tag).decode(): tag for tag in range(MAX_TAG)}
        self._engine = self._create("engine", "engine_create", CPU_ENGINE, c_size_t(0))
        self._stream = self._create("stream", "stream_create", self._engine, IN_ORDER_STREAM)

    def set_threads(self, count: int) -> None:
        """Primitives keep the count under which they were made."""
        self._c.omp_set_num_threads(count)

    def memory_desc(self, dims: Sequence[int], dtype: str, layout: str | Sequence[int]) -> Handle:
        """`layout` is strides, `any` or a tag in the letters a, b, c..."""
        head = len(dims), _dims(dims), DATA_TYPES[dtype]
        if not isinstance(layout, str):
            strides = _dims(layout)
            return self._create("memory_desc", "memory_desc_create_with_strides", *head, strides)
        if layout not in self._tags:
            raise PeerError(f"it has no tag {layout}")
        return self._create("memory_desc", "memory_desc_create_with_tag", *head, self._tags[layout])

    def size(self, desc: Handle) -> int:
        return int(self._c.dnnl_memory_desc_get_size(desc))

    def equal(self, left: Handle, right: Handle) -> bool:
        return bool(self._c.dnnl_memory_desc_equal(left, right))

    def memory(self, desc: Handle, array: Any) -> Handle:
        address = c_void_p(array.ctypes.data)
        memory = self._create("memory", "memory_create", desc, self._engine, address)
        memory.keeps_alive = array
        return memory

    def primitive_desc(self, name: str, *arguments: Any, attr: Handle | None = None) -> Handle:
        """`arguments` are those between the engine and the attributes."""
        function = f"{name}_primitive_desc_create"
        return self._create("primitive_desc", function, self._engine, *map(_to_c, arguments), attr)

    def reorder_desc(self, src: Handle, dst: Handle, attr: Handle | None = None) -> Handle:
        arguments = src, self._engine, dst, self._engine, attr
        return self._create("primitive_desc", "reorder_primitive_desc_create", *arguments)

    def argument_desc(self, pd: Handle, key: int) -> Handle:
        desc: Handle = self._c.dnnl_primitive_desc_query_md(pd, QUERY_EXEC_ARG_MD, key)
        desc.keeps_alive = pd
        return desc

    def implementation(self, pd: Handle) -> str:
        name = c_char_p()
        self._call("primitive_desc_query", pd, QUERY_IMPL_INFO_STR, 0, byref(name))
        return (name.value or b"").decode()

    def bind(self, pd: Handle, memories: dict[int, Handle]) -> Callable[[], object]:
        """Run the primitive, and return a call that runs it again. With OpenMP, none need wait."""
        primitive = self._create("primitive", "primitive_create", pd)
        primitive.keeps_alive = memories
        arguments = (_Argument * len(memories))(*(_Argument(*pair) for pair in memories.items()))
        execution = primitive, self._stream, len(memories), arguments
        self._call("primitive_execute", *execution)  # The timed calls ignore their status.
        return functools.partial(self._c.dnnl_primitive_execute, *execution)

    def attributes(
        self,
        chain: Chain,
        operands: dict[int, Handle],
        scale_masks: dict[int, int],
        zero_point_masks: dict[int, int],
    ) -> Handle:
        """The operands are by their place in the chain, and the masks by argument."""
        ops = self._create("post_ops", "post_ops_create")
        for place, op in enumerate(chain):
            if not op.kind:
                self._call("post_ops_append_sum", ops, c_float(op.alpha), 0, 0)  # In dst's type.
            elif op.is_binary:
                self._call("post_ops_append_binary", ops, ALGORITHMS[op.kind], operands[place])
            else:
                arguments = eltwise_arguments(op.kind, op.alpha, op.beta)
                self._call("post_ops_append_eltwise", ops, *arguments)
        attr = self._create("primitive_attr", "primitive_attr_create")
        self._call("primitive_attr_set_post_ops", attr, ops)
        for key, mask in scale_masks.items():
            self._call("primitive_attr_set_scales_mask", attr, key, mask)
        for key, mask in zero_point_masks.items():
            self._call("primitive_attr_set_zero_points_mask", attr, key, mask)
        return attr

    def _create(self, kind: str, function: str, *arguments: Any) -> Handle:
        handle = Handle()
        self._call(function, byref(handle), *arguments)
        destroy = getattr(self._c, f"dnnl_{kind}_destroy")
        weakref.finalize(handle, destroy, c_void_p(handle.value)).atexit = False
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._c, f"dnnl_{function}")(*arguments):
            raise PeerError(f"dnnl_{function} says {self._c.dnnl_status2str(status).decode()}")
