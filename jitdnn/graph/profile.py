"""Where a program's time goes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from jitdnn.codegen.conversion import compute_type
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.text_tables import as_text
from jitdnn.graph.graph import Equation, spelled
from jitdnn.graph.program import Program
from jitdnn.operators.eager import Array
from jitdnn.runtime import peak
from jitdnn.runtime.lowered import Lowered

# It runs until it has both so many runs and so many seconds.
_LEAST_RUNS, _LEAST_SECONDS = 5, 0.2
_PEAK_RUNS = 15


class KernelTime(NamedTuple):
    equation: str
    kernel: Lowered
    # The median, and its share of the sum for all kernels.
    seconds: float
    share: float
    # For products, their operations a second over those of a loop of multiply-adds; else None.
    of_peak: float | None


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels in the order in which they run."""

    kernels: tuple[KernelTime, ...]
    arena_bytes: int

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.kernels)

    def __repr__(self) -> str:
        # It is slow to load.
        from rich.table import Column, Table
        from rich.text import Text

        numbers = (Column(name, justify="right") for name in ("us", "Share", "Of peak"))
        table = Table(*numbers, Column("Kernel", overflow="fold"), box=None, pad_edge=False)
        for equation, _, seconds, share, of_peak in self.kernels:
            speed = "" if of_peak is None else f"{of_peak:.0%}"
            table.add_row(f"{1e6 * seconds:,.1f}", f"{share:.1%}", speed, Text(equation))
        summary = f"in all: {len(self.kernels)} kernels, and an arena of {self.arena_bytes:,} bytes"
        table.add_row(f"{1e6 * self.seconds:,.1f}", "", "", summary)
        return as_text(table, 160)


def profile(program: Program, arrays: Sequence[Array]) -> Profile:
    runs, started = list[list[float]](), perf_counter()
    while len(runs) < _LEAST_RUNS or perf_counter() - started < _LEAST_SECONDS:
        runs.append(program.timed(arrays))
    medians = [statistics.median(seconds) for seconds in zip(*runs, strict=True)]
    labels, peaks, rows = program.graph.labels(), dict[data_type, float](), []
    for (equation, lowered), seconds in zip(program.steps, medians, strict=True):
        of_peak = None
        if seconds and (operations := _operations(equation)):
            dtype = compute_type(data_type_of(equation.result.dtype))
            peaks[dtype] = peaks.get(dtype) or _peak(dtype)
            of_peak = operations / seconds / peaks[dtype]
        share = seconds / (sum(medians) or 1)
        rows.append(KernelTime(spelled(equation, labels), lowered, seconds, share, of_peak))
    return Profile(tuple(rows), program.arena.size)


def _operations(equation: Equation) -> int:
    tensors = {**equation.inputs, **equation.results}
    shapes = {name.removeprefix("diff_"): value.shape for name, value in tensors.items()}
    return equation.operator.operations(shapes)


def _peak(dtype: data_type) -> float:
    call, operations = peak.fma_loop(dtype)
    times = []
    for _ in range(_PEAK_RUNS):
        started = perf_counter()
        call()
        times.append(perf_counter() - started)
    return operations / min(times)
