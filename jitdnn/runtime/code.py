"""Finds machine code: in memory, else on disk, else by compiling it."""

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Sequence

from jitdnn.codegen.kernel import Kernel, generate
from jitdnn.codegen.target import Target
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import cache, compilers, disk_cache, host, llvm, perf_map, settings

# The disk cache's entries for the code that is no kernel, such as the thread pool's.
runtime_entries: dict[str, bytes] = {}


class KernelCode:
    """A kernel's two functions: the address of `run`, and `scratch_bytes`, which takes bytes."""

    def __init__(self, loaded: llvm.LoadedObject) -> None:
        self._loaded, self.object_code = loaded, loaded.code
        self.address = loaded.address("run")
        self.scratch_bytes = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(
            loaded.address("scratch_bytes")
        )


def kernel_code(kernel: Kernel) -> KernelCode:
    host.check_runnable(kernel.target)
    key = kernel.key

    def create() -> KernelCode:
        code, compiled = _object_code(key, kernel.target, lambda: generate(kernel).llvm_ir)
        cache.kernels.count("compiles" if compiled else "disk_hits")
        return KernelCode(_loaded(key, kernel.target, code))

    return cache.kernels.find(key) or cache.kernels.get_or_create(key, create)


def kernel_codes(kernels: Iterable[Kernel]) -> list[KernelCode]:
    """The code of each. Those in no cache are compiled side by side, while later IR is written."""
    keys: list[str] = []
    found: dict[str, KernelCode] = {}
    jobs: dict[str, compilers.Job] = {}
    try:
        for kernel in kernels:
            host.check_runnable(kernel.target)
            keys.append(key := kernel.key)
            if key in found or key in jobs:
                continue
            if cache.kernels.find(key) or is_on_disk(kernel):
                found[key] = kernel_code(kernel)
            else:
                jobs[key] = compilers.Job(generate(kernel).llvm_ir, kernel.target)
                compilers.submit(jobs[key])
        while jobs:
            compilers.wait_for_one(list(jobs.values()))
            for key, job in list(jobs.items()):
                if job.code is not None:
                    found[key] = _keep(key, job.target, job.code)
                    del jobs[key]
    finally:
        if jobs:
            compilers.cancel(list(jobs.values()))
    return [found[key] for key in keys]


def is_on_disk(kernel: Kernel) -> bool:
    return disk_cache.load(_disk_key(kernel.key, kernel.target)) is not None


def disk_entries(kernels: Sequence[Kernel]) -> dict[str, bytes]:
    """What the disk cache must hold for these kernels."""
    return {
        _disk_key(kernel.key, kernel.target): found.object_code
        for kernel, found in zip(kernels, kernel_codes(kernels), strict=True)
    }


def load(key: str, write_ir: Callable[[Target], str]) -> llvm.LoadedObject:
    """A part of the runtime's own code, for the host's plainest instruction set."""
    target = host.target_for(host.runnable_isas()[0])
    code, _ = _object_code(key, target, lambda: write_ir(target))
    runtime_entries[_disk_key(key, target)] = code
    loaded = _loaded(key, target, code)
    # Workers and daemon threads outlive the interpreter's objects, so it must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    return loaded


def _object_code(key: str, target: Target, write_ir: Callable[[], str]) -> tuple[bytes, bool]:
    """The code for `key`, and whether it had to be compiled."""
    code = stored = disk_cache.load(_disk_key(key, target))
    if code is None:
        code = compilers.object_code(write_ir(), target)
        disk_cache.store(_disk_key(key, target), code)
    return code, stored is None


def _keep(key: str, target: Target, code: bytes) -> KernelCode:
    """Puts a kernel that was just compiled in both caches."""
    disk_cache.store(_disk_key(key, target), code)
    cache.kernels.count("compiles")
    return cache.kernels.get_or_create(key, lambda: KernelCode(_loaded(key, target, code)))


def _loaded(key: str, target: Target, code: bytes) -> llvm.LoadedObject:
    loaded = llvm.LoadedObject(code, target)
    if settings.wants_perf_map():
        perf_map.add(loaded, _label(key, target))
    return loaded


def _disk_key(key: str, target: Target) -> str:
    """The host's other features are no part of it, because the code uses only the target's."""
    return f"{key} for {target}"


def dump(kernel: Kernel) -> None:
    """Writes the kernel's IR and assembly to the folder that `JITDNN_DUMP` names, if any."""
    if (folder := settings.dump_directory()) is None:
        return
    stem = f"{kernel.name}_{_label(kernel.key, kernel.target)}"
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
