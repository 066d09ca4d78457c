import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, WEIGHTS
from tests.check import inner_product_desc, threads
from tests.targets import every_target

X, W = (np.random.default_rng(0).random(dims, np.float32) for dims in [(96, 700), (200, 700)])
needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")


def multiply():
    kind, desc = inner_product_desc("forward", X.shape, len(W), bias=False)
    y = np.full((len(X), len(W)), np.nan, np.float32)
    kind(kind.primitive_desc(desc, jitdnn.engine()))({SRC: X, WEIGHTS: W, DST: y})
    return y.tobytes()


def thread_states():
    stats = (path.read_text() for path in Path("/proc/self/task").glob("*/stat"))
    return [stat.rpartition(")")[2].split()[0] for stat in stats]


@pytest.fixture
def expected():
    jitdnn.cache_clear()
    before = jitdnn.get_num_threads()
    jitdnn.set_num_threads(1)
    yield multiply()
    jitdnn.set_num_threads(before)


def test_every_thread_count_gives_the_same_bits_with_one_compile(expected):
    for count in [2, 7, 3, 16, 2, 33] * 20:
        jitdnn.set_num_threads(count)
        assert multiply() == expected
    info = jitdnn.cache_info()
    assert info.compiles + info.disk_hits == 1


def test_callers_on_many_threads_share_one_primitive(expected):
    jitdnn.set_num_threads(3)
    with ThreadPoolExecutor(6) as callers:
        assert set(callers.map(lambda _: multiply(), range(200))) == {expected}


@needs_proc
def test_workers_fall_asleep_and_wake_again(expected):
    jitdnn.set_num_threads(4)
    for _ in range(3):
        assert multiply() == expected
        for _ in range(1000):
            if thread_states().count("R") == 1:
                break
            time.sleep(0.01)
        assert thread_states().count("R") == 1


def in_child():
    before = len(thread_states())
    return multiply(), len(thread_states()) - before


@needs_proc
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own(expected):
    jitdnn.set_num_threads(3)
    multiply()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(in_child).get(timeout=120) == (expected, 2)


@every_target
def test_small_problems_stay_on_one_thread(kernels):
    kind, desc = inner_product_desc("forward", (4, 32), 16)
    assert kind.primitive_desc(desc, jitdnn.engine()).__lowered__.most_workers == 1


def test_the_interpreter_exits_while_workers_spin():
    script = "from tests.runtime.test_threads import *; multiply()"
    environment = os.environ | {"JITDNN_NUM_THREADS": "8"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_scratch_that_cannot_be_had_is_an_error():
    dims = (2**40, 3, 5)
    kind, desc = inner_product_desc(
        "backward_weights", dims, 2, ((0, 1, 0), (), (0, 1)), bias=False
    )
    args = {
        SRC: np.broadcast_to(np.ones((3, 1), np.float32), dims),
        jitdnn.DIFF_DST: np.broadcast_to(np.ones(2, np.float32), (2**40, 2)),
        jitdnn.DIFF_WEIGHTS: np.zeros((2, 3, 5), np.float32),
    }
    with threads(1), pytest.raises(jitdnn.OutOfMemoryError):
        kind(kind.primitive_desc(desc, jitdnn.engine()))(args)
