"""Times jitdnn with too many threads, on one core, at ten times the size, and at rest.

    python bench/robustness.py

It needs Linux and an idle machine, and prints a Markdown table.
"""

import functools
import multiprocessing
import os
import statistics
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

import jitdnn
from jitdnn import ops
from jitdnn.core import system

ROUNDS = 15


def values(*shape):
    return np.random.default_rng(0).random(shape, np.float32) / 16


def linear(batch=256):
    return functools.partial(ops.linear, values(batch, 512), values(512, 512))


def conv(height=56):
    return functools.partial(ops.conv, values(1, 32, height, 56), values(32, 32, 3, 3), padding=1)


def lstm(steps=20):
    weights = {"weight_ih_l0": values(1024, 256), "weight_hh_l0": values(1024, 256)}
    return functools.partial(ops.lstm, values(steps, 16, 256), weights)


def seconds(call, threads):
    """The mean of several calls, so that a rare stall counts."""
    jitdnn.set_num_threads(threads)
    call()
    start = time.perf_counter()
    for _ in range(5):
        call()
    return (time.perf_counter() - start) / 5


def ratio(first, second):
    """The median, over alternating rounds, of one (call, threads) pair's time over another's."""
    return statistics.median(seconds(*first) / seconds(*second) for _ in range(ROUNDS))


def worst_against_one_thread(threads):
    return max(ratio((call, threads), (call, 1)) for call in (linear(), conv(), lstm()))


def on_one_core(threads):
    """Workers inherit the affinity, so this needs a process that has started none."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return worst_against_one_thread(threads)


def peak_bytes(call):
    """Of results and scratch. A new thread has no scratch yet, and tracemalloc sees no mmap."""
    with mock.patch.object(system, "huge_pages", return_value=None):
        tracemalloc.start()
        (thread := threading.Thread(target=call)).start()
        thread.join()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def idle_share(threads):
    seconds(linear(), threads)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(2)
    return (time.process_time() - start) / 2


def rows():
    cores = system.usable_cpus()
    many = 4 * cores
    against = "time over one thread's, worst of 3 layers"
    yield (
        f"{many} threads on {cores} cores: {against}",
        f"{worst_against_one_thread(many):.2f}",
        "2",
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        confined = child.submit(on_one_core, many).result()
    yield f"{many} threads on one allowed core: {against}", f"{confined:.2f}", "2"
    for what, layer, size in (
        ("batch, `linear`", linear, 256),
        ("image area, `conv`", conv, 56),
        ("sequence length, `lstm`", lstm, 20),
    ):
        small, large = layer(size), layer(10 * size)
        yield f"Ten times the {what}: time", f"{ratio((large, cores), (small, cores)):.1f}", "10"
        yield f"Ten times the {what}: memory", f"{peak_bytes(large) / peak_bytes(small):.1f}", "10"
    yield f"CPU use with {many - 1} idle workers", f"{idle_share(many):.2%}", "0%"


if __name__ == "__main__":
    print(f"{system.cpu_model()}\n\n| Measure | Result | Aim, at most |\n|---|---|---|")
    for row in rows():
        print("|", " | ".join(row), "|", flush=True)
