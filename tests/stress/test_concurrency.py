import gc
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import llvmlite.binding
import numpy as np
import pytest

import jitdnn
from jitdnn import DST, ops
from jitdnn.runtime import threads
from jitdnn.runtime.lowered import Lowered
from tests.stress.service import Product, check_copy, needs_linux, run

pytestmark = needs_linux


def repeat_in_background(work):
    """Returns once a daemon thread has done the work once. It goes on for ever."""
    has_run = threading.Event()

    def repeat():
        while True:
            work()
            has_run.set()

    threading.Thread(target=repeat, daemon=True).start()
    assert has_run.wait(120)


def create_call_and_evict(rounds, kinds):
    sys.setswitchinterval(1e-4)
    jitdnn.set_primitive_cache_capacity(2)
    products = [Product(batch) for batch in (96, 102, 108)[:kinds]]

    def through_ops(product):
        assert np.array_equal(ops.linear(product.x, product.w), product.expected)

    def work(seed):
        rng = random.Random(seed)
        actions = [
            lambda: rng.choice(products).check(),
            lambda: through_ops(rng.choice(products)),
            lambda: check_copy(2 + rng.randrange(kinds)),
            lambda: jitdnn.set_num_threads(rng.randint(1, 8)),
            lambda: jitdnn.set_primitive_cache_capacity(rng.randrange(3)),
            jitdnn.cache_clear,
        ]
        for _ in range(rounds):
            rng.choice(actions)()

    with ThreadPoolExecutor(16) as callers:
        list(callers.map(work, range(16)))
    assert jitdnn.cache_info().size <= 2


def test_sixteen_threads_create_call_and_evict(stress):
    run(create_call_and_evict, *((200, 3) if stress else (8, 1)))


def evict_during_calls(rounds):
    product = Product()
    repeat_in_background(lambda: (jitdnn.cache_clear(), gc.collect(0), time.sleep(1e-4)))
    for _ in range(rounds):
        product.check()
        assert np.array_equal(ops.linear(product.x, product.w), product.expected)


def test_eviction_during_a_call(stress):
    run(evict_during_calls, 300 if stress else 5, JITDNN_NUM_THREADS="3")


def in_fork(work):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def fork_during_calls_and_compiles(rounds):
    product, done, rng = Product(), [], random.Random(0)
    primitive = product.primitive()
    product.check(primitive)
    os.environ["JITDNN_CACHE_DIR"] = ""  # From now on, every new kernel is compiled.
    repeat_in_background(lambda: product.check(primitive))
    repeat_in_background(lambda: done.append(check_copy(len(done) + 2)))

    def in_child():
        product.check(primitive)
        check_copy(len(done) + 2)  # The very kernel that the parent's thread was making.

    for _ in range(rounds):
        time.sleep(rng.uniform(0, 0.03))
        in_fork(in_child)


def test_fork_during_a_call_or_a_compile(stress):
    rounds = 20 if stress else 2
    run(fork_during_calls_and_compiles, rounds, JITDNN_NUM_THREADS="3")


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cached properties have no locks")
def test_fork_while_another_thread_computes_a_cached_property():
    cached = Lowered._with_scratchpad

    def in_child():
        assert cached.lock.acquire(blocking=False)

    with ThreadPoolExecutor(1) as other:
        other.submit(cached.lock.acquire).result()
        try:
            in_fork(in_child)
        finally:
            other.submit(cached.lock.release).result()


def test_a_spawned_worker_runs_a_primitive():
    product = Product()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(product.check, product.primitive()).exception(120) is None


def exit_in_the_midst_of_work(pause):
    jitdnn.set_num_threads(4)
    product, widths = Product(), itertools.count(2)
    repeat_in_background(product.check)
    os.environ["JITDNN_CACHE_DIR"] = ""
    repeat_in_background(lambda: check_copy(next(widths)))
    time.sleep(pause)


def output_of(script):
    """What a fresh interpreter prints, which must exit cleanly."""
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_exit_while_threads_compile_and_workers_run(stress):
    for round in range(4 if stress else 1):
        output_of(f"from {__name__} import *; exit_in_the_midst_of_work({0.007 * round})")


def enter_llvm_on_a_daemon_thread():
    is_inside = threading.Event()

    def stay():
        with llvmlite.binding.ffi.lib._lock:  # Every call of LLVM does this, whoever makes it.
            is_inside.set()
            time.sleep(0.3)
            print("left LLVM")

    threading.Thread(target=stay, daemon=True).start()
    assert is_inside.wait(60)


def test_exit_waits_for_a_compile_that_begins_during_the_last_exit_handler():
    register = "import atexit; atexit.register(lambda: enter_llvm_on_a_daemon_thread())"
    assert output_of(f"{register}; from {__name__} import *") == "left LLVM\n"


def fork_while_another_library_is_in_llvm():
    enter_llvm_on_a_daemon_thread()
    in_fork(lambda: check_copy(2))


def test_fork_waits_for_other_users_of_llvmlite():
    run(fork_while_another_library_is_in_llvm)


def interrupt_calls(rounds):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    product = Product(3000)
    primitive = product.primitive()
    product.check(primitive)

    def press_once_written(y):
        while np.isnan(y[0, 0]):
            time.sleep(1e-4)
        os.kill(os.getpid(), signal.SIGINT)

    for round in range(rounds):
        args = product.arguments()
        y = args[DST]
        if round % 2:  # An unused key sends the call through the checks in Python.
            args |= {jitdnn.BIAS: None}
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Thread(target=press_once_written, args=[y]).start()
            primitive(args)
            time.sleep(60)
        assert np.array_equal(y, product.expected)
        product.check(primitive)


def test_ctrl_c_takes_effect_when_the_call_is_complete(stress):
    run(interrupt_calls, 20 if stress else 2, JITDNN_NUM_THREADS="3")


def interrupt_the_start_of_workers():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pool, numbers = threads._Pool(), []

    def start_worker(state, number):
        numbers.append(number)
        if number == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with mock.patch.object(pool, "_start_worker", start_worker):
        with pytest.raises(KeyboardInterrupt):
            pool.with_workers(3)
        pool.with_workers(3)
    return numbers


def test_ctrl_c_while_workers_start_puts_one_in_each_slot():
    assert run(interrupt_the_start_of_workers) == [1, 2]


def fork_between_calls(rounds):
    def count_threads():
        return len(os.listdir("/proc/self/task"))

    product = Product()
    for _ in range(rounds):
        product.check()
        with warnings.catch_warnings(record=True, action="always") as caught:
            if not os.fork():
                os._exit(0)
        assert (count_threads(), caught, os.wait()[1]) == (1, [], 0)
        product.check()
        assert count_threads() == 3


def test_workers_give_fork_no_cause_to_warn_and_come_back(stress):
    run(fork_between_calls, 300 if stress else 3, JITDNN_NUM_THREADS="3")
