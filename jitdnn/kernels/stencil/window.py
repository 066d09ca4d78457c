"""One spatial axis of a pooling, and what each direction reads along it."""

import math
from dataclasses import dataclass, replace
from typing import cast

from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.kernels.stencil.reads import Reads, Run


@dataclass(frozen=True)
class Window(Reads):
    """Output o covers input `o * stride + tap * dilation - padding`, and reads the real ones.

    A tap's label is `tap * place_value`, so the labels along all axes add up to its row-major
    number.
    """

    taps: int
    stride: int
    dilation: int
    padding: int
    place_value: Index

    def backward(self) -> "Covering":
        return Covering(self.name, self.outputs, self.inputs, self)

    def over_padding(self) -> "Window":
        """The same windows, with the padding at both ends counted as inputs."""
        return replace(self, inputs=self.inputs + 2 * self.padding, padding=0)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def step(self) -> int:
        return self.dilation

    @property
    def label_step(self) -> Index:
        return self.place_value

    @property
    def fixed_count(self) -> int | None:
        spare = self.inputs - self.reach(self.outputs)
        return self.taps if self.padding == 0 and isinstance(spare, int) and spare >= 0 else None

    def has_empty_window(self) -> bool:
        """Whether some output reads only padding. The sizes must be known."""
        outputs = cast(int, self.outputs)
        suspects = [0, outputs - 1] if outputs else []
        if self.dilation > self.inputs:
            # A window may step over the whole input. That repeats with the period of the dilation.
            suspects += range(min(outputs, self.dilation, self.padding + 1))
        return any(self._run(output).count == 0 for output in suspects)

    def run(self, k: KernelBuilder, output: Index) -> Run:
        return self._run(output)

    def _run(self, output: Index) -> Run:
        start = output * self.stride - self.padding
        low = self._taps_before(-start) if self.padding else 0
        high = self._taps_before(self.inputs - start)
        return Run(start + low * self.dilation, high - low, low * self.place_value, start)

    def _taps_before(self, distance: Index) -> Index:
        return ceil_div(clamp(distance, 0, self.span), self.dilation)

    def reach(self, length: Index) -> Index:
        return (length - 1) * self.stride + self.span

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        return minimum(self.taps, ceil_div(inputs, self.dilation))


@dataclass(frozen=True)
class Covering(Reads):
    """For a gradient: the windows that cover each pixel, with the label of the tap that does."""

    window: Window

    @property
    def _common(self) -> int:
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def step(self) -> int:
        return self.window.dilation // self._common

    @property
    def label_step(self) -> Index:
        return -self.window.stride // self._common * self.window.place_value

    @property
    def fixed_count(self) -> int | None:
        w = self.window
        spare = w.reach(w.outputs) - w.padding - w.inputs
        is_covered = isinstance(spare, int) and spare >= 0 and w.outputs != 0
        are_side_by_side = w.span == w.taps and (w.stride == w.taps or w.outputs == 1)
        return 1 if is_covered and are_side_by_side else None

    @property
    def sure_taps(self) -> int | None:
        return 0 if self.window.span <= self.window.stride else None

    def run(self, k: KernelBuilder, output: Index) -> Run:
        w, common, step = self.window, self._common, self.step
        padded = output + w.padding
        if w.taps == w.span == w.stride:
            only = padded // w.stride
            return Run(only, only < w.outputs, padded % w.stride * w.place_value, only)
        low = maximum(padded + w.stride - w.span, 0) // w.stride
        stop = minimum(padded // w.stride + 1, w.outputs)
        # Solves o * stride = padded, modulo the dilation.
        solution = padded // common % step * pow(w.stride // common, -1, step)
        first = low + (solution + low * (step - 1)) % step
        count = ceil_div(maximum(stop - first, 0), step) * (padded % common < 1)
        tap = padded - first * w.stride
        if w.dilation > 1:
            tap = maximum(tap, 0) // w.dilation
        return Run(first, count, tap * w.place_value, low)

    def reach(self, length: Index) -> Index:
        return ceil_div(length + self.window.span - 1, self.window.stride)

    def most_taps(self, inputs: Index, outputs: Index) -> Index:
        return minimum(inputs, ceil_div(self.window.taps * self._common, self.window.stride))
