"""Simulates the suite's layers on a large server, from the time that each task takes here.

A kernel runs with the blocks that it would have for that many workers, but one task at a time.
The pool's way of sharing and stealing tasks is then played through on those times. That counts
uneven tasks, repeated packing and the barriers, but not the memory that the cores would share.
"""

import ctypes
import heapq
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import click
import suite

from jitdnn.cli.measure.check import random_inputs
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.runtime import launch

_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_TASKS = ctypes.CFUNCTYPE(None, _POINTER, _WORD, _WORD, _WORD)
_PARALLEL = ctypes.CFUNCTYPE(None, _POINTER, _TASKS, _POINTER, _WORD, _WORD)
# What the end of a phase is assumed to cost on a large server.
_BARRIER_SECONDS = 2e-6
_RUNS = 3

# The seconds of each task, in each phase.
Phases = list[list[float]]


def task_times(call: Callable[[], object], workers: int) -> Phases:
    """The least of a few runs."""
    runs: list[Phases] = []

    @_PARALLEL
    def one_by_one(pool, tasks, frame, count, workers):
        def seconds(first: int, last: int) -> float:
            start = time.perf_counter()
            tasks(frame, first, last, 0)
            return time.perf_counter() - start

        idle = min(seconds(0, 0) for _ in range(5))
        runs[-1].append([max(seconds(task, task + 1) - idle, 0) for task in range(count)])

    pool = ctypes.cast(one_by_one, _POINTER).value, 0
    with (
        mock.patch.object(launch.openmp, "thread_count", return_value=workers),
        mock.patch.object(launch.openmp, "with_workers", return_value=pool),
    ):
        for _ in range(_RUNS):
            runs.append([])
            call()
    return [list(map(min, *phase)) for phase in zip(*runs, strict=True)]


def makespan(tasks: list[float], workers: int) -> float:
    """A worker takes tasks from the front of its own range, then from the back of the others'."""
    edges = [number * len(tasks) // workers for number in range(workers + 1)]
    ranges = [deque(tasks[edges[number] : edges[number + 1]]) for number in range(workers)]
    clocks = [(0.0, not ranges[number], number) for number in range(workers)]
    heapq.heapify(clocks)
    for _ in tasks:
        now, _, worker = heapq.heappop(clocks)
        victim = next(filter(None, ranges[worker:] + ranges[:worker]))
        seconds = victim.popleft() if victim is ranges[worker] else victim.pop()
        heapq.heappush(clocks, (now + seconds, False, worker))
    return max(clocks)[0]


class Simulated(NamedTuple):
    # On two workers' blocks, which is the work that more workers must share.
    seconds: float
    # Of the phase that takes the longest.
    tasks: int
    # The share of the simulated time for which workers are busy.
    busy: float
    speedup: float


def simulate(call: Callable[[], object], workers: int) -> Simulated:
    seconds, phases = sum(map(sum, task_times(call, 2))), task_times(call, workers)
    total = sum(makespan(phase, workers) + _BARRIER_SECONDS for phase in phases)
    busy = sum(map(sum, phases)) / workers / total
    return Simulated(seconds, len(max(phases, key=sum)), busy, seconds / total)


@click.command(help=f"{__doc__}\nThe parts are {', '.join(suite.PARTS)}; by default all.")
@click.argument("parts", nargs=-1, type=click.Choice(list(suite.PARTS)), metavar="[PART]...")
@click.option("--match", default="", help="A regular expression that picks problems.")
@click.option("--workers", default=64, show_default=True, type=click.IntRange(2, 1024))
@click.option(
    "--least",
    default=2e-3,
    show_default=True,
    help="Leave out layers of fewer seconds on one core.",
)
def main(parts: tuple[str, ...], match: str, workers: int, least: float) -> None:
    found = []
    for _, problem in suite.selected(parts, match):
        call = own_side(problem, create(problem)[0], random_inputs(problem)).call
        if sum(map(sum, task_times(call, 2))) >= least:
            found.append(each := simulate(call, workers))
            click.echo(
                f"{each.tasks:5} tasks {each.busy:4.0%} busy {each.speedup:5.1f} times one core  "
                f"{suite.label(problem)}"
            )
    if not found:
        raise click.ClickException(f"no layer takes {least:g} seconds; lower --least")
    speedups = [each.speedup for each in found]
    click.echo(
        f"{len(found)} problems: {statistics.geometric_mean(speedups):.1f} times one core in "
        f"the mean, and {min(speedups):.1f} at worst. "
        f"{sum(each.tasks < workers for each in found)} have fewer tasks than workers."
    )


if __name__ == "__main__":
    main()
