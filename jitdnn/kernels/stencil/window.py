"""One spatial axis of a pooling, and what each direction reads along it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.kernels.stencil.planner import Reads


@dataclass(frozen=True)
class Window:
    """Output o covers input `o * stride + tap * dilation - padding`. A tap's label is
    `tap * place_value`, so the labels along all axes add up to its row-major number."""

    name: str
    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int
    place_value: int

    def forward(self) -> Reads:
        """The real inputs of each output."""
        starts = np.arange(self.outputs) * self.stride - self.padding
        low, high = (
            np.clip(-((starts - edge) // self.dilation), 0, self.taps) for edge in (0, self.inputs)
        )
        first = np.where(high > low, starts + low * self.dilation, 0)
        return Reads(first, high - low, low * self.place_value, self.dilation, self.place_value)

    def backward(self) -> Reads:
        """The outputs that cover each input."""
        common = math.gcd(self.stride, self.dilation)
        step, padded = self.dilation // common, np.arange(self.inputs) + self.padding
        low = np.maximum(-(((self.taps - 1) * self.dilation - padded) // self.stride), 0)
        high = np.minimum(padded // self.stride, self.outputs - 1)
        # Solves o * stride = padded, modulo the dilation.
        solution = padded // common % step * pow(self.stride // common, -1, step)
        first = low + (solution - low) % step
        count = np.maximum((high - first) // step + 1, 0) * (padded % common == 0)
        label = (padded - first * self.stride) // self.dilation * self.place_value
        label_step = -self.stride // common * self.place_value
        return Reads(first * (count > 0), count, label * (count > 0), step, label_step)

    def padded_counts(self) -> NDArray[Any]:
        """The taps of each output that lie inside the padded input, if there is no dilation."""
        starts = np.arange(self.outputs) * self.stride
        return np.minimum(self.taps, self.inputs + 2 * self.padding - starts)
