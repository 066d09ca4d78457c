"""A convolution as its planners see it, and what they both need to know about it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index
from jitdnn.codegen.tiling import Blocks, Tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.schedule import Schedule

# Where groups lie side by side, a task takes enough of them to read this many channels in a row.
_CHANNEL_RUN = 256
# With groups along the vectors every product needs a load, so a wider tile would gain nothing.
GROUP_VECTORS = 2

FORM_CONSTRAINT = "forms follow from the groups, the rank and the layouts"


class Form(NamedTuple):
    """A way to vectorise a convolution."""

    # The axis along the vectors: output, group or pixel.
    lanes: str
    # Whether a register tile may run on from one row of the image into the next.
    spans_rows: bool

    def name(self, copies: bool = True) -> str:
        return f"{self.lanes}s{'_across_rows' * self.spans_rows}{'_in_place' * (not copies)}"


@dataclass(frozen=True)
class Layer:
    """Data flows from `src` to `dst`, whichever tensors those are to the user.

    `src` has the axes batch, group, input and one for each window; `dst` has output for input; and
    the weights have group, output, input and each window's taps.
    """

    windows: tuple[Window, ...]
    src: View
    weights: View
    dst: View
    # Backward weights has the gradient of a bias, and the other directions an epilogue.
    bias: View | None
    then: Epilogue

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
        """Space for so many partial gradients of the weights."""
        return scratch("weight_parts", self.sum_type, {"part": count, **self.weight_sizes}, panel)

    def has_far_data(self, schedule: Schedule) -> bool:
        """Whether src and dst are so large that prefetching them repays its instructions."""
        return schedule.overflows_l2(self.src, self.dst, times=12)

    def vector_axes(self) -> list[str]:
        return ["output", "pixel", *["group"] * (self.groups > 1)]

    def forms(self) -> Iterator[Form]:
        for lanes in self.vector_axes():
            yield Form(lanes, spans_rows=False)
            if lanes != "pixel" or len(self.windows) > 1:
                yield Form(lanes, spans_rows=True)

    def separate_lines(self, form: Form) -> list[str]:
        """The axes whose taps need lines of their own for vectors of pixels to be contiguous."""
        if form.lanes != "pixel":
            return []
        width = self.windows[-1]
        if not form.spans_rows:
            return [width.name] * (width.step > 1)
        return [width.name, *(w.name for w in self.windows[-2:-1] if w.step > 1)]

    def group_blocks(self, form: Form, tile: int) -> Blocks:
        """Tiles of groups if they lie along the vectors, and otherwise single groups, in blocks."""
        cut = tiles(self.groups, tile if form.lanes == "group" else 1)
        channels = max(self.inputs, self.outputs) * cut.size
        side_by_side = any(
            view["group"].step in (1, size) and not view["group"].blocks
            for view, size in ((self.src, self.inputs), (self.dst, self.outputs))
        )
        run = _CHANNEL_RUN if form.lanes == "group" else _CHANNEL_RUN // 4
        return at_most(cut, run // channels * cut.size if side_by_side else 1)

    def patch_cycles(self, form: Form, along: str, width: int, row: int) -> float:
        """Per element, to fill a patch whose contiguous axis is `along` for `row` outputs."""
        cycles = self.copy_cycles(self.src, along, width)
        if form.lanes != "pixel":
            return cycles
        # Each row ends in part of a vector, which is dearer if only the kernel knows how much.
        return cycles * self.windows[-1].step + (24 if self.separate_lines(form) else 6) / row

    def copy_cycles(self, view: View, along: str, width: int) -> float:
        """Per element, between the view and scratch in which the axis `along` is contiguous."""
        finest, spatial = (view.by_stride() or [along])[-1], [w.name for w in self.windows]
        if finest == along or not {finest, along} & {"group", *spatial}:
            return 3 / width
        channels = self.groups * (self.inputs if view is self.src else self.outputs)
        return 8 / min(channels, width)


def at_most(cut: Tiles, length: int) -> Blocks:
    """A constant axis in near-equal blocks, of at most `length` or else of one tile."""
    return cut.in_blocks(-(-cast(int, cut.count) // max(1, length // cut.size)))


def longest(blocks: Blocks) -> int:
    return min(cast(int, blocks.tiles.extent), cast(int, blocks.longest))
