"""What each output of a stencil reads along one axis. The sizes may be run-time values."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from jitdnn.codegen.conversion import narrow
from jitdnn.codegen.index import Index, ceil_div, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import I32, Value
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type

_COLUMNS = "first", "count", "label"


class Run(NamedTuple):
    """An output reads input `first + tap * step` for each tap below `count`.

    That tap has the label `label + tap * label_step`, which indexes the weights if there are any.
    """

    first: Index
    count: Index  # type: ignore[assignment]
    label: Index
    # Neither this output nor a later one reads an input before this. It may be out of bounds.
    start: Index


@dataclass(frozen=True)
class Table:
    """Scratch with the run of each output, for runs that take long to work out."""

    cells: View

    @staticmethod
    def of(name: str, rows: Index) -> "Table":
        sizes = {"output": rows, "column": len(_COLUMNS)}
        return Table(scratch(f"{name}_reads", data_type.s32, sizes))

    def get(self, k: KernelBuilder, output: Index, column: str) -> Index:
        cell = self.cells.at(output=output, column=_COLUMNS.index(column))
        entry = k.define(I32, f"load i32, {k.locate(cell)[0]}", column)
        return k.index(column, entry.cast("zext", "i64"))

    def set(self, k: KernelBuilder, output: Index, **entries: Index) -> None:
        for column, entry in entries.items():
            cell = self.cells.at(output=output, column=_COLUMNS.index(column))
            store_number(k, cell, k.integer(entry).cast("trunc", "i32"))

    def run(self, k: KernelBuilder, output: Index) -> Run:
        first, count, label = (self.get(k, output, column) for column in _COLUMNS)
        return Run(first, count, label, first)


@dataclass(frozen=True)
class Reads:
    """For a gradient, the inputs are those of diff_dst and the outputs those of diff_src."""

    # Axes that differ only in this can share their tables.
    name: str = field(compare=False)
    inputs: Index
    outputs: Index

    @property
    def step(self) -> int:
        return 1

    @property
    def label_step(self) -> Index:
        return 1

    @property
    def fixed_count(self) -> int | None:
        """The number of taps, if it is known to be the same for every output."""
        return None

    @property
    def sure_taps(self) -> int | None:
        """If every output has either so many taps or one more, their number."""
        return None

    @property
    def table(self) -> Table | None:
        """With None, the stencil works out each run where it needs it."""
        return None

    @property
    def weight_count(self) -> Index:
        return 0

    def run(self, k: KernelBuilder, output: Index) -> Run:
        raise NotImplementedError

    def tabulate(self, k: KernelBuilder, table: Table, weights: View | None) -> None:
        for output in k.range(self.name, self.outputs):
            run = self.run(k, output)
            table.set(k, output, first=run.first, count=run.count)

    def reach(self, length: Index) -> Index:
        """A bound on the inputs that `length` neighbours read, from the first one's `start`."""
        raise NotImplementedError

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        """About the longest run at these sizes. It rises with inputs, and falls with outputs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Adaptive(Reads):
    """Inputs and outputs divide the same length evenly, and an output reads those it overlaps."""

    def backward(self) -> "Adaptive":
        return Adaptive(self.name, self.outputs, self.inputs)

    @property
    def fixed_count(self) -> int | None:
        inputs, outputs = self.inputs, self.outputs
        if inputs == 1:
            return 1
        if not isinstance(inputs, int) or not isinstance(outputs, int):
            return None
        longest = (inputs - math.gcd(inputs, outputs) - 1) // outputs + 2
        return longest if longest == ceil_div(inputs, outputs) else None

    @property
    def table(self) -> Table | None:
        """Only a division by a run-time value is slow."""
        if isinstance(self.outputs, int) or self.inputs == 1:
            return None
        return Table.of(self.name, self.outputs)

    def run(self, k: KernelBuilder, output: Index) -> Run:
        if self.inputs == 1:
            return Run(0, 1, 0, 0)
        first = output * self.inputs // self.outputs
        return Run(first, ceil_div((output + 1) * self.inputs, self.outputs) - first, 0, first)

    def reach(self, length: Index) -> Index:
        overhang = minimum(self.inputs % self.outputs, 1)
        return ceil_div(length * self.inputs, self.outputs) + overhang

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        return ceil_div(inputs, outputs)


@dataclass(frozen=True)
class Whole(Reads):
    """One output reads every input or, for a gradient, the reverse. Labels are as in a `Window`."""

    place_value: Index

    def backward(self) -> "Whole":
        return Whole(self.name, self.outputs, self.inputs, self.place_value)

    @property
    def label_step(self) -> Index:
        return self.place_value

    @property
    def fixed_count(self) -> int | None:
        return self.inputs if isinstance(self.inputs, int) else None

    def run(self, k: KernelBuilder, output: Index) -> Run:
        return Run(0, self.inputs, output * self.place_value, 0)

    def reach(self, length: Index) -> Index:
        return self.inputs

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        return inputs


def real(k: KernelBuilder, index: Index) -> Value:
    """An index as an f64."""
    return k.integer(index).cast("sitofp", "double")


def store_number(k: KernelBuilder, cell: View, number: Value) -> None:
    k.emit(f"store {narrow(number, cell.dtype)}, {k.locate(cell)[0]}")
