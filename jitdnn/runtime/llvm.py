"""Everything that calls LLVM: from IR text to optimised IR, assembly or running code.

llvmlite notes who owns an object only after LLVM has taken it, so an interrupt between the two
would free it twice. Every function that calls it is therefore `sheltered`.
"""

import atexit
import errno
import os
import re
import struct
import weakref
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as binding

from jitdnn.codegen.target import Target
from jitdnn.core import system
from jitdnn.core.errors import OutOfMemoryError, error, status
from jitdnn.runtime import backend
from jitdnn.runtime.shelter import sheltered

# llvmlite takes this `RLock` for each call, Numba's too, and has no fork handler for it.
_lock = binding.ffi.lib._lock._lock
system.hold_over_forks(_lock)

# Each object's engine, and the objects that have died since the last load. Their callback is no
# Python function, because an interrupt that is raised in a finalizer is lost.
_engines: dict[weakref.ref["LoadedObject"], Any] = {}
_dead: list[weakref.ref["LoadedObject"]] = []

# LLVM lists each fence, which is no instruction.
_FENCE_REMARK = re.compile(r".*ARITH_FENCE\n")

_ELF_TABLES = b".symtab", b".strtab"
_ELF_SYMBOL = struct.Struct("=IB3xQQ")  # name, binding and type, offset, size
_ELF_FUNCTION = 2


class Host(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]


@cache
@sheltered
def host() -> Host:
    with _lock:
        features = {}
        # Some systems cannot list features, which leaves their architecture's baseline.
        with suppress(RuntimeError):
            features = binding.get_host_cpu_features()
        present = frozenset(name for name, enabled in features.items() if enabled)
        triple = binding.get_process_triple()
        if triple.startswith(("aarch64", "arm64")):
            present |= system.arm_features()
        return Host(triple, binding.get_host_cpu_name(), present)


def machine_for(target: Target) -> backend.Machine:
    features = ",".join("+" + feature for feature in target.features)
    return backend.Machine(target.triple, target.family.baseline_cpu, features)


@sheltered
def optimized_ir(ir: str, target: Target) -> str:
    with _lock, backend.optimized(ir, machine_for(target)) as (module, _):
        return str(module)


@sheltered
def assembly(ir: str, target: Target) -> str:
    with _lock, backend.optimized(ir, machine_for(target)) as (module, machine):
        machine.set_asm_verbosity(True)
        return _FENCE_REMARK.sub("", machine.emit_assembly(module))


@sheltered
def object_code(ir: str, target: Target) -> bytes:
    with _lock:
        return backend.object_code(ir, machine_for(target))


class LoadedFunction(NamedTuple):
    name: str
    address: int
    size: int


class LoadedObject:
    """Object code in executable memory, which the first load after this has died frees."""

    @sheltered
    def __init__(self, code: bytes, target: Target) -> None:
        self.code = code
        with _lock:
            while _dead:
                _engines.pop(_dead.pop()).close()
            _check_executable_memory()
            # An engine, which owns its machine, must start with a module. Left in, that module
            # would take a millisecond to compile.
            with binding.create_context() as context, binding.parse_assembly("", context) as empty:
                # Code reaches its constants by 32-bit offsets. llvmlite's memory manager maps them
                # as one block, where LLVM's own may put gigabytes between them.
                machine = backend.target_machine(machine_for(target))
                self._engine = binding.create_mcjit_compiler(empty, machine, use_lmm=True)
                self._engine.remove_module(empty)
            _engines[weakref.ref(self, _dead.append)] = self._engine
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    @sheltered
    def address(self, function: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(function))

    @sheltered
    def functions(self) -> list[LoadedFunction]:
        """Every function of an ELF object, internal ones included."""
        with _lock, binding.ObjectFileRef.from_data(self.code) as file:
            tables = {s.name(): s.data() for s in file.sections() if s.name() in _ELF_TABLES}
        symbols, names = (tables[name] for name in _ELF_TABLES)
        found = [
            (names[name : names.index(0, name)].decode(), offset, size)
            for name, info, offset, size in _ELF_SYMBOL.iter_unpack(symbols)
            if info & 0xF == _ELF_FUNCTION
        ]
        # The engine knows only the exported ones, but all lie in one section.
        start = next(known - offset for name, offset, _ in found if (known := self.address(name)))
        return [LoadedFunction(name, start + offset, size) for name, offset, size in found]


def _check_executable_memory() -> None:
    """LLVM ignores a refusal, and the first call would crash. A process can be confined late."""
    try:
        binding.check_jit_execution()
    except OSError as refusal:
        if refusal.errno == errno.ENOMEM:
            raise OutOfMemoryError("could not allocate memory for machine code") from None
        raise error(
            status.runtime_error,
            f"this host forbids executable memory ({os.strerror(refusal.errno or errno.EPERM)}), "
            "which jitdnn needs for the code that it compiles; lift the rule (systemd's "
            "MemoryDenyWriteExecute, SELinux's execmem, a seccomp filter or macOS's hardened "
            "runtime), or link the kernels in ahead of time with jitdnn.export",
        ) from None


class _LastAtExit:
    """Waits for any thread that is in LLVM and lets no other in, as an exit destroys its globals.

    Exit handlers that run after ours may need those threads. So it acts when `atexit` drops it,
    which is once they all have run. Finalizers still can compile, on the exiting thread.
    """

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:  # A child of `multiprocessing` may drop the handlers as it starts.
            _lock.acquire()


atexit.register(_LastAtExit())
