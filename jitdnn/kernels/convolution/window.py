"""One spatial axis of a convolution: which inputs and which taps make each output."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from jitdnn.codegen.index import Index, ceil_div, clamp, greatest, maximum, minimum
from jitdnn.codegen.tiling import Span


@dataclass(frozen=True)
class Taps:
    """The `count` taps of one subgrid, with the shift and the weight of the first."""

    count: Index
    shift: Index
    weight: Index


@dataclass(frozen=True)
class Window:
    """A convolution reads input `o * stride + tap * dilation - padding` for its output `o`.

    If `transposed`, data flows the other way. Outputs that are equal modulo the stride then form a
    *subgrid*, such as the even and the odd ones for a stride of 2. Each subgrid is a convolution of
    stride 1 with its own share of the taps, so no inserted zero is ever multiplied.

    Either way, output `position * subgrids + subgrid` reads some of the inputs

        origin + position * step + shift * spacing,  for shift in range(shifts).

    If not transposed there is one subgrid, a position is an output, and a shift is a tap.
    """

    name: str
    inputs: Index
    outputs: Index
    taps: int
    stride: int
    dilation: int
    padding: int
    transposed: bool = False
    # Whether its loops must be those for a window that reads padding, even if it reads none.
    assumes_padding: bool = False

    def transpose(self) -> Window:
        return replace(self, inputs=self.outputs, outputs=self.inputs, transposed=True)

    @property
    def tap(self) -> str:
        """The name of the axis of taps, or in a patch of shifts. `name` is that of positions."""
        return f"{self.name}_tap"

    @property
    def subgrid(self) -> str:
        return f"{self.name}_subgrid"

    @property
    def subgrids(self) -> int:
        if not self.transposed:
            return 1
        return min(self.stride, self.outputs) if isinstance(self.outputs, int) else self.stride

    @property
    def positions(self) -> Index:
        return ceil_div(self.outputs, self.subgrids)

    @property
    def step(self) -> int:
        return 1 if self.transposed else self.stride

    @property
    def origin(self) -> int:
        if not self.transposed:
            return -self.padding
        return -(((self.taps - 1) * self.dilation - self.padding) // self.stride)

    @property
    def spacing(self) -> int:
        return 1 if self.transposed and self.stride > 1 else self.dilation

    @property
    def shifts(self) -> int:
        if not self.transposed or self.stride == 1:
            return self.taps
        return max(1, (self.stride - 1 + self.padding) // self.stride - self.origin + 1)

    @property
    def used_shifts(self) -> int:
        """Fewer than `shifts` if a stride and a dilation leave some that no tap reads."""
        return min(self.shifts, self.taps)

    def used_shift(self, number: Index) -> Index:
        """The used shift with this number. If some are unused, the rest are numbered by tap."""
        if self.used_shifts == self.shifts:
            return number
        distance = self.padding - number * self.dilation - self.origin * self.stride
        return ceil_div(distance, self.stride)

    @property
    def shift_step(self) -> int:
        """From one tap of a subgrid to the next, in shifts."""
        return self.dilation // self.spacing // (self._common if self.transposed else 1)

    @property
    def weight_step(self) -> int:
        """From one tap of a subgrid to the next, in weights."""
        return -self.stride // self._common if self.transposed else 1

    @property
    def most_taps(self) -> int:
        """How many taps the subgrid with the most has."""
        return math.ceil(self.taps / abs(self.weight_step))

    def new_shifts(self, count: Index) -> Span:
        """Those of so many shifts that read inputs which the position before does not."""
        new = min(self.shifts, self.step)
        return Span(count - new, new)

    @cached_property
    def reads_padding(self) -> bool:
        """For run-time sizes, whether it may."""
        overrun = greatest(self.origin + self.reach(self.positions) - self.inputs)
        return self.assumes_padding or self.origin < 0 or overrun is None or overrun > 0

    def first_input(self, position: Index) -> Index:
        return self.origin + position * self.step

    def reach(self, positions: Index) -> Index:
        """The length of the stretch of input that so many neighbouring positions read from."""
        return (positions - 1) * self.step + (self.shifts - 1) * self.spacing + 1

    def taps_of(self, subgrid: Index) -> Taps:
        if not self.transposed:
            return Taps(self.taps, 0, 0)
        # The taps are those for which tap * dilation = subgrid + padding, modulo the stride.
        period, target = -self.weight_step, subgrid + self.padding
        inverse = pow(self.dilation // self._common, -1, period)
        lowest = target // self._common % period * inverse % period
        # The subgrid is a run-time value, so these comparisons are run-time values of 0 or 1.
        count: Index = self.taps // period
        if self.taps % period:
            count += lowest < self.taps % period
        is_solvable = target % self._common < 1
        # The highest tap reads the lowest input, so it comes first.
        highest = lowest + (count - 1) * period
        distance = target - highest * self.dilation - self.origin * self.stride
        return Taps(count * is_solvable, distance // (self.stride * self.spacing), highest)

    def inside(self, first: Index, step: int, count: Index, last: Index | None = None) -> Span:
        """Which i in range(count) make `start + i * step` an input and not padding.

        The start is `first`, or with `last` it may be anywhere from `first` to `last`.
        """
        if not self.reads_padding:
            return Span(0, count)
        highest = first if last is None else last
        low = minimum(ceil_div(maximum(-highest, 0), step), count)
        high = clamp(ceil_div(maximum(self.inputs - first, 0), step), low, count)
        return Span(low, high - low)

    def interior(self, block: Span) -> Span:
        """The positions of a block, counted from its start, that read no padding."""
        first = self.first_input(block.start)
        low = self.inside(first, self.step, block.size).start
        high = self.inside(first + self.reach(1) - 1, self.step, block.size).stop
        return Span(low, maximum(high - low, 0))

    @property
    def _common(self) -> int:
        return math.gcd(self.stride, self.dilation)
