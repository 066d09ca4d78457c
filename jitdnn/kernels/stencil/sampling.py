"""One spatial axis of a resampling, and what each direction reads along it."""

from __future__ import annotations

import ctypes
import math
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.kernels.stencil.reads import Reads, Run, Table, real, store_number

# Rounding to f32 changes the distance between two places by less than the length over this.
_F32_PARTS = 1 << 21


class Sample(NamedTuple):
    """An output reads `count` inputs from `first` on. With no weights, it is a copy of one."""

    first: Index
    count: Index  # type: ignore[assignment]
    weights: tuple[Value, ...] = ()


def bits_of(spacing: float) -> int:
    """An f64 as an integer, which can be a run-time value."""
    return int.from_bytes(struct.pack("<d", spacing), "little")


@dataclass(frozen=True)
class Sampling(Reads):
    # The bits of the distance between outputs, which is from inputs / (outputs + 1) to
    # inputs / outputs. With None it is exactly the latter.
    spacing: Index | None

    def backward(self) -> Readers:
        return Readers(self.name, self.outputs, self.inputs, self)

    @property
    def taps(self) -> int:
        raise NotImplementedError

    @property
    def lengths(self) -> tuple[Index, Index]:
        """So many inputs span at least so many steps between outputs, and at most one more."""
        return self.inputs, self.outputs

    @property
    def fixed_readers(self) -> int | None:
        """The number of outputs that read an input, if it is known to be the same for all."""
        raise NotImplementedError

    def sample(self, k: KernelBuilder, output: Index) -> Sample:
        raise NotImplementedError

    @property
    def repeats(self) -> int | None:
        """If each input is simply copied to so many outputs, their number. That needs no table."""
        return None if self.weight_count != 0 else self.fixed_readers

    @property
    def table(self) -> Table | None:
        return None if self.repeats else Table.of(self.name, self.outputs)

    def run(self, k: KernelBuilder, output: Index) -> Run:
        assert self.repeats
        return Run(output // self.repeats, 1, 0, output // self.repeats)

    def tabulate(self, k: KernelBuilder, table: Table, weights: View | None) -> None:
        for output in k.range(self.name, self.outputs):
            sample = self.sample(k, output)
            table.set(k, output, first=sample.first)
            if weights:
                table.set(k, output, count=sample.count, label=2 * output)
                for tap, weight in enumerate(sample.weights):
                    store_number(k, weights.at(label=2 * output + tap), weight)

    def reach(self, length: Index) -> Index:
        return _steps_within(length - 1, *self.lengths) + self.taps

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        return self.taps

    @property
    def _even_sizes(self) -> tuple[int, int] | None:
        """The inputs and outputs, if they are known, the spacing is their ratio, and they are few
        enough for rounding to move no output past the edge of an input."""
        inputs, outputs = self.inputs, self.outputs
        if not isinstance(inputs, int) or not isinstance(outputs, int):
            return None
        is_ratio = self.spacing in (None, bits_of(inputs / outputs))
        return (inputs, outputs) if is_ratio and max(inputs, outputs) < _F32_PARTS else None


@dataclass(frozen=True)
class Nearest(Sampling):
    # Whether a pixel is sampled at its centre, or at its corner.
    is_centred: bool

    @property
    def taps(self) -> int:
        return 1

    @property
    def fixed_count(self) -> int:
        return 1

    @property
    def fixed_readers(self) -> int | None:
        if self._even_sizes is None:
            return None
        inputs, outputs = self._even_sizes
        # A corner lies on the edge of an input, so there the spacing must not round down.
        is_exact = self.is_centred or ctypes.c_float(inputs / outputs).value * outputs >= inputs
        return outputs // inputs if outputs % inputs == 0 and is_exact else None

    def sample(self, k: KernelBuilder, output: Index) -> Sample:
        halves = 2 * output + 1 if self.is_centred else 2 * output
        if self.spacing is None:
            return Sample(halves * self.inputs // (2 * self.outputs), 1)
        # PyTorch finds the places in f32, which decides the ties.
        spacing = k.integer(self.spacing).cast("bitcast", "double").cast("fptrunc", "float")
        place = real(k, halves) * (spacing.cast("fpext", "double") * 0.5)
        first = k.index("place", place.cast("fptrunc", "float").cast("fptosi", "i64"))
        return Sample(minimum(first, self.inputs - 1), 1)


@dataclass(frozen=True)
class Linear(Sampling):
    """An input of weight 0 is not read, so that its infinity makes no NaN."""

    aligns_corners: bool

    @property
    def taps(self) -> int:
        return 2

    @property
    def sure_taps(self) -> int:
        return 1

    @property
    def weight_count(self) -> Index:
        return 2 * self.outputs

    @property
    def lengths(self) -> tuple[Index, Index]:
        if self.aligns_corners:
            return maximum(self.inputs - 1, 1), maximum(self.outputs - 1, 1)
        return self.inputs, self.outputs

    @property
    def fixed_count(self) -> int | None:
        if self.inputs in (1, self.outputs):
            return 1
        if self._even_sizes is None or self.aligns_corners:
            return None
        # An output lies on an input only if the sizes are in the ratio of two odd numbers.
        inputs, outputs = self._even_sizes
        is_between = (inputs + outputs) // math.gcd(inputs, outputs) % 2 == 1
        return 2 if inputs > outputs and is_between else None

    @property
    def fixed_readers(self) -> int | None:
        count = self.fixed_count
        return 1 if count and self.inputs == count * self.outputs else None

    def sample(self, k: KernelBuilder, output: Index) -> Sample:
        inputs, outputs = self.inputs, self.outputs
        if self.aligns_corners:
            return _between(k, output * (inputs - 1), maximum(outputs - 1, 1))
        if self.spacing is None:
            unit = 2 * outputs
            place = clamp((2 * output + 1) * inputs - outputs, 0, (inputs - 1) * unit)
            return _between(k, place, unit)
        # An axis that keeps its size is copied, whatever its scale factor.
        is_resized = k.integer(maximum(inputs - outputs, outputs - inputs)) > 0
        spacing = k.integer(self.spacing).cast("bitcast", "double").where(is_resized, 1)
        at, last = (real(k, output) + 0.5) * spacing - 0.5, real(k, inputs - 1)
        at = at.where(at > 0, 0)
        at = at.where(at < last, last)
        first = k.index("place", at.cast("fptosi", "i64"))
        rest = at - real(k, first)
        count = k.index("count", k.integer(2).where(rest > 0, 1))
        return Sample(first, count, (1 - rest, rest))


@dataclass(frozen=True)
class Readers(Reads):
    """For a gradient: the outputs of a sampling that read each input. They are neighbours.

    Each of those has a weight for an even input and one for an odd input, in two rows.
    """

    sampling: Sampling

    @property
    def fixed_count(self) -> int | None:
        return self.sampling.fixed_readers

    @property
    def table(self) -> Table | None:
        return None if self.sampling.repeats else Table.of(self.name, self.outputs + 1)

    def run(self, k: KernelBuilder, output: Index) -> Run:
        count = self.sampling.repeats
        assert count
        return Run(output * count, count, 0, output * count)

    @property
    def weight_count(self) -> Index:
        return self.sampling.weight_count

    def tabulate(self, k: KernelBuilder, table: Table, weights: View | None) -> None:
        """Each reader marks where its run starts and stops, and a scan carries the marks on."""
        for pixel in k.range(self.name, self.outputs):
            table.set(k, pixel, first=0, count=0)
        for reader in k.range(self.name, self.inputs):
            sample = self.sampling.sample(k, reader)
            table.set(k, sample.first, count=reader + 1)
            table.set(k, sample.first + sample.count, first=reader + 1)
            for tap, weight in enumerate(sample.weights):
                assert weights
                store_number(k, weights.at(label=self._row(sample.first + tap) + reader), weight)
        latest = {column: k.variable(k.integer(0)) for column in ("first", "count")}
        for pixel in k.range(self.name, self.outputs):
            marks = []
            for column, variable in latest.items():
                marks.append(maximum(k.index(column, variable.get()), table.get(k, pixel, column)))
                variable.set(k.integer(marks[-1]))
            stopped, started = marks
            table.set(k, pixel, first=stopped, count=started - stopped)
            if weights:
                table.set(k, pixel, label=self._row(pixel) + stopped)

    def _row(self, pixel: Index) -> Index:
        return pixel % 2 * self.inputs

    def reach(self, length: Index) -> Index:
        pixels, readers = self.sampling.lengths
        return _steps_within(length + self.sampling.taps - 1, readers + 1, pixels)

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        pixels, readers = replace(self.sampling, inputs=outputs, outputs=inputs).lengths
        return minimum(inputs, ceil_div(self.sampling.taps * readers, pixels))


def _between(k: KernelBuilder, place: Index, unit: Index) -> Sample:
    """For an output that lies at `place / unit`."""
    rest, whole = place % unit, real(k, unit)
    weights = real(k, unit - rest) / whole, real(k, rest) / whole
    return Sample(place // unit, 1 + minimum(rest, 1), weights)


def _steps_within(length: Index, steps: Index, whole: Index) -> Index:
    """If `whole` has `steps` steps: the most that begin in a stretch of `length`, ends included."""
    return (length * steps + steps * whole // _F32_PARTS) // whole + 1
