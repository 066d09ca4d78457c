"""Plans the direct convolution of data: estimates each form, and keeps the cheapest."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

from jitdnn.codegen.contract import can_accumulate
from jitdnn.codegen.elements import operand_type
from jitdnn.codegen.index import Index, ceil_div, clamp, symbol, upper_bound
from jitdnn.codegen.kernel import WORKERS, points
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import Blocks, Span, can_cover, even_size, even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.kernels import costs
from jitdnn.kernels.blocks import at_most, longest, more_tasks
from jitdnn.kernels.convolution.blocking import block_pixels
from jitdnn.kernels.convolution.direct import DirectConvolution, split_subgrids
from jitdnn.kernels.convolution.form import (
    FORM_CONSTRAINT,
    IN_PLACE,
    Candidate,
    Form,
    block_scratch,
    forms,
)
from jitdnn.kernels.convolution.layer import GROUP_VECTORS, Layer
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.register_tiles import (
    most_rows,
    panel_vectors,
    tile_heights,
    tile_widths,
    unroll_for,
)
from jitdnn.kernels.schedule import (
    FEW_TASKS,
    SERVER_CORES,
    WANTED_SMALL_TASKS,
    WANTED_TASKS,
    Schedule,
)
from jitdnn.kernels.words import in_words

# The length of a K block, in inputs times taps, for each vector axis. With vectors of pixels each
# step along K reads a new cache line or two, which L1 must keep.
_DEPTH = {"output": 1024, "group": 1024, "pixel": 256}
# Each pixel of a register tile that spans several rows needs an address register of its own.
_MOST_ADDRESSES = 8
_MOST_PIXEL_VECTORS = 8
# So few channels first, as an image's colours are, need not be transposed to a patch.
_FEW_PLANES = 4
# Each pixel of a tile that reads only a few of its groups is a stream of memory of its own.
_MOST_SPARSE_PIXELS = 4
# A depthwise layer's loop over a row of taps is unrolled so far, for up to so many pixels.
_MOST_UNROLLED_TAPS, _MOST_SHARING_PIXELS = 8, 7
# A depthwise tile that reads in place prefetches for the tile so far ahead.
_TILES_AHEAD = 3
# That code is unrolled over the inputs that are new to each pixel, which long strides make many.
_MOST_NEW_INPUTS = 8
# Pixels are blocked before the register tile is known, assuming this many vectors of outputs for
# a task, and this many in the cache at once.
_TASK_VECTORS, _BLOCK_VECTORS = 8, 4
# Fewer pixels in a block do not repay fetching the weights, or a halo, once more. But idle cores
# cost more, so a small layer's blocks go down to a quarter of that to give a few tasks.
_FEWEST_PIXELS = 192
# Blocks of inputs are multiples of this, so that vectors of any width stay whole.
_INPUT_GRAIN = 16


def plan_direct(schedule: Schedule, layer: Layer) -> None:
    k = layer.inputs * math.prod(w.most_taps for w in layer.windows)
    zero = layer.zero_point
    src, weights = in_words(schedule, layer.src, layer.weights, "input", k, bool(zero))
    zero = zero and zero.with_sums(schedule, weights, [*layer.taps, "input"])
    layer = replace(layer, src=src, weights=weights, zero_point=zero)
    reads_padding, candidates = any(w.reads_padding for w in layer.windows), {}
    lanes = schedule.target.lanes(layer.sum_type)
    is_narrow = operand_type(src.dtype) is not src.dtype
    for form in forms(layer):
        if reads_padding or is_narrow or not _is_readable(layer.src, form, lanes):
            candidates[form.name] = _Candidate(schedule, layer, form, has_patch=True)
        is_readable = _is_readable(layer.src, form, lanes, _FEW_PLANES)
        if is_readable and (not reads_padding or (layer.skips_padding and not form.spans_rows)):
            candidates[form.name + IN_PLACE] = _Candidate(schedule, layer, form, has_patch=False)
    best = schedule.cheapest(
        "form", candidates, FORM_CONSTRAINT, lambda name: candidates[name].k_blocks
    )
    step = best.step()
    schedule.adopt(best.schedule)
    if step.layer.weights is not layer.weights:
        schedule.pack(layer.weights, step.layer.weights)
    schedule.add(step, best.cycles)


def _is_readable(src: View, form: Form, lanes: int, planes: int = 0) -> bool:
    """Whether the micro-kernel can read the source as it lies, with no patch.

    Its inputs must be neighbours, unless there are no more of them than `planes`.
    """
    if form.vector_axis == "group":
        return src["group"].holds_vectors(lanes)
    if operand_type(src.dtype) is not src.dtype:
        return False
    inputs = src["input"]
    is_near = inputs.step == 1 or cast(int, inputs.size) <= planes
    return form.vector_axis == "output" and is_near and not inputs.blocks


class _RegisterTile(NamedTuple):
    cycles_per_product: float
    pixels: int
    outputs: int


class _Candidate(Candidate):
    """Decides in turn the blocks of inputs, groups and pixels, the tile, and what to pack."""

    def __init__(self, schedule: Schedule, layer: Layer, form: Form, has_patch: bool) -> None:
        super().__init__(schedule, layer, form, has_patch)
        schedule = self.schedule
        self.is_specialised = not schedule.ranges
        self.patch_axis = "input" if self.vector_axis == "output" else self.along
        # Weights that overflow L2 are fetched again for each block, so blocks should be large.
        # Smaller weights stay in L2 if the blocks leave them space.
        self.has_large_weights = schedule.overflows_l2(layer.weights)
        share = 1 / 2 if self.has_large_weights else 1 / 4
        self.capacity = schedule.block_room(layer.sum_type, share)
        self.subgrids = {w.subgrid: w.subgrids for w in self.windows}
        self.taps = math.prod(w.most_taps for w in self.windows)

        most_inputs = max(1, schedule.depth(_DEPTH[self.vector_axis]) // self.taps)
        grain = _INPUT_GRAIN if most_inputs >= _INPUT_GRAIN else 1
        self.inputs = at_most(tiles(layer.inputs, grain), most_inputs)
        group_vectors = min(GROUP_VECTORS, math.ceil(layer.groups / self.lanes))
        self.groups = self.group_blocks(group_vectors * self.lanes)
        output_tasks = math.ceil(layer.outputs / (_TASK_VECTORS * self.lanes))
        wanted = math.ceil(SERVER_CORES / (schedule.value(self.groups.count) * output_tasks))
        batch = layer.src["batch"].size
        fewest = self._fewest_pixels()
        self.blocks = block_pixels(schedule, batch, self.windows, self._fits, wanted, fewest)

        is_pixel = self.vector_axis == "pixel"
        axes = [w.name for w in self.windows[-2:]] if is_pixel else list(self.blocks.longest)
        spanned = tuple(name for name in axes if self.blocks.largest[name] > 1)
        self.pixel_axes = spanned if spanned and form.spans_rows else (self.row.name,)
        # How many pixels the register tiles must cover, in each shape of block.
        self.counts = [math.prod(s[name] for name in self.pixel_axes) for s in self.blocks.shapes]
        self.tile = min(self._pixel_tiles() if is_pixel else self._channel_tiles())
        self.outputs = self._largest_outputs()

    @property
    def k_blocks(self) -> tuple[Index, ...]:
        """Where each one starts."""
        return tuple(self.inputs[number].start for number in range(cast(int, self.inputs.count)))

    def step(self) -> DirectConvolution:
        layer, blocks = self.layer, self.blocks
        grid = {"batch": blocks.grid["batch"], "group": self.groups, **blocks.grid}
        wanted = WANTED_TASKS if self.has_patch else WANTED_SMALL_TASKS
        grid["output"] = more_tasks(self.outputs, points(grid), wanted)
        if blocks.cut not in self.pixel_axes and not self.packs_weights_in_tasks:
            # No register tile crosses this axis, so idle workers can have any part of it.
            others = points({name: cut for name, cut in grid.items() if name != blocks.cut})
            grid[blocks.cut] = more_tasks(grid[blocks.cut], others, WORKERS)
        patch, packed_dst, packed_weights = Patch(self.windows, None), None, None
        if self.has_patch:
            patch = self.patch(self.channels("group", "input"), self.unfolding(blocks.largest))
        if not self.writes_in_place:
            name, pixels = f"packed_{layer.dst.buffer.name}", {**self.subgrids, **blocks.longest}
            channels = self.channels("group", "output")
            packed_dst = block_scratch(name, layer.sum_type, pixels, channels, self.along)
        if self.packs_weights_in_tasks:
            packed_weights = self._panels(self.channels("group", "output", "input"))
        elif self.packs_weights:
            layer = replace(layer, weights=self._panels({}))
        return DirectConvolution(
            layer,
            patch,
            grid,
            self.inputs,
            self._shares(points(grid)),
            self.pixel_axes,
            self.tile.pixels,
            self.is_specialised,
            self.vector_axis,
            unroll=self._unroll(),
            lookahead=self._lookahead(),
            prefetches=self.schedule.prefetches(self.has_large_data and not self.has_large_weights),
            lines_ahead=self._lines_ahead(),
            packed_weights=packed_weights,
            packed_dst=packed_dst,
        )

    def _lookahead(self) -> int:
        new = math.prod(upper_bound(w.new_shifts(w.shifts).size) for w in self.windows)
        is_far = self.schedule.overflows_l2(self.layer.src, self.layer.dst, times=4)
        repays = self.slides and is_far and new <= _MOST_NEW_INPUTS
        return _TILES_AHEAD * self.tile.pixels if repays else 0

    def _lines_ahead(self) -> tuple[int, int]:
        """The cache lines of src and of dst that one pass of the micro-kernel uses up."""
        if self.vector_axis != "output":
            return 0, 0
        layer, inputs = self.layer, longest(self.inputs)
        panels = math.ceil(longest(self.outputs) / self.tile.outputs)
        read = inputs * math.prod(w.step for w in self.windows) / panels * layer.src.dtype.itemsize
        written = self.tile.outputs * layer.dst.dtype.itemsize
        each = self.tile.pixels * self._unroll() / inputs / CACHE_LINE
        return math.ceil(read * each), math.ceil(written * each)

    def _shares(self, tasks: Index) -> Index:
        """How many tasks share a block. Each would repeat any packing, and fill its own patch."""
        has_edges = not self.has_patch and self.row.reads_padding
        packs = not self.writes_in_place or self.packs_weights_in_tasks
        if has_edges or packs or not self.is_specialised:
            return 1
        wanted = WORKERS if self.has_patch else WANTED_SMALL_TASKS
        return clamp(ceil_div(wanted, tasks), 1, max(1, min(self.counts) // self.tile.pixels))

    def _unroll(self) -> int:
        layer = self.layer
        if self.shares_loads:
            return even_size(self.row.taps, _MOST_UNROLLED_TAPS)
        usual_width = panel_vectors(self.target) * self.lanes
        is_usual = self.vector_axis == "output" and self.tile.outputs == usual_width
        return unroll_for(self.target, layer.src.dtype) if is_usual and layer.inputs > 1 else 1

    @cached_property
    def cycles(self) -> float:
        layer, schedule = self.layer, self.schedule
        products = schedule.value(self.pixels) * schedule.elements(layer.weights)
        cycles = products * self.tile.cycles_per_product
        if self.has_patch:
            cycles += self.patch_cycles(self.blocks.largest[self.row.name])
        if not self.writes_in_place:
            each = self.copy_cycles(layer.dst, self.along)
            if self.vector_axis == "pixel" and self.row.subgrids > 1:
                each = costs.INTERLEAVE.cycles(self.target)
            cycles += schedule.elements(layer.dst) * each
        # The micro-kernel prefetches only weights that already lie in panels.
        packs_in_calls = self.packs_weights and not schedule.packs_once(layer.weights)
        if self.vector_axis == "pixel" or packs_in_calls:
            cycles += costs.unprefetched_cycles(self.target, schedule.elements(layer.weights))
        return cycles

    @cached_property
    def writes_in_place(self) -> bool:
        """Whether register tiles are stored straight to dst, and not to scratch first."""
        dst, then = self.layer.dst, self.layer.then
        if any(w.outputs % w.subgrids != 0 for w in self.windows):
            return False
        sums = split_subgrids(dst, self.windows).flattened("pixel", self.pixel_axes)
        axis = sums[self.vector_axis]
        if not axis.holds_vectors(self.lanes) or (self.vector_axis == "pixel" and axis.blocks):
            return False
        # Partial sums must not be rounded, nor replace an old result that the epilogue reads.
        is_summable = can_accumulate(self.layer.sum_type, dst, then) and not then.reads(dst)
        return self.inputs.count == 1 or is_summable

    def _largest_outputs(self) -> Blocks:
        """The largest blocks of outputs for which a task's scratch fits the cache."""
        layer, capacity = self.layer, self.capacity // longest(self.groups)
        most = layer.outputs + self.tile.outputs
        if not self.writes_in_place:
            most = min(most, capacity // self._output_pixels(self.blocks.largest))
        if self.packs_weights_in_tasks:
            most = min(most, capacity // (longest(self.inputs) * math.prod(layer.taps.values())))
        cut = even_tiles if self.vector_axis == "pixel" else tiles
        return at_most(cut(layer.outputs, self.tile.outputs), most)

    @cached_property
    def packs_weights(self) -> bool:
        """Whether the weights hold no vectors, hold them far apart, or are worth widening once."""
        layer, axis = self.layer, self.layer.weights[self.vector_axis]
        run = axis.blocks[-1][0] if axis.blocks else self.schedule.value(axis.size)
        is_near = self.vector_axis == "group" or run <= 2 * self.tile.outputs
        is_ready = axis.size == 1 or (axis.holds_vectors(self.lanes) and is_near)
        if not is_ready or layer.weights["input"].blocks:
            return True
        pixels = self.schedule.elements(layer.dst) // (layer.groups * layer.outputs)
        uses = pixels if self.vector_axis == "pixel" else pixels // self.tile.pixels
        return costs.repays_widening(self.target, layer.weights.dtype, uses)

    @property
    def packs_weights_in_tasks(self) -> bool:
        """With one or two blocks of pixels, packing for each beats a trip through memory."""
        if self.schedule.packs_once(self.layer.weights):
            return False
        return self.packs_weights and self.schedule.typical(points(self.blocks.grid)) <= 2

    def _panels(self, task_sizes: Mapping[str, int]) -> View:
        """Scratch for packed weights: a task's share of them, or with no sizes given all."""
        weights, sizes = self.layer.weights, {**self.layer.weight_sizes, **task_sizes}
        tile = (self.groups if self.vector_axis == "group" else self.outputs).tiles.size
        panel = None if self.vector_axis == "pixel" else (self.vector_axis, tile)
        name = f"packed_{weights.buffer.name}"
        return scratch(name, operand_type(weights.dtype), sizes, panel, bool(task_sizes))

    @property
    def has_sparse_pixels(self) -> bool:
        """Whether a tile reads only a few of each pixel's groups, which hardware cannot foresee."""
        return self.slides and longest(self.groups) > self.groups.tiles.size

    @property
    def shares_loads(self) -> bool:
        """Whether a depthwise row's taps are unrolled, so that neighbouring pixels share loads."""
        is_depthwise = self.vector_axis == "group" and self.layer.inputs == 1
        has_overlap = self.row.subgrids == 1 and self.row.taps > 1
        return is_depthwise and has_overlap and not (self.has_patch and self.spans_rows)

    def _fewest_pixels(self) -> Index:
        """How small blocks may be cut for more tasks."""
        if self.has_large_weights:
            return _FEWEST_PIXELS
        panels = math.ceil(self.layer.outputs / (panel_vectors(self.target) * self.lanes))
        share = self.pixels * self.groups.count * panels // FEW_TASKS
        return clamp(share, _FEWEST_PIXELS // 4, _FEWEST_PIXELS)

    def _fits(self, block: Mapping[str, int]) -> bool:
        inputs = self.patch_pixels(block) * longest(self.inputs)
        outputs = self._output_pixels(block) * min(self.layer.outputs, _BLOCK_VECTORS * self.lanes)
        return max(inputs, outputs) * longest(self.groups) <= self.capacity

    def _output_pixels(self, block: Mapping[str, int]) -> int:
        return math.prod(block.values()) * math.prod(self.subgrids.values())

    def _pixel_tiles(self) -> Iterator[_RegisterTile]:
        """The register tiles whose rows are outputs, and whose columns are vectors of pixels."""
        layer, target, blocks = self.layer, self.target, self.blocks
        is_constant = all(
            isinstance(blocks.grid[n][symbol("any")].size, int) for n in self.pixel_axes
        )
        start = costs.TILE_START.cycles(target) / (layer.inputs * self.taps)
        if layer.inputs > 1:
            start += costs.LOOP_START.cycles(target) / longest(self.inputs)
        for vectors in range(1, _MOST_PIXEL_VECTORS + 1):
            if not (most := most_rows(target, vectors, layer.src.dtype)):
                continue
            rows = even_size(layer.outputs, most)
            height, cycles = layer.outputs / math.ceil(layer.outputs / rows), []
            for pixels in self.counts:
                for count, width in tile_widths(pixels, vectors, self.lanes, is_constant):
                    step = costs.micro_kernel_cycles(target, height, width)
                    # Vectors of pixels seldom begin at a cache line.
                    step += costs.UNALIGNED_LOAD.cycles(target, width)
                    cycles.append(count * (step + start))
            yield _RegisterTile(sum(cycles) / height / sum(self.counts), vectors * self.lanes, rows)

    def _channel_tiles(self) -> Iterator[_RegisterTile]:
        """The register tiles whose rows are pixels, with vectors of outputs or of groups."""
        layer, target, is_group = self.layer, self.target, self.vector_axis == "group"
        channels, pixels = layer.groups if is_group else layer.outputs, sum(self.counts)
        usual = GROUP_VECTORS if is_group else panel_vectors(target)
        vectors = min(usual, math.ceil(channels / self.lanes))
        widths = tile_widths(channels, vectors, self.lanes, is_constant=True)
        most = most_rows(target, vectors, layer.src.dtype)
        if is_group and not target.family.has_memory_operands:
            most = min(most, target.registers // 2 // vectors)  # The rest are for loads.
        if self.shares_loads:
            # The other half of the registers keeps the loads for the next tap.
            most = min(most, target.registers // 2 // vectors, _MOST_SHARING_PIXELS)
        if self.has_sparse_pixels:
            most = min(most, _MOST_SPARSE_PIXELS)
        elif len(self.pixel_axes) > 1:
            most = min(most, _MOST_ADDRESSES)
        addresses = (len(self.pixel_axes) - 1) * pixels * sum(count for count, _ in widths)
        addressing = costs.PIXEL_ADDRESS.cycles(target, addresses) / (layer.inputs * self.taps)
        # Groups share no operand, so each of their multiply-adds has a load of its own.
        load = costs.UNSHARED_LOAD.cycles(target) if is_group else 0
        if self.slides:
            load += costs.widening_cycles(target, layer.src.dtype)
        load /= self.row.taps if self.shares_loads else 1
        for rows in range(most, 0, -1):
            if heights := self._tile_heights(rows):
                cycles = addressing + sum(
                    down * across * (costs.micro_kernel_cycles(target, h, w) + h * w * load)
                    for down, h in heights
                    for across, w in widths
                )
                outputs = 1 if is_group else vectors * self.lanes
                yield _RegisterTile(cycles / pixels / channels, rows, outputs)

    def _tile_heights(self, rows: int) -> list[tuple[int, float]]:
        """The tiles that cover the pixels, as pairs of a count and a height, if any can."""
        counts = self.counts
        if not self.has_patch and self.row.reads_padding:
            # Whole tiles cover the interior of a row, and the other pixels go one at a time.
            positions = self.row.positions
            edges = self.schedule.value(positions - self.row.interior(Span(0, positions)).size)
            if self.blocks.cut == self.row.name and self.blocks.grid[self.row.name].count != 1:
                edges = 0  # Most blocks have none.
            whole = sum(max(count - edges, 0) // rows for count in counts)
            return [(whole, rows), (max(0, sum(counts) - whole * rows), 1)]
        if self.is_specialised and not all(can_cover(count, rows) for count in counts):
            return []
        return [pair for count in counts for pair in tile_heights(count, rows)]
