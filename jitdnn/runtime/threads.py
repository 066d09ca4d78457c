"""Starts the pool's threads. They run only generated code, and never take the GIL.

Threads and locks come from Python's C API, which has them on every operating system.
"""

import ctypes
import threading
from functools import cache

from jitdnn.codegen import pool
from jitdnn.core import system
from jitdnn.core.errors import OutOfMemoryError
from jitdnn.runtime import code, llvm, settings
from jitdnn.runtime.shelter import sheltered

_WORD = ctypes.c_size_t
_NO_THREAD = ctypes.c_ulong(-1).value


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
    return code.load("thread pool", pool.pool_ir)


class _Pool:
    _handles: tuple[int, int] | None
    _workers: int
    _started: list[int]

    def __init__(self) -> None:
        self._forget_threads()
        system.before_fork(self._leave_one_thread)
        system.after_fork(self._forget_threads)

    def with_workers(self, workers: int) -> tuple[int, int]:
        """The `parallel` function and its `pool` argument, ready for this many workers."""
        if workers > self._workers:
            self._grow(workers)
        return self._handles or (0, 0)

    @sheltered
    def dismiss_workers(self) -> None:
        """Ends the threads. The next call that wants them starts others."""
        with self._lock:
            state = (self._handles or (0, 0))[1]
            while self._started:
                number = self._started.pop()
                ctypes.CFUNCTYPE(None, _WORD, _WORD)(entry_point("dismiss"))(state, number)
                native_id = _WORD.from_address(_slot(state, number) + pool.NATIVE_ID).value
                system.wait_until_gone(native_id)
            self._workers = 1

    @sheltered
    def _grow(self, workers: int) -> None:
        with self._lock, system.on_all_cpus():  # A new thread inherits this one's affinity.
            self._handles = self._handles or (entry_point("parallel"), self._new_state())
            for number in range(self._workers, workers):
                # If the system refuses a thread, the other workers steal its share.
                if self._start_worker(self._handles[1], number):
                    self._started.append(number)
                self._workers = number + 1

    def _leave_one_thread(self) -> None:
        """Python warns of a fork with several threads, which should not be because of ours."""
        if self._started and threading.active_count() == 1:
            self.dismiss_workers()

    def _forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._handles = None
        self._workers, self._started = 1, []

    @staticmethod
    def _new_state() -> int:
        size = pool.SLOTS + pool.SLOT_BYTES * (settings.MAX_THREADS + 1)
        state = _allocated(_python_function("PyMem_RawCalloc", 2)(1, size))
        state += -state % pool.SLOT_BYTES
        for field, function in {
            pool.ACQUIRE: system.python_address("PyThread_acquire_lock"),
            pool.RELEASE: system.python_address("PyThread_release_lock"),
            pool.GET_NATIVE_ID: system.python_address("PyThread_get_thread_native_id"),
            pool.YIELD: system.yield_address(),
        }.items():
            _WORD.from_address(state + field).value = function
        return state

    @staticmethod
    def _start_worker(state: int, number: int) -> bool:
        slot = _slot(state, number)
        if not _WORD.from_address(slot + pool.LOCK).value:
            lock = _allocated(_python_function("PyThread_allocate_lock", 0)())
            _python_function("PyThread_acquire_lock", 2)(lock, 1)
            for field, value in {pool.LOCK: lock, pool.OWNER: state, pool.NUMBER: number}.items():
                _WORD.from_address(slot + field).value = value
        thread: int = _python_function("PyThread_start_new_thread", 2)(entry_point("serve"), slot)
        return thread != _NO_THREAD


def _slot(state: int, number: int) -> int:
    return state + pool.SLOTS + pool.SLOT_BYTES * number


_pool = _Pool()
with_workers = _pool.with_workers
