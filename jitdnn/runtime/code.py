"""Finds machine code: in memory, else on disk, else by compiling it."""

import ctypes
import hashlib
from collections.abc import Callable

from jitdnn.codegen.kernel import Kernel, generate
from jitdnn.codegen.target import Target
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import cache, disk_cache, host, llvm, perf_map, settings


class KernelCode:
    """A kernel's two functions, which take its table as bytes. `run` releases the GIL."""

    def __init__(self, loaded: llvm.LoadedObject) -> None:
        self._loaded = loaded
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(loaded.address("run"))
        self.scratch_bytes = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(
            loaded.address("scratch_bytes")
        )


def kernel_code(kernel: Kernel) -> KernelCode:
    host.check_runnable(kernel.target)
    key = repr(kernel)

    def create() -> KernelCode:
        loaded, compiled = load(key, kernel.target, lambda: generate(kernel).llvm_ir)
        cache.kernels.count("compiles" if compiled else "disk_hits")
        return KernelCode(loaded)

    return cache.kernels.get_or_create(key, create)


def load(key: str, target: Target, write_ir: Callable[[], str]) -> tuple[llvm.LoadedObject, bool]:
    """The code for `key`, and whether it had to be compiled."""
    disk_key = f"{key} for {target} on {sorted(llvm.host().features)}"
    code = stored = disk_cache.load(disk_key)
    if code is None:
        code = llvm.object_code(write_ir(), target)
        disk_cache.store(disk_key, code)
    loaded = llvm.LoadedObject(code, target)
    if settings.wants_perf_map():
        perf_map.add(loaded, _label(key, target))
    return loaded, stored is None


def dump(kernel: Kernel) -> None:
    """Writes the kernel's IR and assembly to the folder that `JITDNN_DUMP` names, if any."""
    if (folder := settings.dump_directory()) is None:
        return
    stem = f"{kernel.name}_{_label(repr(kernel), kernel.target)}"
    ir = generate(kernel).llvm_ir
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.ll").write_text(ir)
        (folder / f"{stem}.s").write_text(llvm.assembly(ir, kernel.target))
    except OSError as failure:
        message = f"JITDNN_DUMP is {str(folder)!r}, which cannot be written: {failure.strerror}"
        raise InvalidArgumentsError(message) from failure


def _label(key: str, target: Target) -> str:
    """Tells kernels of one kind apart, and leads from a profile's line to the dumped files."""
    return f"{target.isa}_{hashlib.sha256(key.encode()).hexdigest()[:12]}"
