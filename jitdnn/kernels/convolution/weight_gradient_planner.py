"""Plans backward weights: works out each form, and keeps the cheapest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

from jitdnn.codegen.elements import widening_cost
from jitdnn.codegen.index import ceil_div, clamp, maximum, minimum
from jitdnn.codegen.kernel import points
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import even_size, even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.kernels.convolution.blocking import block_pixels
from jitdnn.kernels.convolution.layer import (
    FORM_CONSTRAINT,
    GROUP_VECTORS,
    Form,
    Layer,
    at_most,
    longest,
)
from jitdnn.kernels.convolution.patch import Patch, patch_sizes, pixel_space
from jitdnn.kernels.convolution.weight_gradient import WeightGradient
from jitdnn.kernels.register_tiles import (
    UNALIGNED_LOAD_CYCLES,
    most_rows,
    panel_vectors,
    step_cycles,
    unroll_for,
)
from jitdnn.kernels.schedule import SERVER_CORES, WANTED_TASKS, Schedule
from jitdnn.kernels.steps import SUM_CYCLES, Sum

# Steps in a tile's sum. Each may read a new cache line, which L1 must keep for the next tile.
_STEPS = 256
_FEWEST_CHANNELS, _MOST_CHANNELS = 16, 256
# With fewer inputs than this, a tile's rows run through the taps too, each with its own address.
_FEW_INPUTS, _MOST_ADDRESSES = 24, 9
_SHORTEST_PART = 1024
# A tile of dot products has this many outputs at most, and each ends by adding up its lanes.
_DOT_COLUMNS, _LANE_SUM_CYCLES = 4, 4


def plan_weight_gradient(schedule: Schedule, layer: Layer) -> None:
    forms = [form for form in layer.forms() if form.lanes == "pixel" or not form.spans_rows]
    candidates = {form.name(): _Candidate(schedule.trial(), layer, form) for form in forms}
    best = schedule.cheapest("form", candidates, FORM_CONSTRAINT)
    step = best.step()
    schedule.adopt(best.schedule)
    schedule.add(step, best.cycles)
    for parts, total in (step.weights, layer.weights), (step.bias, layer.bias):
        if parts and total and parts is not total:
            schedule.add(Sum(parts, total), schedule.elements(parts) * SUM_CYCLES)


class _Candidate:
    def __init__(self, schedule: Schedule, layer: Layer, form: Form) -> None:
        self.schedule, self.layer, self.form = schedule, layer, form
        target, self.is_dot = schedule.target, form.lanes == "pixel"
        self.width = target.lanes(layer.sum_type)
        self.room, self.depth = schedule.block_room(layer.sum_type, 1 / 2), schedule.depth(_STEPS)
        self.along = layer.windows[-1].name if self.is_dot else form.lanes

        self.reads_in_place = form.lanes == "group" and layer.src["group"].holds_vectors(self.width)

        # A tile's columns are outputs: single ones for dot products, or else vectors of them.
        self.columns, outputs = 1, tiles(layer.outputs, 1)
        if self.is_dot:
            self.columns = even_size(layer.outputs, _DOT_COLUMNS)
            outputs = even_tiles(layer.outputs, self.columns)
        elif form.lanes == "output":
            self.columns = min(panel_vectors(target), -(-layer.outputs // self.width))
            outputs = tiles(layer.outputs, self.columns * self.width)
        elif self.reads_in_place:
            self.columns = min(GROUP_VECTORS, -(-layer.groups // self.width))
        most, taps = most_rows(target, self.columns), math.prod(layer.taps.values())
        self.flat: tuple[str, ...]
        if self.reads_in_place:
            self.flat, self.row_count = (layer.windows[-1].tap,), layer.windows[-1].taps
            self.rows, inputs = even_size(self.row_count, most), tiles(layer.inputs, 1)
        elif layer.inputs < _FEW_INPUTS and layer.inputs % most:
            self.flat, self.row_count = (*layer.taps, "input"), layer.inputs * taps
            self.rows = even_size(self.row_count, min(most, _MOST_ADDRESSES))
            inputs = tiles(layer.inputs, layer.inputs)
        else:
            self.flat, self.row_count = ("input",), layer.inputs
            self.rows = even_size(layer.inputs, most)
            inputs = even_tiles(layer.inputs, self.rows)

        # A square block of weights, about as large as L2, needs the fewest copies of the data.
        self.groups = layer.group_blocks(form, self.columns * self.width)
        area = 2 * self.room // (taps * longest(self.groups))
        self.inputs = at_most(inputs, min(max(_FEWEST_CHANNELS, math.isqrt(area)), _MOST_CHANNELS))
        self.outputs = at_most(outputs, min(area // longest(self.inputs), _MOST_CHANNELS))
        self.blocks = block_pixels(schedule, layer.src["batch"].size, layer.windows, self._fits)
        self.positions = layer.src["batch"].size * math.prod(w.positions for w in layer.windows)

    def step(self) -> WeightGradient:
        layer, dtype, cut = self.layer, self.layer.sum_type, self.outputs.tiles
        # With fewer blocks of weights than a large server has cores, pixels are split too.
        blocks, tasks = points(self.blocks.grid), self.groups.count * self.inputs.count
        split = minimum(
            self.positions // _SHORTEST_PART, SERVER_CORES // (tasks * self.outputs.count)
        )
        split = maximum(1, minimum(split, blocks))
        parts = tiles(blocks, 1).in_blocks(split if self.schedule.value(split) > 1 else 1)
        wanted = ceil_div(WANTED_TASKS, parts.count * tasks)
        outputs = cut.in_blocks(clamp(wanted, self.outputs.count, cut.count))

        weights, bias, packed_weights = layer.weights, layer.bias, None
        has_vectors = self.is_dot or weights[self.form.lanes].holds_vectors(self.width)
        if parts.count != 1:
            weights = layer.weight_parts(parts.count, self.panel)
        elif weights["input"].blocks or not has_vectors or weights.dtype is not dtype:
            own = layer.weight_sizes | self._channels("group", "output", "input")
            packed_weights = scratch(f"packed_{weights.buffer.name}", dtype, own, self.panel, True)
        if bias and (parts.count != 1 or bias.dtype is not dtype):
            bias = scratch("bias_parts", dtype, {"part": parts.count, **bias.sizes})
        return WeightGradient(
            layer.src,
            weights,
            bias,
            layer.dst,
            Patch(layer.windows, None if self.reads_in_place else self._patch_space()),
            self.blocks.grid,
            parts,
            {"group": self.groups, "input": self.inputs, "output": outputs},
            self.flat,
            self.rows,
            self.along,
            unroll_for(self.schedule.target, dtype) if self.form.lanes == "output" else 1,
            self.schedule.prefetches(layer.has_far_data(self.schedule) and not self.reads_in_place),
            self.packed_dst,
            packed_weights,
        )

    @cached_property
    def cycles(self) -> float:
        layer, value, shape = self.layer, self.schedule.value, self.blocks.shapes[-1]
        height = self.row_count / -(-self.row_count // self.rows)
        pace = step_cycles(height, self.columns) / height
        if self.is_dot:
            run = math.prod(list(shape.values())[-1 - self.form.spans_rows :])
            pace = (pace + (1 + self.columns / height) * UNALIGNED_LOAD_CYCLES) / self.columns
            pace = pace * -(-run // self.width) / run + _LANE_SUM_CYCLES / math.prod(shape.values())
        else:
            size = layer.groups if self.form.lanes == "group" else layer.outputs
            pace *= -(-size // (self.columns * self.width)) / size
        growth = math.prod(self.patch_sizes.values()) / math.prod(self.blocks.longest.values())
        each = layer.patch_cycles(self.form, self.patch_lanes, self.width, [*shape.values()][-1])
        cycles = layer.inputs * layer.outputs * math.prod(layer.taps.values()) * pace
        if not self.reads_in_place:
            cycles += layer.inputs * growth * value(self.outputs.count) * each
        if self.packed_dst:
            each = layer.copy_cycles(layer.dst, self.along, self.width)
            cycles += layer.outputs * value(self.inputs.count) * each
        return cycles * value(self.positions) * layer.groups

    @property
    def panel(self) -> tuple[str, int] | None:
        return None if self.is_dot else (self.form.lanes, self.columns * self.width)

    @property
    def patch_lanes(self) -> str:
        """The patch's contiguous axis. For single elements any will do, so the source's."""
        if self.form.lanes != "output":
            return self.along
        finest, width = self.layer.src.by_stride()[-1:], self.layer.windows[-1]
        # With a stride, each of a tile's rows would use only a little of each cache line.
        is_sparse = width.step > 1 and self.layer.inputs >= _FEW_INPUTS
        return "input" if is_sparse or finest in (["input"], ["group"]) else width.name

    @cached_property
    def patch_sizes(self) -> dict[str, int]:
        layer = self.layer
        return patch_sizes(layer.windows, self.blocks.longest, layer.separate_lines(self.form))

    @cached_property
    def packed_dst(self) -> View | None:
        """Space for a block of dst, unless its vectors already lie close together."""
        dst, last = self.layer.dst, self.layer.windows[-1].name
        gap = 0 if self.is_dot or self.reads_in_place else abs(self.schedule.value(dst[last].step))
        is_ready = self.reads_in_place or not widening_cost(dst.dtype)
        if (
            is_ready
            and dst[self.along].holds_vectors(self.width)
            and gap <= 2 * self.columns * self.width
        ):
            return None
        sizes = self._channels("group", "output") | dict(self.blocks.longest)
        return scratch(
            f"packed_{dst.buffer.name}", self.layer.sum_type, sizes, self.panel, per_worker=True
        )

    def _patch_space(self) -> View:
        channels = self._channels("group", "input")
        line = CACHE_LINE // self.layer.sum_type.itemsize
        if self.patch_lanes == "input" and channels["input"] % (2 * line) == 0:
            # An odd number of lines between pixels keeps them out of each other's cache sets.
            channels["input"] += line
        lanes = self.patch_lanes if self.patch_lanes in channels else "pixel"
        return pixel_space(
            f"patch_{self.layer.src.buffer.name}",
            self.layer.sum_type,
            self.patch_sizes,
            channels,
            lanes,
        )

    def _channels(self, *names: str) -> dict[str, int]:
        cuts = {"group": self.groups, "input": self.inputs, "output": self.outputs}
        return {name: longest(cuts[name]) for name in names}

    def _fits(self, lengths: Mapping[str, int]) -> bool:
        patch = patch_sizes(self.layer.windows, lengths, self.layer.separate_lines(self.form))
        pixels, (groups, inputs, outputs) = (
            math.prod(lengths.values()),
            self._channels("group", "input", "output").values(),
        )
        elements = groups * (math.prod(patch.values()) * inputs + pixels * outputs)
        steps = self.depth * (1 if self.form.lanes == "output" else self.width)
        return elements <= self.room and pixels <= steps
