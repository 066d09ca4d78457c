"""Plans forward and backward data: works out each form, and keeps the cheapest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from jitdnn.codegen.contract import can_accumulate
from jitdnn.codegen.elements import Element, operand_type, widening_cost
from jitdnn.codegen.index import ceil_div, clamp
from jitdnn.codegen.kernel import points
from jitdnn.codegen.tiling import Blocks, Span, can_cover, even_size, even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.kernels.convolution.blocking import block_pixels
from jitdnn.kernels.convolution.direct import DirectConvolution, split_phases
from jitdnn.kernels.convolution.layer import (
    FORM_CONSTRAINT,
    GROUP_VECTORS,
    Form,
    Layer,
    at_most,
    longest,
)
from jitdnn.kernels.convolution.patch import Patch, patch_sizes, pixel_space
from jitdnn.kernels.register_tiles import (
    UNALIGNED_LOAD_CYCLES,
    most_rows,
    panel_vectors,
    repays_widening,
    step_cycles,
    unroll_for,
)
from jitdnn.kernels.schedule import SERVER_CORES, WANTED_TASKS, Schedule
from jitdnn.kernels.words import in_words

# Terms summed at a time. Vectors of pixels take a cache line or two for each, which L1 must keep.
_TERMS = {"output": 1024, "group": 1024, "pixel": 256}
# Each pixel of a tile that runs through several rows needs an address register of its own.
_MOST_ADDRESSES = 8
# What a tile of pixels costs before and after its sums, and before each loop over inputs.
_TILE_CYCLES, _LOOP_CYCLES = 24, 3
# For each result that is interleaved with those of other phases.
_INTERLEAVE_CYCLES = 1.5
# A vector of groups shares no operand with its neighbours, so each product has a load of its own.
_GROUP_LOAD_CYCLES = 1 / 8
# The most vectors across a tile of pixels.
_MOST_PIXEL_VECTORS = 8
# The vectors of outputs that are assumed for a task, and for a block, before the tile is chosen.
_TASK_VECTORS, _BLOCK_VECTORS = 8, 4
# Blocks of inputs are multiples of this, so that vectors of any width stay whole.
_INPUT_GRAIN = 16


def plan_direct(schedule: Schedule, layer: Layer) -> None:
    terms = layer.inputs * math.prod(w.most_taps for w in layer.windows)
    src, weights = in_words(schedule, layer.src, layer.weights, "input", terms)
    layer = replace(layer, src=src, weights=weights)
    width = schedule.target.lanes(layer.sum_type)
    candidates = {
        form.name(copies): _Candidate(schedule.trial(), layer, form, copies)
        for form in layer.forms()
        for copies in _ways_to_read(layer, form, width)
    }
    best = schedule.cheapest("form", candidates, FORM_CONSTRAINT)
    step = best.step()
    schedule.adopt(best.schedule)
    if step.weights is not layer.weights:
        schedule.copy(layer.weights, step.weights)
    schedule.add(step, best.cycles)


def _ways_to_read(layer: Layer, form: Form, width: int) -> list[bool]:
    """True for copying patches, and False for reading the source in place."""
    inputs = layer.src["input"]
    if form.lanes == "group":
        is_readable = layer.src["group"].holds_vectors(width)
    else:
        is_readable = form.lanes == "output" and inputs.step == 1 and not inputs.blocks
    is_readable &= not widening_cost(layer.src.dtype)
    if is_readable and not any(w.overhangs for w in layer.windows):
        return [False]
    return [True, False] if is_readable and not form.spans_rows else [True]


class _Tile(NamedTuple):
    cycles_per_product: float
    pixels: int
    outputs: int


class _Candidate:
    def __init__(self, schedule: Schedule, layer: Layer, form: Form, copies: bool) -> None:
        self.schedule, self.layer, self.form, self.copies = schedule, layer, form, copies
        self.target, self.windows = schedule.target, layer.windows
        self.width = self.target.lanes(layer.sum_type)
        # Weights that pass through for each block need large blocks; others need their own room.
        self.has_far_weights = schedule.overflows_l2(layer.weights)
        self.room = schedule.block_room(layer.sum_type, 1 / 2 if self.has_far_weights else 1 / 4)
        self.phases = {w.phase: w.phases for w in self.windows}
        self.taps = math.prod(w.most_taps for w in self.windows)

        most_inputs = max(1, schedule.depth(_TERMS[form.lanes]) // self.taps)
        grain = _INPUT_GRAIN if most_inputs >= _INPUT_GRAIN else 1
        self.inputs = at_most(tiles(layer.inputs, grain), most_inputs)
        group_vectors = min(GROUP_VECTORS, -(-layer.groups // self.width))
        self.groups = layer.group_blocks(form, group_vectors * self.width)
        output_tasks = -(-layer.outputs // (_TASK_VECTORS * self.width))
        channel_tasks = schedule.value(self.groups.count) * output_tasks
        wanted = -(-SERVER_CORES // channel_tasks)
        self.blocks = block_pixels(
            schedule, layer.src["batch"].size, self.windows, self._fits, wanted
        )

        spanned = self.blocks.spread if form.spans_rows else []
        if form.lanes == "pixel":
            spanned = [w.name for w in self.windows[-2:] if w.name in spanned]
        self.flat = tuple(spanned or [self.windows[-1].name])
        self.tile = min(self._pixel_tiles() if form.lanes == "pixel" else self._channel_tiles())

    def step(self) -> DirectConvolution:
        layer, lanes, cut = self.layer, self.form.lanes, self.outputs.tiles
        tasks = ceil_div(WANTED_TASKS, points(self.blocks.grid) * self.groups.count)
        outputs = cut.in_blocks(clamp(tasks, self.outputs.count, cut.count))
        grid = {"batch": self.blocks.grid["batch"], "group": self.groups, **self.blocks.grid}
        patch = packed_dst = None
        if self.copies:
            patch = self._space(
                f"patch_{layer.src.buffer.name}",
                operand_type(layer.src.dtype),
                self.patch_sizes,
                "input",
                self.inputs,
            )
        if not self.writes_in_place:
            pixels = self.phases | dict(self.blocks.longest)
            packed_dst = self._space(
                f"packed_{layer.dst.buffer.name}", layer.sum_type, pixels, "output", self.outputs
            )
        weights, packed_weights = layer.weights, None
        if self.packs_weights_in_tasks:
            own = {"group": self.groups, "output": self.outputs, "input": self.inputs}
            packed_weights = self._panels({name: longest(cut) for name, cut in own.items()})
        elif self.packs_weights:
            weights = self._panels({})
        is_usual = lanes == "output" and cut.size == panel_vectors(self.target) * self.width
        return DirectConvolution(
            layer.src,
            weights,
            layer.then,
            layer.dst,
            Patch(self.windows, patch),
            grid | {"output": outputs},
            self.inputs,
            self.flat,
            self.tile.pixels,
            lanes,
            unroll=unroll_for(self.target, layer.src.dtype) if is_usual and layer.inputs > 1 else 1,
            lookahead=2 * self.tile.pixels * self.has_sparse_pixels,
            prefetches=self.schedule.prefetches(
                layer.has_far_data(self.schedule) and not self.has_far_weights
            ),
            packed_weights=packed_weights,
            packed_dst=packed_dst,
        )

    @cached_property
    def cycles(self) -> float:
        layer, lanes, last = self.layer, self.form.lanes, self.windows[-1]
        batch = self.schedule.value(layer.src["batch"].size)
        positions = batch * layer.groups * math.prod(w.positions for w in self.windows)
        products = positions * layer.inputs * layer.outputs * math.prod(layer.taps.values())
        cycles = products * self.tile.cycles_per_product
        along = last.name if lanes == "pixel" else lanes
        if self.copies:
            growth = math.prod(self.patch_sizes.values()) / math.prod(self.blocks.longest.values())
            reads, row = "input" if lanes == "output" else along, self.blocks.longest[last.name]
            each = layer.patch_cycles(self.form, reads, self.width, row)
            repeats = self.schedule.value(self.outputs.count)
            cycles += positions * layer.inputs * growth * repeats * each
        if not self.writes_in_place:
            is_gathered = lanes == "pixel" and last.phases > 1
            each = (
                _INTERLEAVE_CYCLES
                if is_gathered
                else layer.copy_cycles(layer.dst, along, self.width)
            )
            cycles += self.schedule.elements(layer.dst) * each
        # Only panels are fetched ahead. Other weights are waited for, to pack or to use them.
        is_panels = lanes != "pixel" and not self.packs_weights
        return cycles + self.schedule.elements(layer.weights) * (not is_panels)

    @cached_property
    def patch_sizes(self) -> dict[str, int]:
        return patch_sizes(self.windows, self.blocks.longest, self.layer.separate_lines(self.form))

    @cached_property
    def writes_in_place(self) -> bool:
        along = split_phases(self.layer.dst, self.windows).flattened("pixel", self.flat)
        axis = along[self.form.lanes]
        has_whole_phases = all(w.outputs % w.phases == 0 for w in self.windows)
        is_broken = self.form.lanes == "pixel" and bool(axis.blocks)
        # Partial sums must not be rounded, nor replace an old result that the epilogue reads.
        dst, then = self.layer.dst, self.layer.then
        is_summable = can_accumulate(self.layer.sum_type, dst, then) and not then.reads(dst)
        is_needed = self.inputs.count != 1 and not is_summable
        return axis.holds_vectors(self.width) and has_whole_phases and not (is_broken or is_needed)

    @cached_property
    def outputs(self) -> Blocks:
        """The largest blocks of outputs that a task may have."""
        cut = even_tiles if self.form.lanes == "pixel" else tiles
        pixels = math.prod((*self.blocks.longest.values(), *self.phases.values()))
        most = self.layer.outputs + self.tile.outputs
        for is_kept, each in (
            (not self.writes_in_place, pixels),
            (
                self.packs_weights_in_tasks,
                longest(self.inputs) * math.prod(self.layer.taps.values()),
            ),
        ):
            most = min(most, self.room // (each * longest(self.groups))) if is_kept else most
        return at_most(cut(self.layer.outputs, self.tile.outputs), most)

    @cached_property
    def packs_weights(self) -> bool:
        """Whether vectors cannot be read from the weights as they lie, or lie too far apart."""
        weights, lanes = self.layer.weights, self.form.lanes
        axis = weights[lanes]
        row = axis.blocks[-1][0] if axis.blocks else self.schedule.value(axis.size)
        is_near = lanes == "group" or row <= 2 * self.tile.outputs
        is_ready = axis.size == 1 or (axis.holds_vectors(self.width) and is_near)
        pixels = self.schedule.elements(self.layer.dst) // (self.layer.groups * self.layer.outputs)
        uses = pixels if lanes == "pixel" else pixels // self.tile.pixels
        is_ready &= not repays_widening(weights, uses)
        return not is_ready or bool(weights["input"].blocks)

    @property
    def packs_weights_in_tasks(self) -> bool:
        """With so few blocks of pixels, packing for each beats a trip through memory."""
        return self.packs_weights and self.schedule.value(points(self.blocks.grid)) <= 2

    def _panels(self, limits: Mapping[str, int]) -> View:
        """Space for packed weights: all of them, or with `limits` a task's."""
        weights, lanes = self.layer.weights, self.form.lanes
        sizes = {**self.layer.weight_sizes, **limits}
        tile = (self.groups if lanes == "group" else self.outputs).tiles.size
        block = None if lanes == "pixel" else (lanes, tile)
        return scratch(
            f"packed_{weights.buffer.name}", operand_type(weights.dtype), sizes, block, bool(limits)
        )

    @property
    def has_sparse_pixels(self) -> bool:
        """Whether a tile reads a little of each of its pixels, too briefly for the prefetcher."""
        is_in_place = self.form.lanes == "group" and not self.copies
        return is_in_place and longest(self.groups) > self.groups.tiles.size

    def _fits(self, lengths: Mapping[str, int]) -> bool:
        patch = patch_sizes(self.windows, lengths, self.layer.separate_lines(self.form))
        inputs = math.prod(patch.values()) * longest(self.inputs)
        outputs = math.prod((*lengths.values(), *self.phases.values()))
        outputs *= min(self.layer.outputs, _BLOCK_VECTORS * self.width)
        return max(inputs, outputs) * longest(self.groups) <= self.room

    def _space(
        self, name: str, dtype: Element, pixels: dict[str, int], axis: str, cut: Blocks
    ) -> View:
        channels = {"group": longest(self.groups), axis: longest(cut)}
        return pixel_space(name, dtype, pixels, channels, self.form.lanes)

    def _pixel_counts(self) -> list[int]:
        return [math.prod(shape[name] for name in self.flat) for shape in self.blocks.shapes]

    def _pixel_tiles(self) -> Iterator[_Tile]:
        outputs, counts, blocks = self.layer.outputs, self._pixel_counts(), self.blocks
        is_constant = blocks.cut not in self.flat or blocks.grid[blocks.cut].count == 1
        for vectors in range(1, _MOST_PIXEL_VECTORS + 1):
            if not most_rows(self.target, vectors, self.layer.src.dtype):
                continue
            rows = even_size(outputs, most_rows(self.target, vectors, self.layer.src.dtype))
            height, widths = outputs / -(-outputs // rows), []
            for count in counts:
                full, rest = divmod(count, vectors * self.width)
                last = -(-rest // self.width) if is_constant else vectors
                widths += [(full, vectors), (bool(rest), last)]
            # Vectors of pixels seldom begin at a cache line, which makes their loads dearer.
            start = _TILE_CYCLES / (self.layer.inputs * self.taps)
            start += _LOOP_CYCLES / longest(self.inputs) * (self.layer.inputs > 1)
            cycles = sum(
                number * (step_cycles(height, n) + n * UNALIGNED_LOAD_CYCLES + start)
                for number, n in widths
            )
            yield _Tile(cycles / height / sum(counts), vectors * self.width, rows)

    def _channel_tiles(self) -> Iterator[_Tile]:
        is_group, counts = self.form.lanes == "group", self._pixel_counts()
        channels = self.layer.groups if is_group else self.layer.outputs
        usual = GROUP_VECTORS if is_group else panel_vectors(self.target)
        vectors = min(usual, -(-channels // self.width))
        full, rest = divmod(channels, vectors * self.width)
        widths = [(full, vectors), (bool(rest), -(-rest // self.width))]
        most = most_rows(self.target, vectors, self.layer.src.dtype)
        most = min(most, _MOST_ADDRESSES) if self.flat[1:] else most
        most = max(2, 4 // vectors) if self.has_sparse_pixels else most
        for rows in range(most, 0, -1):
            if heights := self._heights(counts, rows):
                cycles = sum(
                    many
                    * number
                    * (step_cycles(height, n) + is_group * height * n * _GROUP_LOAD_CYCLES)
                    for many, height in heights
                    for number, n in widths
                )
                addressing = 2 * len(self.flat[1:]) * sum(counts) * (full + bool(rest))
                cycles += addressing / (self.layer.inputs * self.taps)
                outputs = 1 if is_group else vectors * self.width
                yield _Tile(cycles / sum(counts) / channels, rows, outputs)

    def _heights(self, counts: list[int], rows: int) -> list[tuple[int, float]]:
        """How many tiles there are of each height; none if `rows` cannot cover the counts."""
        last = self.windows[-1]
        if not self.copies and last.overhangs:
            interior = self.schedule.value(last.interior(Span(0, last.positions)).size)
            covered = min(interior, counts[-1]) // rows * len(counts)
            return [(covered, rows), (max(0, sum(counts) - covered * rows), 1)]
        if not all(can_cover(count, rows) for count in counts):
            return []
        number = sum(-(-count // rows) for count in counts)
        return [(number, sum(counts) / number)]
