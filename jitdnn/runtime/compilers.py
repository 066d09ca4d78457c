"""Shares out compiles between this process and worker processes.

llvmlite holds one lock, so this process compiles one module at a time. Jobs wait in a queue, and a
worker is started for each that would otherwise be left waiting. Whoever waits for a job compiles it
here if no worker has taken it, so a lone job starts no process and a lost worker loses no job.

A thread of this process feeds each worker. All else that touches the queue is `sheltered`, so that
no interrupt leaves it half changed.
"""

import atexit
import sys
import threading
import time
from _thread import start_new_thread
from collections.abc import Collection
from dataclasses import dataclass

from jitdnn.codegen.target import Target
from jitdnn.core import system
from jitdnn.runtime import compiler_process, llvm, settings
from jitdnn.runtime.compiler_process import CompilerProcess
from jitdnn.runtime.shelter import sheltered

# A worker outlasts the gap between two layers' compiles, and little more.
_IDLE_SECONDS = 1.0
# After a worker has failed, no other is started for this long.
_RETRY_SECONDS = 60.0


@dataclass(eq=False)
class Job:
    ir: str
    target: Target
    code: bytes | None = None
    is_wanted: bool = True


@dataclass(eq=False)
class _Worker:
    process: CompilerProcess
    is_dismissed: bool = False
    is_busy: bool = False
    thread: int = 0


class _Compilers:
    # Guards the rest, and is notified of every change to it.
    _changed: threading.Condition
    _queue: list[Job]
    _workers: list[_Worker]
    _is_compiling_here: bool
    _next_start: float

    def __init__(self) -> None:
        self._forget_other_threads()
        # A forked child must not inherit a worker's pipes, which would keep that worker alive. So a
        # fork takes this lock, under which workers start, and then ends them. Hooks run in reverse.
        self._starting = threading.RLock()
        system.before_fork(self.dismiss_workers)
        system.hold_over_forks(self._starting)
        system.after_fork(self._forget_other_threads)
        atexit.register(self.dismiss_workers)

    @sheltered
    def object_code(self, ir: str, target: Target) -> bytes:
        """Compiles one module, on a worker if another thread is compiling here."""
        job = Job(ir, target)
        try:
            self.submit(job)
            self.wait_for_one([job])
        finally:
            self.cancel([job])
        assert job.code is not None
        return job.code

    @sheltered
    def submit(self, job: Job) -> None:
        """Queues a job, which its owner must then wait for or cancel."""
        with self._changed:
            if job.is_wanted:  # After an interrupt, its owner's `cancel` may get here first.
                self._queue.append(job)
            self._changed.notify_all()
        self._start_workers()

    @sheltered
    def wait_for_one(self, jobs: Collection[Job]) -> None:
        """Returns once one of these has its code, or none is wanted any more."""
        while True:
            with self._changed:
                wanted = [job for job in jobs if job.is_wanted]
                if not wanted or any(job.code is not None for job in wanted):
                    return
                job = self._take_for_this_process(wanted)
                if job is None:
                    self._changed.wait()
                    continue
            try:
                self._start_workers()  # A fork may have ended them.
                job.code = llvm.object_code(job.ir, job.target)
            finally:
                with self._changed:
                    self._is_compiling_here = False
                    self._changed.notify_all()

    @sheltered
    def cancel(self, jobs: Collection[Job]) -> None:
        with self._changed:
            for job in jobs:
                job.is_wanted = False
            self._queue = [job for job in self._queue if job.is_wanted]
            self._changed.notify_all()

    def dismiss_workers(self) -> None:
        """Ends the workers now. Their jobs go back to the queue."""
        if self._workers:
            self._dismiss()

    @sheltered
    def _dismiss(self) -> None:
        with self._changed:
            leaving = list(self._workers)
            for worker in leaving:
                worker.is_dismissed = True
                worker.process.kill()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not any(each in self._workers for each in leaving))
        for worker in leaving:
            system.wait_until_gone(worker.thread)

    def _take_for_this_process(self, jobs: list[Job]) -> Job | None:
        job = next((job for job in jobs if job in self._queue), None)
        if job is None or self._is_compiling_here:
            return None
        self._queue.remove(job)
        self._is_compiling_here = True
        return job

    def _start_workers(self) -> None:
        if not self._has_waiting_job():
            return
        most = settings.compile_jobs() - 1  # This process is one of the compilers.
        with self._starting, self._changed:
            while self._has_waiting_job() and len(self._workers) < most and self._may_start():
                self._start_worker()

    def _has_waiting_job(self) -> bool:
        """Whether the queue has more jobs than there are compilers to take them."""
        with self._changed:
            free = sum(not worker.is_busy for worker in self._workers)
            return len(self._queue) > (free if self._is_compiling_here else free + 1)

    def _may_start(self) -> bool:
        return time.monotonic() >= self._next_start and not sys.is_finalizing()

    def _start_worker(self) -> None:
        process = None
        try:
            if compiler_process.can_start():
                process = CompilerProcess()
                worker = _Worker(process)
                start_new_thread(self._feed, (worker,))
                self._workers.append(worker)
                return
        except (OSError, RuntimeError):  # The system refuses a process or a thread.
            if process is not None:
                process.close()
        self._next_start = time.monotonic() + _RETRY_SECONDS

    def _feed(self, worker: _Worker) -> None:
        """The whole life of a worker's thread."""
        worker.thread, job = threading.get_native_id(), None
        try:
            worker.process.wait_until_ready()
            while job := self._take_for(worker):
                job.code = worker.process.object_code(job.ir, llvm.machine_for(job.target))
        except CompilerProcess.FAILURE:
            if not worker.is_dismissed:
                self._next_start = time.monotonic() + _RETRY_SECONDS
        finally:
            worker.process.close()
            with self._changed:
                if job is not None and job.code is None and job.is_wanted:
                    self._queue.insert(0, job)
                self._workers.remove(worker)
                self._changed.notify_all()

    def _take_for(self, worker: _Worker) -> Job | None:
        """Announces the worker's last result, and waits a while for its next job."""
        with self._changed:
            worker.is_busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue or worker.is_dismissed, _IDLE_SECONDS)
            worker.is_busy = True
            if worker.is_dismissed or not self._queue:
                return None
            return self._queue.pop(0)

    def _forget_other_threads(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._queue, self._workers = [], []
        self._is_compiling_here = False
        self._next_start = 0.0


_compilers = _Compilers()
object_code = _compilers.object_code
submit = _compilers.submit
wait_for_one = _compilers.wait_for_one
cancel = _compilers.cancel
dismiss_workers = _compilers.dismiss_workers
