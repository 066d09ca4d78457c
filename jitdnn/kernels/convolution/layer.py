"""A convolution as its planners see it."""

from dataclasses import dataclass
from typing import cast

from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.zero_points import ZeroPoint

# With groups along the vectors every product needs a load, so a wider tile would gain nothing.
GROUP_VECTORS = 2


@dataclass(frozen=True)
class Layer:
    """Data flows from `src` to `dst`, whichever tensors those are to the user.

    `src` has the axes batch, group, input and one for each window, where input means the input
    channels of one group. `dst` has output in place of input. The weights have group, output, input
    and each window's taps.
    """

    windows: tuple[Window, ...]
    src: View
    weights: View
    dst: View
    # The gradient of the weights may come with that of a bias. Data has an epilogue instead.
    bias: View | None
    then: Epilogue
    # That of src, which its padding then holds too.
    zero_point: ZeroPoint | None = None

    @property
    def names(self) -> list[str]:
        return [view.buffer.name for view in (self.src, self.weights, self.dst)]

    @property
    def skips_padding(self) -> bool:
        """Whether a tap that reads only padding may be left out."""
        return self.zero_point is None

    @property
    def sum_type(self) -> data_type:
        return sum_type(self.src.dtype)

    @property
    def groups(self) -> int:
        return cast(int, self.weights["group"].size)

    @property
    def inputs(self) -> int:
        return cast(int, self.weights["input"].size)

    @property
    def outputs(self) -> int:
        return cast(int, self.weights["output"].size)

    @property
    def taps(self) -> dict[str, int]:
        return {w.tap: w.taps for w in self.windows}

    @property
    def weight_sizes(self) -> dict[str, Index]:
        """In the order that packed weights have."""
        return {name: self.weights[name].size for name in ("group", "output", *self.taps, "input")}

    def weight_parts(self, count: Index, panel: tuple[str, int] | None) -> View:
        """Scratch for so many partial gradients of the weights."""
        return scratch("weight_parts", self.sum_type, {"part": count, **self.weight_sizes}, panel)

    def bias_parts(self, count: Index) -> View | None:
        """The same for the bias, or the bias itself if sums can build up in it."""
        if not self.bias or (count == 1 and self.bias.dtype is self.sum_type):
            return self.bias
        return scratch("bias_parts", self.sum_type, {"part": count, **self.bias.sizes})

    def sum_parts(self, schedule: Schedule, weights: View, bias: View | None) -> None:
        """Adds up what a step wrote for the weights and the bias, if that was scratch."""
        for parts, total in (weights, self.weights), (bias, self.bias):
            if parts and parts is not total:
                schedule.sum(parts, total)

    def vector_axes(self) -> list[str]:
        """The axes that may lie along the vectors."""
        return ["output", "pixel", "group"] if self.groups > 1 else ["output", "pixel"]
