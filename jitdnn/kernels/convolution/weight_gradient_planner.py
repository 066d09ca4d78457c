"""Plans the gradient of a convolution's weights: estimates each form, and keeps the cheapest."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from jitdnn.codegen.elements import operand_type
from jitdnn.codegen.index import Index, minimum, product, upper_bound
from jitdnn.codegen.kernel import points
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import Blocks, even_size, even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.kernels import costs
from jitdnn.kernels.blocks import at_most, count_parts, longest, more_tasks
from jitdnn.kernels.convolution.blocking import block_pixels
from jitdnn.kernels.convolution.form import FORM_CONSTRAINT, IN_PLACE, Candidate, Form, forms
from jitdnn.kernels.convolution.layer import GROUP_VECTORS, Layer
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.weight_gradient import WeightGradient
from jitdnn.kernels.register_tiles import most_rows, panel_vectors, unroll_for
from jitdnn.kernels.schedule import WANTED_SMALL_TASKS, WANTED_TASKS, Schedule

# The steps in a K block of pixels. Each may read a new cache line, which L1 must keep. With many
# channels those lines lie far apart, and crowd a few of the caches' sets.
_DEPTH, _WIDE_DEPTH = 256, 80
# A block of dst is not worth packing for so few register tiles.
_FEW_READERS = 16
# Copies that wait for memory count for little beside so many products for each element.
_MANY_USES = 160
_FEWEST_CHANNELS, _MOST_CHANNELS = 16, 256
# With fewer inputs than this, a register tile's rows span the taps too, each with its own address.
_FEW_INPUTS, _MOST_ADDRESSES = 24, 9
# A part with fewer pixels would not repay storing and adding up its own copy of the weights.
_SHORTEST_PART = 512
# The most outputs in a register tile of dot products.
_DOT_COLUMNS = 4
# A depthwise tile has up to so many taps, and takes so many pixels at once to share their loads.
_MOST_TAPS, _SHARING_PIXELS = 7, 4
# A tile that asks for more cache lines of a tensor in one pass waits for them.
_MOST_LINES_AHEAD = 4


def plan_weight_gradient(schedule: Schedule, layer: Layer) -> None:
    # Loops that skip the padding may add the other terms in another order.
    windows = tuple(
        replace(w, assumes_padding=schedule.settle(f"{w.name}.padding", w.reads_padding))
        for w in layer.windows
    )
    layer = replace(layer, windows=windows)
    candidates = {}
    for form in forms(layer):
        if form.spans_rows and form.vector_axis != "pixel":
            continue
        is_readable = _is_readable(layer, form, schedule.target.lanes(layer.sum_type))
        has_patch = not (is_readable and form.vector_axis == "group")
        candidates[form.name] = _Candidate(schedule, layer, form, has_patch)
        if is_readable and has_patch:
            candidates[form.name + IN_PLACE] = _Candidate(schedule, layer, form, False)
    # A patch changes no bit of the sums.
    best = schedule.cheapest(
        "form", candidates, FORM_CONSTRAINT, lambda name: name.removesuffix(IN_PLACE)
    )
    step = best.step()
    schedule.adopt(best.schedule)
    schedule.add(step, best.cycles)
    layer.sum_parts(schedule, step.layer.weights, step.layer.bias)


def _is_readable(layer: Layer, form: Form, lanes: int) -> bool:
    """Whether the micro-kernel can read the source as it lies, with no patch."""
    src = layer.src
    if form.vector_axis == "group":
        return src["group"].holds_vectors(lanes)
    if form.vector_axis != "output" or src.dtype is not layer.sum_type or src["input"].blocks:
        return False
    if layer.inputs < _FEW_INPUTS:
        return not any(w.reads_padding for w in layer.windows)
    return src["input"].step == 1


class _Candidate(Candidate):
    """Decides in turn the register tile, the blocks of channels and of pixels, and what to pack."""

    def __init__(self, schedule: Schedule, layer: Layer, form: Form, has_patch: bool) -> None:
        super().__init__(schedule, layer, form, has_patch)
        self.capacity = self.schedule.block_room(layer.sum_type, 1 / 2)
        is_wide = self.vector_axis == "output" and layer.inputs >= _FEW_INPUTS
        self.depth = self.schedule.depth(_WIDE_DEPTH if is_wide else _DEPTH)
        # Pixels are summed over, so vectors of them make dot products.
        self.is_dot = self.vector_axis == "pixel"
        self.patch_axis = self._patch_axis()

        # A tile's columns are single outputs for dot products, or else vectors of channels.
        self.columns, outputs = 1, tiles(layer.outputs, 1)
        if self.is_dot:
            self.columns = even_size(layer.outputs, _DOT_COLUMNS)
            outputs = even_tiles(layer.outputs, self.columns)
        elif self.vector_axis == "output":
            self.columns = min(panel_vectors(self.target), math.ceil(layer.outputs / self.lanes))
            outputs = tiles(layer.outputs, self.columns * self.lanes)
        elif self.slides:
            self.columns = min(GROUP_VECTORS, math.ceil(layer.groups / self.lanes))
        self.panel = None if self.is_dot else (self.vector_axis, self.columns * self.lanes)

        # Its rows are taps, inputs, or both.
        most, taps = most_rows(self.target, self.columns), math.prod(layer.taps.values())
        self.row_axes: tuple[str, ...]
        if self.slides:
            self.row_axes, self.row_count = (self.row.tap,), self.row.taps
            self.rows = even_size(self.row_count, min(most, _MOST_TAPS))
            inputs = tiles(layer.inputs, 1)
        elif layer.inputs < _FEW_INPUTS and layer.inputs % most:
            self.row_axes, self.row_count = (*layer.taps, "input"), layer.inputs * taps
            self.rows = even_size(self.row_count, min(self._tallest(most), _MOST_ADDRESSES))
            inputs = tiles(layer.inputs, layer.inputs)
        else:
            self.row_axes, self.row_count = ("input",), layer.inputs
            self.rows = even_size(layer.inputs, self._tallest(most))
            inputs = even_tiles(layer.inputs, self.rows)

        # A square block of weights, about as large as L2, needs the fewest copies of the data.
        self.groups = self.group_blocks(self.columns * self.lanes)
        area = 2 * self.capacity // (taps * longest(self.groups))
        self.inputs = at_most(inputs, min(max(_FEWEST_CHANNELS, math.isqrt(area)), _MOST_CHANNELS))
        self.outputs = at_most(outputs, min(area // longest(self.inputs), _MOST_CHANNELS))
        batch = layer.src["batch"].size
        self.blocks = block_pixels(self.schedule, batch, self.windows, self._fits, are_summed=True)

    def _tallest(self, most: int) -> int:
        """With run-time strides LLVM loads all of a dot product's operands first, so they must fit.

        A tile of one or two columns stays as it is, as its size may decide the order of its sums.
        """
        if not (self.is_dot and self.schedule.ranges and self.columns > 2):
            return most
        return min(most, (self.target.registers - self.columns) // (self.columns + 1))

    def step(self) -> WeightGradient:
        layer, dtype = self.layer, self.layer.sum_type
        # With fewer blocks of weights than a large server has cores, pixels are split into parts.
        blocks, cuts = points(self.blocks.grid), (self.groups, self.inputs, self.outputs)
        tasks, finest = product(c.count for c in cuts), product(c.tiles.count for c in cuts)
        count = minimum(count_parts(self.pixels, _SHORTEST_PART, tasks, finest), blocks)
        count = self.schedule.settle("parts", count if self.schedule.value(count) > 1 else 1)
        parts = tiles(blocks, 1).in_blocks(self.schedule.define("parts", count))
        inputs, outputs = self._channel_blocks(parts.count * self.groups.count)

        weights, bias, packed_weights = layer.weights, layer.bias_parts(parts.count), None
        has_vectors = self.is_dot or weights[self.vector_axis].holds_vectors(self.lanes)
        if parts.count != 1:
            weights = layer.weight_parts(parts.count, self.panel)
        elif weights["input"].blocks or not has_vectors or weights.dtype is not dtype:
            own = layer.weight_sizes | self.channels("group", "output", "input")
            packed_weights = scratch(f"packed_{weights.buffer.name}", dtype, own, self.panel, True)
        return WeightGradient(
            replace(layer, weights=weights, bias=bias),
            self._padded_patch() if self.has_patch else Patch(self.windows, None),
            self.blocks.grid,
            parts,
            {"group": self.groups, "input": inputs, "output": outputs},
            self.row_axes,
            self.rows,
            self.along,
            self._unroll(),
            self.schedule.prefetches(self._repays_prefetching()),
            self.lines_ahead,
            self.packed_dst,
            packed_weights,
        )

    def _channel_blocks(self, other_tasks: Index) -> tuple[Blocks, Blocks]:
        """Those of inputs and of outputs, cut smaller if there would be too few tasks.

        Each block of outputs copies the source anew, and each block of inputs packs dst anew.
        """
        of_outputs = WANTED_TASKS if self.has_patch else WANTED_SMALL_TASKS
        if self.packed_dst:
            outputs = more_tasks(self.outputs, other_tasks * self.inputs.count, of_outputs)
            return more_tasks(self.inputs, other_tasks * outputs.count), outputs
        inputs = more_tasks(self.inputs, other_tasks * self.outputs.count, WANTED_SMALL_TASKS)
        return inputs, more_tasks(self.outputs, other_tasks * inputs.count, of_outputs)

    @property
    def readers(self) -> int:
        """How many register tiles of a task read each element of dst."""
        return math.ceil(longest(self.inputs) * math.prod(self.layer.taps.values()) / self.rows)

    def _repays_prefetching(self) -> bool:
        """A flow of lines costs a few percent, or more if the micro-kernel is bound by loads."""
        layer = self.layer
        if not self.lines_ahead or self.slides:
            return self.has_large_data
        uses = self.schedule.elements(layer.weights) / layer.groups / (layer.inputs + layer.outputs)
        waits_seldom = self.has_patch and uses > _MANY_USES
        return self.schedule.overflows_l2(layer.src, layer.dst, times=2) and not waits_seldom

    @cached_property
    def lines_ahead(self) -> tuple[int, int] | None:
        """The cache lines of src and of dst that a pass of the micro-kernel would prefetch.

        It is None unless channels lie side by side, so that each step along K reads new lines.
        """
        layer = self.layer
        groups, inputs, outputs = self.channels("group", "input", "output").values()
        for view, channels in (layer.src, layer.inputs), (layer.dst, layer.outputs):
            if self.is_dot or (view[self.row.name].step == 1 and layer.groups * channels > 1):
                return None
        along, across = (groups, outputs) if self.along == "group" else (outputs, groups)
        turns = math.ceil(along / (self.columns * self.lanes)) * across * self.readers

        def share(runs: int, channels: int) -> int:
            size = self._unroll() * groups * channels * layer.sum_type.itemsize
            return min(math.ceil(runs * math.ceil(size / CACHE_LINE) / turns), _MOST_LINES_AHEAD)

        *others, last = (upper_bound(w.new_shifts(w.taps).size) for w in self.windows)
        return share(math.prod(others), last * inputs), share(1, outputs)

    def _unroll(self) -> int:
        if self.vector_axis == "output":
            return unroll_for(self.target, self.layer.sum_type)
        # Beside its sums, each tap needs registers for what the next pixel reads again.
        has_room = (2 * self.rows + 1) * self.columns <= self.target.registers
        return _SHARING_PIXELS if self.slides and has_room else 1

    @cached_property
    def cycles(self) -> float:
        layer, schedule = self.layer, self.schedule
        products = schedule.value(self.pixels) * schedule.elements(layer.weights)
        cycles = products * self._real_share() * self._product_cycles()
        if self.has_patch:
            cycles += self.patch_cycles(self.blocks.shapes[-1][self.row.name])
        if self.packed_dst:
            copied = schedule.elements(layer.dst) * schedule.value(self.inputs.count)
            cycles += copied * self.copy_cycles(layer.dst, self.along)
        return cycles

    def _real_share(self) -> float:
        """The share of the products that is left if tiles with a single tap skip the padding."""
        share, value = 1.0, self.schedule.value
        for w in self.windows:
            if self.vector_axis == "output" and w.tap not in self.row_axes:
                w = replace(w, inputs=value(w.inputs), outputs=value(w.outputs))
                ends = (w.origin + tap * w.spacing for tap in (0, w.taps // 2, w.taps - 1))
                real = sum(value(w.inside(first, w.step, w.positions).size) for first in ends)
                share *= max(real, 1) / (3 * value(w.positions))
        return share

    def _product_cycles(self) -> float:
        """For one weight and one pixel, counting the lanes and the columns that go unused."""
        target, shape = self.target, self.blocks.shapes[-1]
        height = self.row_count / math.ceil(self.row_count / self.rows)
        step = costs.micro_kernel_cycles(target, height, self.columns)
        if not self.has_patch:
            pitch = self.schedule.value(self.layer.src[self.row.name].step) * self.row.step
            step = costs.striding_cycles(target, step, abs(pitch) * self.layer.src.dtype.itemsize)
        if not self.is_dot:
            channels = self.layer.groups if self.vector_axis == "group" else self.layer.outputs
            return step / height * (math.ceil(channels / (self.columns * self.lanes)) / channels)
        step += costs.UNALIGNED_LOAD.cycles(target, height + self.columns)
        run = shape[self.row.name] * (shape[self.windows[-2].name] if self.spans_rows else 1)
        lane_sum = costs.LANE_SUM.cycles(target) / math.prod(shape.values())
        return step / height / self.columns * math.ceil(run / self.lanes) / run + lane_sum

    def _patch_axis(self) -> str:
        if self.vector_axis != "output":
            return self.along
        # The tile reads single elements, so the patch can keep the order of the source. But along
        # a strided row, each of the tile's inputs would use only a little of each cache line.
        is_channels_last = self.layer.src.by_stride()[-1:] in (["input"], ["group"])
        is_sparse = self.row.step > 1 and self.layer.inputs >= _FEW_INPUTS
        return "input" if is_channels_last or is_sparse else self.row.name

    @cached_property
    def packed_dst(self) -> View | None:
        """Scratch for a block of dst, unless that already holds vectors close together."""
        dst = self.layer.dst
        gap = abs(self.schedule.value(dst[self.row.name].step))
        is_near = (
            self.is_dot or gap <= 2 * self.columns * self.lanes or self.readers <= _FEW_READERS
        )
        is_ready = self.slides or (is_near and operand_type(dst.dtype) is dst.dtype)
        if is_ready and dst[self.along].holds_vectors(self.lanes):
            return None
        sizes = {**self.channels("group", "output"), **self.blocks.longest}
        return scratch(f"packed_{dst.buffer.name}", self.layer.sum_type, sizes, self.panel, True)

    def _padded_patch(self) -> Patch:
        channels, line = self.channels("group", "input"), CACHE_LINE // self.layer.sum_type.itemsize
        if self.patch_axis == "input" and channels["input"] % (2 * line) == 0:
            # An odd number of cache lines between pixels keeps them in different cache sets.
            channels["input"] += line
        unfolded = self.schedule.settle("unfolded", self.unfolding(self.blocks.largest))
        return self.patch(channels, unfolded)

    def _fits(self, block: Mapping[str, int]) -> bool:
        pixels, patch = math.prod(block.values()), self.patch_pixels(block)
        elements = patch * longest(self.inputs) + pixels * longest(self.outputs)
        if self.slides and pixels > block[self.row.name]:
            # Each row of taps passes over the block with few products, so L1 must keep it.
            room = self.target.l1_bytes // self.layer.sum_type.itemsize
            return elements * self.columns * self.lanes <= room
        most_pixels = self.depth if self.vector_axis == "output" else self.depth * self.lanes
        return elements * longest(self.groups) <= self.capacity and pixels <= most_pixels
