"""One spatial axis of a convolution: which inputs and which taps make each output."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum
from jitdnn.codegen.tiling import Span


@dataclass(frozen=True)
class Taps:
    """The taps that reach one phase: `count` of them, from `line` upwards and from `weight` on."""

    count: Index
    line: Index
    weight: Index


@dataclass(frozen=True)
class Window:
    """A convolution reads input `o * stride + tap * dilation - padding` for its output `o`.

    If `transposed`, data flows the other way. Outputs that are equal modulo the stride then form a
    *phase*, which is a convolution of stride 1 over its own share of the taps, so no inserted zero
    is ever multiplied. Either way, output `j * phases + phase` reads some of the inputs

        j * step + lowest + line * grain,  for line in range(lines).
    """

    name: str
    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int
    transposed: bool = False

    def transpose(self) -> Window:
        return replace(self, inputs=self.outputs, outputs=self.inputs, transposed=True)

    @property
    def tap(self) -> str:
        """The name of the axis of taps. `name` is that of j."""
        return f"{self.name}_tap"

    @property
    def phase(self) -> str:
        return f"{self.name}_phase"

    @property
    def phases(self) -> int:
        return min(self.stride, self.outputs) if self.transposed else 1

    @property
    def positions(self) -> int:
        """How many values j takes."""
        return -(-self.outputs // self.phases)

    @property
    def step(self) -> int:
        return 1 if self.transposed else self.stride

    @property
    def lowest(self) -> int:
        if not self.transposed:
            return -self.padding
        return -(((self.taps - 1) * self.dilation - self.padding) // self.stride)

    @property
    def grain(self) -> int:
        return 1 if self.transposed and self.stride > 1 else self.dilation

    @property
    def lines(self) -> int:
        if not self.transposed or self.stride == 1:
            return self.taps
        return max(1, (self.stride - 1 + self.padding) // self.stride - self.lowest + 1)

    @property
    def used_lines(self) -> int:
        """Fewer than `lines` if a stride and a dilation leave some that no tap reads."""
        return min(self.lines, self.taps)

    def used_line(self, number: Index) -> Index:
        """Which line that is. If some are unused, the used ones go by the number of their tap."""
        if self.used_lines == self.lines:
            return number
        distance = self.padding - number * self.dilation - self.lowest * self.stride
        return ceil_div(distance, self.stride)

    @property
    def line_step(self) -> int:
        """From one tap of a phase to the next, in lines."""
        return self.dilation // self.grain // (self._common if self.transposed else 1)

    @property
    def weight_step(self) -> int:
        """From one tap of a phase to the next, in weights."""
        return -self.stride // self._common if self.transposed else 1

    @property
    def most_taps(self) -> int:
        """The taps of the phase that has most."""
        return -(-self.taps // abs(self.weight_step))

    @property
    def overhangs(self) -> bool:
        """Whether any output reads padding."""
        return self.lowest < 0 or bool(self.lowest + self.reach(self.positions) > self.inputs)

    def reach(self, positions: Index) -> Index:
        """The length of the stretch of input that so many positions read from."""
        return (positions - 1) * self.step + (self.lines - 1) * self.grain + 1

    def taps_of(self, phase: Index) -> Taps:
        if not self.transposed:
            return Taps(self.taps, 0, 0)
        # Solves tap * dilation = phase + padding, modulo the stride.
        period, target = -self.weight_step, phase + self.padding
        inverse = pow(self.dilation // self._common, -1, period)
        first = target // self._common % period * inverse % period
        count = self.taps // period + (first < self.taps % period if self.taps % period else 0)
        last = first + (count - 1) * period
        distance = target - last * self.dilation - self.lowest * self.stride
        line = distance // (self.stride * self.grain)
        return Taps(count * (target % self._common < 1), line, last)

    def inside(self, first: Index, step: int, count: Index, last: Index | None = None) -> Span:
        """Which of `count` steps lead to a real input, from any start in `first` to `last`."""
        if not self.overhangs:
            return Span(0, count)
        highest = first if last is None else last
        low = minimum(ceil_div(maximum(-highest, 0), step), count)
        high = clamp(ceil_div(maximum(self.inputs - first, 0), step), low, count)
        return Span(low, high - low)

    def interior(self, block: Span) -> Span:
        """The positions of a block, counted from its start, that read no padding."""
        first = block.start * self.step + self.lowest
        low = self.inside(first, self.step, block.size).start
        high = self.inside(first + self.reach(1) - 1, self.step, block.size).stop
        return Span(low, maximum(high - low, 0))

    @property
    def _common(self) -> int:
        return math.gcd(self.stride, self.dilation)
