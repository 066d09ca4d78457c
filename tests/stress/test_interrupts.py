"""Ctrl-C, and other signal handlers that raise, at every point of jitdnn's runtime."""

import gc
import linecache
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.runtime import disk_cache, llvm, shortcut, threads
from tests.stress.service import Product, check_copy, needs_linux, run

pytestmark = needs_linux

RUNTIME = ("llvmlite", "jitdnn/runtime", "core/system.py", "primitives/primitive.py", "_calls.py")


def trace(work, files, at_point):
    """Calls `at_point` as each function and line in these files begins."""

    def tracer(frame, event, _):
        point = frame.f_code.co_filename, frame.f_lineno
        if not any(part in point[0] for part in files):
            return None
        # Tracing also stops between a `with` block and its exit, where Python runs no handler.
        if event in ("call", "line") and not linecache.getline(*point).strip().startswith("with "):
            at_point(point)
        return tracer

    sys.settrace(tracer)
    try:
        work()
    finally:
        sys.settrace(None)


def interrupt_at(point, work, files, exception):
    reached = []

    def at_point(here):
        if here == point:
            reached.append(here)
            raise exception

    try:
        trace(work, files, at_point)
    except exception:
        return True
    assert not reached, f"the interrupt at {point} was lost"
    return False


def compiling():
    disk_cache.clear()
    disk_cache._room.clear()
    return loading()


def loading():
    jitdnn.cache_clear()
    return lambda: check_copy(2)


def evicting():
    jitdnn.set_primitive_cache_capacity(1)
    check_copy(3)
    return lambda: (check_copy(2), jitdnn.cache_clear())


def calling():
    """The first calls also load the shortcut, grow the scratch and start the workers."""
    jitdnn.cache_clear()
    shortcut._entry_point.cache_clear()
    threads._pool.dismiss_workers()
    product = Product()
    primitive, unusual = product.primitive(), product.arguments() | {jitdnn.BIAS: None}

    def work():
        product.check(primitive)
        primitive(unusual)
        assert np.array_equal(ops.linear(product.x, product.w), product.expected)

    return work


def sweep(prepare, files, exception):
    """Interrupts the work at each of its lines in turn, and gives how many those were."""
    gc.freeze()
    prepare()()
    points, count = set(), 0
    trace(prepare(), files, points.add)
    for point in sorted(points):
        count += interrupt_at(point, work := prepare(), files, exception)
        gc.collect()
        work()
    with ThreadPoolExecutor(1) as other:  # It would wait for any lock that was left taken.
        other.submit(lambda: prepare()()).result(60)
    return count


@pytest.mark.parametrize("prepare", [loading, compiling, evicting, calling])
@pytest.mark.parametrize("exception", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_at_any_line_is_raised_and_harmless(prepare, exception, stress, tmp_path):
    if not stress and (prepare, exception) != (loading, TimeoutError):
        pytest.skip("runs with --stress")
    variables = {"JITDNN_CACHE_DIR": str(tmp_path), "JITDNN_NUM_THREADS": "3"}
    assert run(sweep, prepare, RUNTIME, exception, **variables) > 50


def interrupt_by_timer(rounds):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for round in range(rounds):
        work = compiling()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + round))
            work()
            time.sleep(60)
        work()


def test_real_signals_during_a_compile_are_raised_and_harmless(stress, tmp_path):
    run(interrupt_by_timer, 200 if stress else 3, JITDNN_CACHE_DIR=str(tmp_path))


def interrupt_a_waiting_fork():
    parent, is_compiling, was_pressed = os.getpid(), threading.Event(), threading.Event()
    about_to_fork = threading.Lock()
    about_to_fork.acquire()
    os.register_at_fork(before=about_to_fork.release)
    warnings.simplefilter("ignore", DeprecationWarning)

    def on_ctrl_c(*_):
        was_pressed.set()
        raise KeyboardInterrupt

    def compile_and_press():
        with llvm._lock:
            is_compiling.set()
            about_to_fork.acquire()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            was_pressed.wait(60)

    signal.signal(signal.SIGINT, on_ctrl_c)
    threading.Thread(target=compile_and_press).start()
    is_compiling.wait()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        if not os.fork():
            signal.alarm(30)
            check_copy(2)
            os._exit(0)
    assert (os.getpid(), os.wait()[1]) == (parent, 0)
    check_copy(3)


def test_ctrl_c_while_fork_waits_reaches_the_parent_and_spares_the_child():
    run(interrupt_a_waiting_fork)


def compile_without_a_thread():
    threading.stack_size(1 << 50)
    check_copy(2)


def test_a_process_that_may_start_no_thread_still_compiles():
    run(compile_without_a_thread, JITDNN_CACHE_DIR="")
