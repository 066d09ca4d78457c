"""Fair timing on a noisy machine: short turns in alternation, compared round by round.

It imports nothing of jitdnn, so that it can time another checkout too.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

TURN_SECONDS = 0.01
WARM_UP_SECONDS = 0.004
PAUSE_SECONDS = 0.005
MAX_PAUSES = 100
MIN_ROUNDS = 3


Turn = Callable[[], float]
"""Runs one side for a moment, and gives the time of one call."""


@dataclass(frozen=True)
class Ratio:
    """Quartiles of their time over ours, round by round. Above 1, ours is the shorter."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, theirs: Sequence[float], ours: Sequence[float]) -> Self:
        paired = [their / our for their, our in zip(theirs, ours, strict=True)]
        return cls(*statistics.quantiles(paired, method="inclusive"))

    @property
    def spread(self) -> float:
        return (self.high - self.low) / 2 / self.median


def turn_of(call: Callable[[], object]) -> Turn:
    def turn() -> float:
        _repeat(call, WARM_UP_SECONDS)
        return statistics.median(_repeat(call, TURN_SECONDS))

    return turn


def alternate(turns: Sequence[Turn], seconds: float, rounds: int = MIN_ROUNDS) -> list[list[float]]:
    """For each side, its time in each round. It goes on for both the seconds and the rounds."""
    times: list[list[float]] = [[] for _ in turns]
    order = list(zip(turns, times, strict=True))
    deadline = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < deadline:
        for turn, found in order:
            wait_for_idle_workers()
            found.append(turn())
        order.reverse()  # So that drift favours nobody.
    return times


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
