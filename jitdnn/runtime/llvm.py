"""Everything that calls LLVM: from IR text to optimised IR, assembly or running code.

llvmlite notes who owns an object only after LLVM has taken it, so an interrupt between the two
would free it twice. Every function that calls it is therefore `sheltered`.
"""

import atexit
import errno
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as binding

from jitdnn.codegen.target import Target
from jitdnn.core import system
from jitdnn.core.errors import OutOfMemoryError, error, status
from jitdnn.runtime.shelter import sheltered

# llvmlite's own lock has no fork handler. Holding this one over a fork keeps that one free.
_lock = threading.RLock()
system.hold_over_forks(_lock)

# Each object's engine, and the objects that have died since the last load. Their callback is no
# Python function, because an interrupt that is raised in a finalizer is lost.
_engines: dict[weakref.ref["LoadedObject"], Any] = {}
_dead: list[weakref.ref["LoadedObject"]] = []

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


@sheltered
def optimized_ir(ir: str, target: Target) -> str:
    with _optimized(ir, target) as (module, _):
        return str(module)


@sheltered
def assembly(ir: str, target: Target) -> str:
    with _optimized(ir, target) as (module, machine):
        machine.set_asm_verbosity(True)
        return str(machine.emit_assembly(module))


@sheltered
def object_code(ir: str, target: Target) -> bytes:
    with _optimized(ir, target) as (module, machine):
        return bytes(machine.emit_object(module))


class LoadedFunction(NamedTuple):
    name: str
    address: int
    size: int


class LoadedObject:
    """Object code in executable memory, which the first load after this has died frees."""

    @sheltered
    def __init__(self, code: bytes, target: Target) -> None:
        self._code = code
        with _lock:
            while _dead:
                _engines.pop(_dead.pop()).close()
            _check_executable_memory()
            # An engine, which owns its machine, must start with a module. Left in, that module
            # would take a millisecond to compile.
            with binding.create_context() as context, binding.parse_assembly("", context) as empty:
                # Code reaches its constants by 32-bit offsets. llvmlite's memory manager maps them
                # as one block, where LLVM's own may put gigabytes between them.
                self._engine = binding.create_mcjit_compiler(empty, _machine(target), use_lmm=True)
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
        with _lock, binding.ObjectFileRef.from_data(self._code) as file:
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


@contextmanager
def _optimized(ir: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """The builder has already hoisted and unrolled, so a full pipeline would only cost time."""
    with _lock, ExitStack() as owned:
        context = owned.enter_context(binding.create_context())
        machine = owned.enter_context(_machine(target))
        module = owned.enter_context(binding.parse_assembly(ir, context))
        module.data_layout = str(machine.target_data)
        module.verify()
        options = owned.enter_context(binding.create_pipeline_tuning_options())
        _passes().run(module, owned.enter_context(binding.create_pass_builder(machine, options)))
        yield module, machine


@cache
def _passes() -> Any:
    """One for good, because llvmlite does not free a pass manager when it is closed."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    return passes


def _machine(target: Target) -> Any:
    _initialize()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.family.baseline_cpu,
        features=",".join("+" + feature for feature in target.features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@atexit.register
def _finish_compiling() -> None:
    """An interrupted caller leaves its compile running, and an exit destroys LLVM's globals."""
    with _lock:
        pass
