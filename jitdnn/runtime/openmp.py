"""Runs kernels on PyTorch's OpenMP runtime.

Its workers spin for a while after each of PyTorch's operations, so a second pool would compete with
them for the cores.
"""

import ctypes
import sys
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from jitdnn.core import system
from jitdnn.runtime import settings, threads

_RUN_IN_TEAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class _Loan(threading.local):
    # How many threads this thread's calls may use; 0 outside `borrowed`.
    count = 0
    # The same for jitdnn's own threads; 0 outside `own_threads`.
    own = 0


_loan = _Loan()


class borrowed:
    """Within it, this thread's calls use so many of OpenMP's threads, if that is safe."""

    __slots__ = ("_before", "_count")

    def __init__(self, count: int) -> None:
        self._count = min(count, settings.MAX_THREADS)

    def __enter__(self) -> None:
        self._before, _loan.count = _loan.count, self._count

    def __exit__(self, *failure: object) -> None:
        _loan.count = self._before


@contextmanager
def own_threads(count: int) -> Iterator[None]:
    """Within it, this thread's calls use so many of jitdnn's threads, whatever the setting is."""
    before, _loan.own = _loan.own, min(count, settings.MAX_THREADS)
    try:
        yield
    finally:
        _loan.own = before


def thread_count() -> int:
    """The most threads for a call that this thread makes now."""
    return _loan.count or _loan.own or settings.get_num_threads()


def with_workers(workers: int) -> tuple[int, int]:
    """The `parallel` function and its `pool` argument, for such a call."""
    if _loan.count and (functions := _runtime()):
        return threads.entry_point("parallel_in_team"), ctypes.addressof(functions)
    return threads.with_workers(workers)


def is_lending() -> bool:
    """Whether a call that this thread makes now takes its workers from OpenMP."""
    return bool(_loan.count and _runtime())


def run_in_team(kernel: int, table: "array[int]") -> None:
    """Runs a kernel of many phases in one parallel region. It spoils the table."""
    _RUN_IN_TEAM(threads.entry_point("run_in_team"))(kernel, table.buffer_info()[0])


@cache
def _runtime() -> "ctypes.Array[ctypes.c_void_p] | None":
    """The functions that start a team and number its threads. Every runtime offers GNU's names."""
    # A forked child has the runtime's record of its threads, but not the threads, and would hang.
    if system.is_forked():
        return None
    # scikit-learn, for one, brings a runtime of its own, so only the linker knows PyTorch's.
    if (torch := getattr(sys.modules.get("torch._C"), "__file__", None)) is None:
        return None
    found = [system.linked_address(torch, n) for n in ("GOMP_parallel", "omp_get_thread_num")]
    if None in found:
        return None
    functions = (ctypes.c_void_p * 2)(*found)
    # Threads that race to get here make one each, of which the cache keeps only the last.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(functions))
    return functions


system.after_fork(_runtime.cache_clear)
