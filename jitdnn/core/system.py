"""What jitdnn asks of the operating system, with a fallback wherever one cannot say."""

import ctypes
import math
import mmap
import os
import platform
import re
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from types import FrameType
from typing import Any

import threadpoolctl

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_IMPORTED_IN = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40
_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_MAP_NORESERVE = 0x4000
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# By LLVM's name: Linux's entry in the auxiliary vector and its bit, and macOS's name.
_ARM_FEATURES = {
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
    "bf16": (_AT_HWCAP2, 14, "FEAT_BF16"),
}


def usable_cpus() -> int:
    """How many CPUs this process can keep busy, given its affinity and cgroup quotas."""
    allowed = len(_process_cpus()) or os.cpu_count() or 1
    return min([allowed, *_cgroup_quotas()])


@contextmanager
def on_all_cpus() -> Iterator[None]:
    """Within it, this thread may run on every CPU of the process."""
    own, every = _thread_cpus(), _process_cpus()
    with ExitStack() as restore:
        if own != every:
            with ignoring_os_errors():  # a sandbox may forbid it
                os.sched_setaffinity(0, every)
                restore.callback(os.sched_setaffinity, 0, own)
        yield


@cache
def cpu_model() -> str:
    """The CPU's name, for people to read."""
    if match := re.search(r"^model name\s*: (.+)$", _read(_PROC / "cpuinfo"), re.MULTILINE):
        return match[1]
    name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    return name or platform.processor() or platform.machine() or "unknown"


@cache
def cache_sizes() -> tuple[int | None, int | None]:
    """The bytes in one core's L1 data cache and L2 cache, where they are known."""
    sizes = {
        level: int.from_bytes(_sysctl(name), sys.byteorder)
        for level, name in (("1", "hw.l1dcachesize"), ("2", "hw.l2cachesize"))
    }
    for folder in _CPU_CACHES.glob("index*"):
        size = re.fullmatch(r"(\d+)([KM])", _read(folder / "size"))
        if size and _read(folder / "type") != "Instruction":
            sizes[_read(folder / "level")] = int(size[1]) << (10 if size[2] == "K" else 20)
    return sizes["1"] or None, sizes["2"] or None


def arm_features() -> frozenset[str]:
    """The optional features of an AArch64 CPU that jitdnn uses, which LLVM does not always list."""
    return frozenset(
        feature
        for feature, (entry, bit, name) in _ARM_FEATURES.items()
        if _auxiliary_value(entry) >> bit & 1 or any(_sysctl(f"hw.optional.arm.{name}"))
    )


def busy_seconds() -> float | None:
    """The CPU time that all processes and the hypervisor have taken, where it is known."""
    if not (ticks := _read(_PROC / "stat").split()[1:9]):
        return None
    user, nice, system, _idle, _iowait, _irq, _softirq, stolen = map(int, ticks)
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK")


def memory_bytes() -> int | None:
    """All the RAM and swap there is."""
    sizes = re.findall(r"^(?:Mem|Swap)Total: *([0-9]+) kB", _read(_PROC / "meminfo"), re.M)
    return 1024 * sum(map(int, sizes)) or None


Pages = mmap.mmap


def page_size() -> int:
    return mmap.PAGESIZE


def huge_pages(size: int, advised: int) -> Pages | None:
    """`size` zero bytes, on systems that can be asked to back the first so many with huge pages."""
    if sys.platform != "linux":
        return None
    # The advice only works on pages that were never written, which malloc does not promise.
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # a kernel or a Python that is built without it
        pages.madvise(mmap.MADV_HUGEPAGE, 0, advised)
    return pages


def reserved_pages() -> Pages | None:
    """As many addresses as there is memory, where those cost nothing until they are written."""
    size = memory_bytes()
    if sys.platform != "linux" or not size or _read(_PROC / "sys/vm/overcommit_memory") == "2":
        return None
    import resource

    if any(resource.getrlimit(n)[0] >= 0 for n in (resource.RLIMIT_AS, resource.RLIMIT_DATA)):
        return None
    with suppress(OSError):
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        with suppress(OSError, AttributeError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages
    return None


def discard_pages(pages: Pages, start: int, stop: int) -> None:
    """Frees the memory behind the whole pages in this range. Their addresses stay valid."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        with suppress(OSError):  # Locked pages cannot go.
            pages.madvise(mmap.MADV_DONTNEED, start, stop - start)


def has_perf() -> bool:
    return sys.platform == "linux"


def perf_map_path() -> str:
    return f"/tmp/perf-{os.getpid()}.map"  # perf looks nowhere else, whatever TMPDIR says.


def append_to_own_file(path: str, data: bytes) -> None:
    """Appends in a shared folder, refusing a link or another user's file. Not for Windows."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(path, flags, 0o600), "wb") as file:
        status = os.fstat(file.fileno())
        is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if not is_plain or status.st_uid != os.geteuid():
            raise PermissionError(0, "it is not a plain file of this user")
        file.write(data)


def yield_address() -> int:
    """The address of the C function with which a thread gives up its time slice."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.c_size_t.from_buffer(function).value


def is_c_function(name: str) -> bool:
    """Whether the C library, its mathematics included, has a symbol of this name."""
    return hasattr(ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None), name)


def linked_address(library: str, name: str) -> int | None:
    """The address of the function that a loaded library reaches under this name."""
    scopes = [ctypes.CDLL(library)]
    if sys.platform == "linux":  # The process's global symbols come before the library's own.
        scopes.insert(0, ctypes.CDLL(None))
    for scope in scopes:
        if hasattr(scope, name):
            return ctypes.c_size_t.from_buffer(scope[name]).value
    return None


def python_address(name: str) -> int:
    """The address of a function of Python's C API."""
    return ctypes.c_size_t.from_buffer(ctypes.pythonapi[name]).value


def after_fork(reset: Callable[[], object]) -> None:
    """Have each forked child call `reset`, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def before_fork(prepare: Callable[[], object]) -> None:
    """Have each fork call `prepare` first, and again for as long as it is interrupted."""

    def hook() -> None:
        interrupt = None
        while True:
            try:
                prepare()
                break
            except BaseException as failure:
                interrupt = failure
        if interrupt is not None:
            _raise_after_fork(interrupt, sys._getframe(1))

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hook)


def hold_over_forks(lock: Any) -> None:
    """Have each fork wait for an `RLock`, so that no child inherits it taken."""
    # An interrupt may come just after the lock is taken, and it must not be taken twice.
    before_fork(lambda: lock._is_owned() or lock.acquire())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_parent=lock.release, after_in_child=lock.release)


def _raise_after_fork(interrupt: BaseException, forking: FrameType) -> None:
    """Python ignores exceptions in fork hooks, so a tracer raises this one just after the fork."""
    parent = os.getpid()

    def on_next_step(*_: object) -> None:
        sys.settrace(None)
        if os.getpid() == parent:
            raise interrupt

    forking.f_trace, forking.f_trace_opcodes = on_next_step, True
    sys.settrace(lambda *_: None)


def ignore_broken_pipes_on_this_thread() -> None:
    """Writing to a dead process then only raises, even if the program has restored SIGPIPE."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


def wait_until_gone(native_id: int) -> None:
    """Waits briefly for a thread to exit, since `fork` warns while the system still lists it."""
    deadline = time.monotonic() + 0.1
    while os.access(f"{_PROC}/self/task/{native_id}", os.F_OK) and time.monotonic() < deadline:
        os.sched_yield()


def _unlock_cached_properties() -> None:
    """Before Python 3.12 a `cached_property` has a lock, which a fork may inherit while held."""
    for name, module in list(sys.modules.items()):
        if name.startswith("jitdnn."):
            classes = [each for each in vars(module).values() if isinstance(each, type)]
            for member in (member for each in classes for member in vars(each).values()):
                if isinstance(member, cached_property):
                    vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    after_fork(_unlock_cached_properties)


def is_forked() -> bool:
    """Whether this process is a fork of another, even one from before jitdnn was imported."""
    fields = _read(_PROC / "self/stat").rpartition(")")[2].split()
    return os.getpid() != _IMPORTED_IN or bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


@contextmanager
def ignoring_os_errors() -> Iterator[None]:
    """Suppresses any `OSError` with an `errno`. A signal handler's `TimeoutError` has none."""
    try:
        yield
    except OSError as failure:
        if failure.errno is None:
            raise


def others_can_write(status: os.stat_result) -> bool:
    """Whether anyone but this user and the administrator can change a file or folder."""
    if sys.platform == "win32":
        return False  # access lists decide there, and the mode bits say nothing
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return bool(shared) or status.st_uid not in (0, os.geteuid())


def _thread_cpus() -> set[int]:
    """This thread's affinity; empty where there is none."""
    return set(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else set()


def _process_cpus() -> set[int]:
    """This thread's affinity, unless OpenMP has narrowed that to one of its places."""
    own = _thread_cpus()
    if _BINDING_VARIABLES.isdisjoint(os.environ):
        return own
    places = list(_openmp_places())
    return own.union(*places) if own in places else own


def _openmp_places() -> Iterator[set[int]]:
    """The CPUs of each OpenMP place. Once threads are bound, no other record of them is left."""
    for runtime in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        if hasattr(library := runtime.dynlib, "omp_get_num_places"):
            for place in range(library.omp_get_num_places()):
                cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cpus)
                yield set(cpus)


def _cgroup_quotas() -> Iterator[int]:
    """The quota, in CPUs rounded up, of each cgroup that holds this process."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # version 2
            mount, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's quota binds too, and a container sees its own group as the root.
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            text = " ".join(_read(mount / ancestor / file) for file in files)
            if limit := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", text):
                yield math.ceil(int(limit[1]) / int(limit[2]))


def _read(path: Path) -> str:
    with ignoring_os_errors():
        return path.read_text(errors="replace").strip()
    return ""


def _auxiliary_value(entry: int) -> int:
    """A value that Linux gave this process at its start; 0 elsewhere."""
    if sys.platform != "linux":
        return 0
    prototype = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)
    return int(prototype(("getauxval", ctypes.CDLL(None)))(entry))


def _sysctl(name: str) -> bytes:
    """A value from the macOS kernel; empty elsewhere."""
    if sys.platform == "darwin":
        value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        sysctl = ctypes.CDLL(None).sysctlbyname
        if sysctl(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
            return value.raw[: size.value]
    return b""
