"""The ways to vectorise a direct convolution, and what its two planners share about each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from jitdnn.codegen.elements import Element, operand_type
from jitdnn.codegen.index import Index, product
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.kernels import costs
from jitdnn.kernels.blocks import at_most, longest
from jitdnn.kernels.convolution.blocking import PixelBlocks
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.schedule import Schedule

FORM_CONSTRAINT = "forms follow from the groups, the rank and the layouts"
# It ends the name of a form that reads the source with no patch.
IN_PLACE = "_in_place"
# Where groups lie side by side, a task takes enough of them to read this many channels in a row.
_CHANNEL_RUN = 256


class Form(NamedTuple):
    # The axis along the vectors: output, group or pixel.
    vector_axis: str
    # Whether a register tile may run on from one row of the image into the next.
    spans_rows: bool

    @property
    def name(self) -> str:
        return f"{self.vector_axis}s_across_rows" if self.spans_rows else f"{self.vector_axis}s"


def forms(layer: Layer) -> Iterator[Form]:
    for axis in layer.vector_axes():
        yield Form(axis, spans_rows=False)
        if axis != "pixel" or len(layer.windows) > 1:
            yield Form(axis, spans_rows=True)


class Candidate:
    """A layer in one form, which a subclass cuts into blocks and estimates on a trial schedule."""

    # A subclass sets the largest blocks that a task may have, and the patch's contiguous axis.
    groups: Blocks
    inputs: Blocks
    outputs: Blocks
    blocks: PixelBlocks
    patch_axis: str

    def __init__(self, schedule: Schedule, layer: Layer, form: Form, has_patch: bool) -> None:
        self.schedule, self.target = schedule.trial(), schedule.target
        self.layer, self.windows = layer, layer.windows
        self.vector_axis, self.spans_rows = form
        self.lanes = self.target.lanes(layer.sum_type)
        self.row = layer.windows[-1]
        # Vectors of pixels lie along the rows of the image.
        self.along = self.row.name if self.vector_axis == "pixel" else self.vector_axis
        self.has_patch = has_patch
        # Whether the window slides along vectors of groups, as they lie in the source.
        self.slides = self.along == "group" and not has_patch
        self.pixels = layer.src["batch"].size * product(w.positions for w in self.windows)
        # Prefetching repays its instructions only for data that is far larger than L2.
        self.has_large_data = schedule.overflows_l2(layer.src, layer.dst, times=12)

    def channels(self, *names: str) -> dict[str, int]:
        """The most that a task has of each of these axes: group, input or output."""
        blocks = {"group": self.groups, "input": self.inputs, "output": self.outputs}
        return {name: longest(blocks[name]) for name in names}

    @property
    def unfolded(self) -> list[str]:
        """The axes along which a patch must be unfolded, for vectors of pixels to be contiguous."""
        if self.vector_axis != "pixel":
            return []
        if not self.spans_rows:
            return [self.row.name] if self.row.step > 1 else []
        height = self.windows[-2]
        return [self.row.name, height.name] if height.step > 1 else [self.row.name]

    def unfolding(self, block: Mapping[str, int]) -> tuple[str, ...]:
        """Those axes, and any along which unfolding makes this block's patch shorter."""
        return tuple(
            w.name
            for w in self.windows
            if w.name in self.unfolded or w.used_shifts * block[w.name] < w.reach(block[w.name])
        )

    def patch_sizes(self, block: Mapping[str, Index], unfolded: Sequence[str]) -> dict[str, Index]:
        shifts: dict[str, Index] = {}
        positions = {"batch": block["batch"]}
        for w in self.windows:
            positions[w.name] = w.reach(block[w.name])
            if w.name in unfolded:
                shifts[w.tap], positions[w.name] = w.used_shifts, block[w.name]
        return shifts | positions

    def patch_pixels(self, block: Mapping[str, int]) -> int:
        return cast(int, product(self.patch_sizes(block, self.unfolding(block)).values()))

    def patch(self, channels: Mapping[str, int], unfolded: Sequence[str]) -> Patch:
        src, pixels = self.layer.src, self.patch_sizes(self.blocks.longest, unfolded)
        name, dtype = f"patch_{src.buffer.name}", operand_type(src.dtype)
        return Patch(self.windows, block_scratch(name, dtype, pixels, channels, self.patch_axis))

    def group_blocks(self, tile: int) -> Blocks:
        """Blocks of tiles of groups if those lie along the vectors, and else of single groups."""
        layer, is_vector = self.layer, self.vector_axis == "group"
        axis = tiles(layer.groups, tile if is_vector else 1)
        side_by_side = any(
            view["group"].step in (1, size) and not view["group"].blocks
            for view, size in ((layer.src, layer.inputs), (layer.dst, layer.outputs))
        )
        run = _CHANNEL_RUN if is_vector else _CHANNEL_RUN // 4
        return at_most(axis, run // max(layer.inputs, layer.outputs) if side_by_side else 1)

    def patch_cycles(self, row_length: int) -> float:
        """Filling all the patches, which each block of outputs does anew."""
        layer, block = self.layer, self.blocks.largest
        growth = self.patch_pixels(block) / math.prod(block.values())
        elements = self.pixels * layer.groups * layer.inputs * self.outputs.count
        cycles = self.copy_cycles(layer.src, self.patch_axis)
        if self.vector_axis == "pixel":
            row_end = costs.RUN_TIME_ROW_END if self.unfolded else costs.ROW_END
            cycles = cycles * self.row.step + row_end.cycles(self.target) / row_length
        if any(w.reads_padding for w in self.windows):
            cycles += costs.CLEAR.cycles(self.target) / self.lanes
        return self.schedule.value(elements) * growth * cycles

    def copy_cycles(self, view: View, contiguous: str) -> float:
        """Copying one element between src or dst and scratch that has this `contiguous` axis."""
        layer, finest = self.layer, (view.by_stride() or [contiguous])[-1]
        if finest == contiguous or {finest, contiguous} <= {"batch", "input", "output"}:
            return costs.COPY.cycles(self.target) / self.lanes
        channels = layer.groups * (layer.inputs if view is layer.src else layer.outputs)
        return costs.transposing_cycles(self.target, channels, self.lanes)


def block_scratch(
    name: str, dtype: Element, pixels: Mapping[str, Index], channels: Mapping[str, int], finest: str
) -> View:
    """A worker's scratch for a block, in which the axis `finest` is contiguous."""
    if finest not in channels:
        return scratch(name, dtype, {**channels, **pixels}, per_worker=True)
    others = {axis: size for axis, size in channels.items() if axis != finest}
    return scratch(name, dtype, {**pixels, **others, finest: channels[finest]}, per_worker=True)
