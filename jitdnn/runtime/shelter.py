"""Runs code where no signal handler can interrupt it.

Python raises `KeyboardInterrupt` between any two steps of the main thread. Code that hands native
objects from one owner to another cannot survive that, so it gets a thread of its own.
"""

import sys
import threading
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from jitdnn.core import system

P = ParamSpec("P")
T = TypeVar("T")


class _ThisThread(threading.local):
    is_shelter = False


_this_thread = _ThisThread()


def sheltered(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run to its end, even if its caller is interrupted and stops waiting."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if _this_thread.is_shelter or sys.is_finalizing():
            return function(*arguments, **keywords)
        return _on_new_thread(lambda: function(*arguments, **keywords))

    return call


def _on_new_thread(work: Callable[[], T]) -> T:
    # The classes of `threading` are Python code, in which an interrupt can leave a lock taken.
    running, thread = allocate_lock(), 0
    results: list[T] = []
    failures: list[BaseException] = []

    def run() -> None:
        nonlocal thread
        try:
            _this_thread.is_shelter, thread = True, threading.get_native_id()
            results.append(work())
        except BaseException as failure:
            failures.append(failure)
        running.release()

    running.acquire()
    try:
        start_new_thread(run, ())
    except RuntimeError:  # The process may have no more threads.
        return work()
    running.acquire()
    system.wait_until_gone(thread)
    if failures:
        raise failures.pop()
    return results.pop()
