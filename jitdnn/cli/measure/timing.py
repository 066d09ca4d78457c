"""Fair timing on a noisy machine: short turns in alternation, compared round by round."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

TURN_SECONDS = 0.01
WARM_UP_SECONDS = 0.004
PAUSE_SECONDS = 0.005
MAX_PAUSES = 100
MIN_ROUNDS = 3


def alternate(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each call, its time in each round."""
    times: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, times, strict=True))
    deadline = time.perf_counter() + seconds
    while len(times[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for call, found in turns:
            wait_for_idle_workers()
            _repeat(call, WARM_UP_SECONDS)
            found.append(statistics.median(_repeat(call, TURN_SECONDS)))
        turns.reverse()  # So that drift favours nobody.
    return times


def foreign_seconds() -> float:
    """CPU time, per CPU, that other processes and the hypervisor have taken. 0 if unknown."""
    try:
        ticks = Path("/proc/stat").read_text().split()[1:9]
    except OSError:
        return 0.0
    user, nice, system, _idle, _iowait, _irq, _softirq, stolen = map(int, ticks)
    busy = (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK")
    return (busy - time.process_time()) / (os.cpu_count() or 1)


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    durations = []
    clock = time.perf_counter
    end = clock()
    deadline = end + seconds
    while end < deadline:
        start = clock()
        call()
        end = clock()
        durations.append(end - start)
    return durations


def wait_for_idle_workers() -> None:
    """The last side's workers spin on (OpenBLAS's for over 0.1 s) and would take a core."""
    for _ in range(MAX_PAUSES):
        used = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - used < PAUSE_SECONDS / 10:
            return
