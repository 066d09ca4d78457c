"""Starts the pool's threads. They run only generated code, and never take the GIL.

Threads and locks come from Python's C API, which has them on every operating system.
"""

import ctypes
import threading
from functools import cache

from jitdnn.codegen import pool
from jitdnn.core import system
from jitdnn.core.errors import OutOfMemoryError
from jitdnn.runtime import code, host, llvm, settings

_WORD = ctypes.c_size_t


def _python_function(name: str, parameters: int) -> "ctypes._CFunctionType":
    # ctypes.pythonapi's own function objects are shared, so their types are not ours to set.
    return ctypes.PYFUNCTYPE(_WORD, *[_WORD] * parameters)((name, ctypes.pythonapi))


def _allocated(address: int) -> int:
    if not address:
        raise OutOfMemoryError("cannot allocate the thread pool")
    return address


@cache
def entry_point(function: str) -> int:
    return _code().address(function)


@cache
def _code() -> llvm.LoadedObject:
    target = host.target_for(host.runnable_isas()[0])
    loaded, _ = code.load("thread pool", target, lambda: pool.pool_ir(target))
    # Workers outlive the interpreter's objects, so their code must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    return loaded


class _Pool:
    _handles: tuple[int, int] | None
    _workers: int

    def __init__(self) -> None:
        self._forget_threads()
        system.after_fork(self._forget_threads)

    def with_workers(self, workers: int) -> tuple[int, int]:
        """The `parallel` function and its `pool` argument, ready for this many workers."""
        if workers > self._workers:
            with self._lock:
                self._handles = self._handles or (entry_point("parallel"), self._new_state())
                while self._workers < workers:
                    # Counted first: if Ctrl-C comes between the two, a slot without a thread is
                    # harmless, but two threads in one slot would share their scratch.
                    self._workers += 1
                    self._start_worker(self._handles[1], self._workers - 1)
        return self._handles or (0, 0)

    def _forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._handles = None
        self._workers = 1

    @staticmethod
    def _new_state() -> int:
        size = pool.SLOTS + pool.SLOT_BYTES * (settings.MAX_THREADS + 1)
        state = _allocated(_python_function("PyMem_RawCalloc", 2)(1, size))
        state += -state % pool.SLOT_BYTES
        for field, function in {
            pool.ACQUIRE: system.python_address("PyThread_acquire_lock"),
            pool.RELEASE: system.python_address("PyThread_release_lock"),
            pool.YIELD: system.yield_address(),
        }.items():
            _WORD.from_address(state + field).value = function
        return state

    @staticmethod
    def _start_worker(state: int, number: int) -> None:
        lock = _allocated(_python_function("PyThread_allocate_lock", 0)())
        _python_function("PyThread_acquire_lock", 2)(lock, 1)
        slot = state + pool.SLOTS + pool.SLOT_BYTES * number
        for field, value in {pool.LOCK: lock, pool.OWNER: state, pool.NUMBER: number}.items():
            _WORD.from_address(slot + field).value = value
        # If the system refuses a thread, the other workers steal its share.
        _python_function("PyThread_start_new_thread", 2)(entry_point("serve"), slot)


with_workers = _Pool().with_workers
