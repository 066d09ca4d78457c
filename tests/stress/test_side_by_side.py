"""Compiler processes under signals and forks, and a PyTorch model from warm-up to server."""

import copy
import multiprocessing
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

import jitdnn
from jitdnn.runtime import code, compilers, llvm
from tests.runtime.test_compilers import children, compile_on_a_worker, copy_kernel, wait_until
from tests.stress.service import check_copy, needs_linux, run

pytestmark = needs_linux

THREE_JOBS = {"JITDNN_CACHE_DIR": "", "JITDNN_COMPILE_JOBS": "3"}


def interrupt_lists(rounds):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for round in range(rounds):
        jitdnn.cache_clear()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, 0.004 * (1 + round))
            code.kernel_codes(map(copy_kernel, range(2, 5)))
            time.sleep(60)
        check_copy(4)
    wait_until(lambda: not children())
    assert compilers._compilers._queue == []


def test_signals_during_a_list_of_compiles_are_raised_and_harmless(stress):
    run(interrupt_lists, 60 if stress else 3, **THREE_JOBS)


def compile_while_forking_and_killing(rounds):
    warnings.simplefilter("ignore", DeprecationWarning)
    compilers._RETRY_SECONDS = 0
    jitdnn.set_primitive_cache_capacity(0)
    with ThreadPoolExecutor(3) as pool:
        copies = [pool.submit(check_copy, 2 + number % 3) for number in range(12 * rounds)]
        while not all(each.done() for each in copies):
            time.sleep(0.4)
            for worker in children()[:1]:
                with suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)
            if not (child := os.fork()):
                signal.alarm(60)
                check_copy(3)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        for each in copies:
            each.result()
    wait_until(lambda: not children())


def test_threads_compile_while_workers_are_killed_and_the_process_forks(stress):
    run(compile_while_forking_and_killing, 40 if stress else 2, **THREE_JOBS)


def count_compiled():
    return len(compile_on_a_worker())


def in_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(count_compiled)


def test_a_pools_daemonic_worker_compiles_side_by_side():
    assert run(in_a_pool, **THREE_JOBS) == 2


def small_network():
    import torch

    from jitdnn.torch import convert
    from jitdnn.torch.layer import LEAST_WORK

    LEAST_WORK.update(convolution=0, linear=0)  # This is a process of its own.
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Conv2d(8, 4, 1)
    return convert(torch.nn.Sequential(*layers))


def train(model, side):
    import torch

    x = torch.linspace(-1, 1, 6 * side * side).reshape(2, 3, side, side)
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def warm_up_training():
    """The model ends as one does that makes the same calls outside a warm-up."""
    model, sides = small_network(), []
    twin = copy.deepcopy(model)
    jitdnn.warm_up(lambda side: (sides.append(side), train(model, side)), range(12, 41))
    for side in sides:
        train(twin, side)
    assert all(own.equal(twin.state_dict()[name]) for name, own in model.state_dict().items())


def train_without_compiling():
    model = small_network()
    with mock.patch.object(llvm, "object_code", side_effect=AssertionError("it compiled")):
        for side in 27, *range(12, 41):
            train(model, side)
    assert jitdnn.cache_info().disk_hits > 0


def test_a_training_step_is_warmed_up_and_stays_right(stress, tmp_path):
    if not stress:
        pytest.skip("runs with --stress")
    pytest.importorskip("torch")
    run(warm_up_training, JITDNN_CACHE_DIR=str(tmp_path))
    run(train_without_compiling, JITDNN_CACHE_DIR=str(tmp_path))
