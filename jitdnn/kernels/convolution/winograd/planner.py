"""Plans Winograd's algorithm: the size of its tiles, its blocks, and what tasks share."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import cast

from jitdnn.codegen.index import Index, ceil_div, clamp, minimum, product, round_up
from jitdnn.codegen.kernel import WORKERS, points
from jitdnn.codegen.tiling import Blocks, can_cover, tiles
from jitdnn.codegen.view import Axis, View, odd_lines, scratch
from jitdnn.kernels import costs
from jitdnn.kernels.blocks import at_most, count_parts, longest, more_tasks
from jitdnn.kernels.convolution.blocking import block_pixels
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.winograd.sampling import Sampling, residues, samplings, subgrids
from jitdnn.kernels.convolution.winograd.side import Side
from jitdnn.kernels.convolution.winograd.step import BLOCKS, Cuts, SharedTransform, Winograd
from jitdnn.kernels.convolution.winograd.tiles import CONSTRAINT, Tiling, class_factor, tilings
from jitdnn.kernels.register_tiles import most_rows, panel_width, tile_heights, unroll_for
from jitdnn.kernels.schedule import Schedule

# A block has enough Winograd tiles to repay fetching the transformed weights, or their sums. Where
# the cache has room it takes more, up to the second number.
_TILES, _MOST_TILES = 30, 96
# A K block has enough inputs to repay adding to the sums.
_INPUTS = 64
# Larger blocks of channels would repeat fewer transforms, but crowd the cache.
_OUTPUTS, _GRADIENT_CHANNELS = 256, 128
# The share of a part's time that may go to its own copy of the weights.
_PART_OVERHEAD = 0.05
# A micro-kernel with so many passes can prefetch its share of the next block.
_LONG_SUM = 8
# A direct sum is more accurate and compiles sooner, so it wins unless this is clearly faster.
# A strided one already has the benefit of an estimate that leaves out its wider reads.
_MARGIN = 1.06
# With so few inputs, or outputs that leave vectors half empty, copies take most of the time.
_FEW_INPUTS, _THIN_MARGIN = 4, 1.6
# How much scratch the caches serve well, in multiples of L2: for one task, and shared by all.
_MOST_OWN, _MOST_SHARED = 8, 128
# Estimates count the work that is repeated to keep this many cores busy.
_FEW_CORES = 4
_COUNTS = range(1, 1 << 12)


def plan_winograd(schedule: Schedule, layer: Layer, is_gradient: bool) -> None:
    tiling = schedule.cheapest("tile", tilings(schedule, layer, is_gradient), CONSTRAINT, str)
    if is_gradient:
        best = _Candidate(schedule, layer, tiling, shared=())
    else:
        ways = {"weights": ("weights",), "src": ("src",), "both": ("src", "weights")}
        if tiling.fetch_cycles is None:
            del ways["both"]
        candidates = {name: _Candidate(schedule, layer, tiling, way) for name, way in ways.items()}
        best = schedule.cheapest("shares", candidates, "those are the two factors")
    best.add_steps(
        _margin(schedule, layer, is_gradient) * class_factor(schedule, layer, is_gradient, tiling)
    )
    schedule.adopt(best.schedule)


def _margin(schedule: Schedule, layer: Layer, is_gradient: bool) -> float:
    has_few_outputs = not is_gradient and 2 * layer.outputs <= schedule.target.lanes(layer.sum_type)
    if has_few_outputs or layer.inputs * subgrids(layer.windows)[0] <= _FEW_INPUTS:
        return _THIN_MARGIN
    return 1 if any(w.stride > 1 for w in layer.windows) else _MARGIN


class _Candidate:
    """`shared` names the factors that are transformed once for all tasks.

    Sharing the weights suits many tiles, and sharing the source few. Frozen weights that are shared
    are transformed once for all calls, unless they are large. The weights' gradient shares neither.
    """

    def __init__(
        self, schedule: Schedule, layer: Layer, tiling: Tiling, shared: tuple[str, ...]
    ) -> None:
        self.schedule, self.target = schedule.trial(), schedule.target
        self.layer, self.tiling, self.shared = layer, tiling, shared
        self.is_gradient, self.dtype = not shared, layer.sum_type
        self.is_prepared = "weights" in shared and tiling.fetch_cycles is not None
        self.m_axis, self.k_axis = ("input", "tile") if self.is_gradient else ("tile", "input")
        self.lanes = self.target.lanes(self.dtype)
        self.panel = cast(int, round_up(layer.outputs, self.lanes))
        self.panel = min(self.panel, panel_width(self.target, self.dtype))
        by_axis = map(samplings, layer.windows, tiling.sizes)
        self.of_src, self.of_weights, self.of_dst = zip(*by_axis, strict=True)
        self.residues = math.prod(map(residues, layer.windows))

        inputs, outputs, most_tiles = self._block_sizes()
        self.inputs = at_most(tiles(layer.inputs, self.lanes), inputs)
        self.outputs = at_most(tiles(layer.outputs, self.panel), outputs)
        self.most_positions = max(1, most_tiles // self.residues)
        image = schedule.typical(product(s.window.positions for s in self.of_src))
        if image * self.residues >= _TILES and not self.is_gradient:
            # Blocks of rows can be cut for more workers, where blocks of a few images cannot.
            self.most_positions = min(self.most_positions, 2 * image - 1)
        self.blocks = block_pixels(
            self.schedule,
            layer.src["batch"].size,
            [s.window for s in self.of_src],
            lambda block: math.prod(block.values()) <= self.most_positions,
            row_grain=1,
            are_summed=self.is_gradient,
            most_pixels=self.most_positions,
        )
        self.tile_counts = [math.prod(s.values()) * self.residues for s in self.blocks.shapes]
        self.counts = Cuts(layer.groups, self.blocks.grid, self.inputs, self.outputs).counts

    def _block_sizes(self) -> list[int]:
        src_subgrids, dst_subgrids = subgrids(self.layer.windows)
        sizes = {"inputs": _INPUTS, "outputs": _OUTPUTS // dst_subgrids, "tiles": _TILES}
        if self.is_gradient:
            sizes |= {"inputs": _GRADIENT_CHANNELS // src_subgrids, "outputs": _GRADIENT_CHANNELS}
        elif "src" in self.shared:
            # To use each transformed weight often, take as many tiles as keep their sums in L2.
            sums = self.tiling.points * dst_subgrids * self.panel * self.dtype.itemsize
            sizes |= {
                "outputs": self.panel,
                "tiles": min(max(_TILES, self.target.l2_bytes // 2 // sums), _MOST_TILES),
            }
        choose, constraint = self.schedule.choose, "it is the most in a block"
        return [
            choose.number(f"block_{field}", max(size, 1), _COUNTS, constraint)
            for field, size in sizes.items()
        ]

    @cached_property
    def cycles(self) -> float:
        tiling, value, shared_vectors = self.tiling, self.schedule.typical, 0
        cycles = tiling.product_cycles + tiling.result.cycles * value(self.parts.count)
        for name, factor, readers in (
            ("src", tiling.src, self._src_readers()),
            ("weights", tiling.right, value(self.counts[self.m_axis])),
        ):
            if name not in self.shared:
                cycles += factor.cycles * readers
                continue
            shared_vectors = max(shared_vectors, factor.vectors)
            if name == "weights" and tiling.fetch_cycles is not None:
                # The fetch has paid for one reader, if that goes in order, a panel at a time.
                readers -= "src" in self.shared
                cycles += tiling.fetch_cycles
                cycles += costs.reading_cycles(self.target, factor.vectors, readers)
            else:
                cycles += factor.cycles + costs.sharing_cycles(self.target, factor.vectors, readers)
        cycles += self._transposing_cycles() + self._waiting_cycles()
        # A large dilation or stride can need many times the scratch that the caches serve.
        src_subgrids, dst_subgrids = subgrids(self.layer.windows)
        channels = longest(self.inputs) * src_subgrids + longest(self.outputs) * dst_subgrids
        own = self.tile_counts[-1] * tiling.points * channels
        if self.shared == ("weights",) and own * self.dtype.itemsize > self.target.l2_bytes:
            # The sums of so many outputs leave L2 between one K block and the next.
            spilled = tiling.result.vectors * value(self.inputs.count)
            cycles += costs.spill_cycles(self.target, spilled)
        elements = max(own / _MOST_OWN, shared_vectors * self.lanes / _MOST_SHARED)
        return costs.overflow_cycles(cycles, elements * self.dtype.itemsize / self.target.l2_bytes)

    def _waiting_cycles(self) -> float:
        """Only the products prefetch, and few channels make too few to hide a trip to memory."""
        data, schedule = (self.layer.src, self.layer.dst), self.schedule
        if not schedule.overflows_l2(*data, times=_MOST_OWN):
            return 0
        elements = sum(schedule.typical(product(view.sizes.values())) for view in data)
        return costs.fetch_cycles(self.target, elements // self.lanes, self.tiling.product_cycles)

    def _transposing_cycles(self) -> float:
        """Vectors lie along the channels, so data with channels first is transposed in patches."""
        layer, cycles = self.layer, 0.0
        for view, axis in (layer.src, "input"), (layer.dst, "output"):
            channels = self.schedule.value(view[axis].size)
            if channels > 1 and view[axis].step != 1:
                elements = self.schedule.typical(product(view.sizes.values()))
                cycles += elements * costs.transposing_cycles(self.target, channels, self.lanes)
        return cycles / 2  # The transforms' price has the other half, which is the copy.

    def _src_readers(self) -> int:
        """The blocks of outputs. For data they are cut smaller if a few cores would be idle."""
        value = self.schedule.typical
        if self.is_gradient:
            return value(self.outputs.count)
        wanted = ceil_div(_FEW_CORES, self.layer.groups * value(self.counts["tile"]))
        return value(clamp(wanted, self.outputs.count, self.outputs.tiles.count))

    @cached_property
    def parts(self) -> Blocks:
        """With fewer blocks of weights than a large server has cores, their gradient splits K."""
        count: Index = 1
        if self.is_gradient:
            tasks = self.layer.groups * self.inputs.count * self.outputs.count
            positions = product(s.window.positions for s in self.of_src)
            terms = self.layer.src["batch"].size * positions * self.residues
            finest = self.layer.groups * self.inputs.count * self.outputs.tiles.count
            count = count_parts(terms, self._shortest_part(), tasks, finest)
            count = minimum(count, self.counts["tile"])
            count = self.schedule.settle("parts", count if self.schedule.value(count) > 1 else 1)
        return tiles(self.counts[self.k_axis], 1).in_blocks(self.schedule.define("parts", count))

    def _shortest_part(self) -> int:
        """In tiles. Each part transforms its own copy of the weights, which is then added up."""
        tiling, weights = self.tiling, self.schedule.elements(self.layer.weights)
        own = tiling.result.cycles + costs.sum_cycles(self.target, weights)
        work = tiling.product_cycles + tiling.src.cycles + tiling.right.cycles
        return math.ceil(own / _PART_OVERHEAD / work * tiling.tiles)

    @cached_property
    def cuts(self) -> Cuts:
        """Smaller blocks repeat a factor's transform, so they are only for idle workers."""
        inputs, grid, cut = self.inputs, dict(self.blocks.grid), self.blocks.cut
        others = self.layer.groups * self.parts.count
        outputs = more_tasks(self.outputs, others * self.counts[self.m_axis], WORKERS)
        others *= outputs.count
        if self.is_gradient:
            inputs = more_tasks(inputs, others, WORKERS)
        else:
            others *= points({name: blocks for name, blocks in grid.items() if name != cut})
            grid[cut] = more_tasks(grid[cut], others, WORKERS)
        return Cuts(self.layer.groups, grid, inputs, outputs)

    def add_steps(self, margin: float) -> None:
        layer, schedule, weights = self.layer, self.schedule, self.layer.weights
        if self.parts.count != 1:
            weights = layer.weight_parts(self.parts.count, ("output", self.panel))
        as_image = weights.renamed(**{w.tap: w.name for w in layer.windows})
        right, result = (as_image, self.of_weights), (layer.dst, self.of_dst)
        if self.is_gradient:
            right, result = result, right
        bias = layer.bias_parts(self.parts.count)
        cuts, rows = self.cuts, self._register_rows()
        has_fixed_rows = self.is_gradient or not schedule.ranges
        step = Winograd(
            self._side(layer.src, self.of_src, (self.m_axis, self.k_axis), "src" in self.shared),
            self._side(*right, ("output", self.k_axis), "weights" in self.shared),
            self._side(*result, (self.m_axis, "output"), is_shared=False),
            layer.then,
            bias,
            self.m_axis,
            self.k_axis,
            cuts,
            self.parts,
            rows,
            has_fixed_rows and cuts.counts[self.m_axis] == self.counts[self.m_axis],
            self._unroll(rows),
            schedule.prefetches(schedule.overflows_l2(layer.src, layer.weights, layer.dst)),
            self.is_gradient or layer.inputs >= _LONG_SUM * self._unroll(rows),
        )
        if step.left.is_shared:
            schedule.add(SharedTransform(step.left, cuts, ("tile", "input")), 0)
        if step.right.is_shared:
            # Nothing here follows the images or the workers, so all sizes can share the result.
            panels = Cuts(layer.groups, {}, self.inputs, self.outputs.tiles.in_runs(1))
            with (
                schedule.preparing(layer.weights, step.right.points)
                if self.is_prepared
                else nullcontext()
            ):
                schedule.add(SharedTransform(step.right, panels, ("output", "input")), 0)
        schedule.add(step, margin * self.cycles)
        layer.sum_parts(schedule, weights, bias)

    def _register_rows(self) -> int:
        """The tallest register tile that, with one a row shorter, covers every block."""
        counts = self.tile_counts
        if self.is_gradient:
            counts = [cast(int, self.inputs[n].size) for n in range(cast(int, self.inputs.count))]
        vectors = self.panel // self.lanes
        heights = range(most_rows(self.target, vectors), 0, -1)
        if self.schedule.ranges and not self.is_gradient:
            # Blocks of run-time sizes may leave single rows, so the tallest is not always the best.
            return min(heights, key=lambda rows: self._step_cycles(rows, vectors))
        return next(h for h in heights if all(can_cover(count, h) for count in counts))

    def _unroll(self, rows: int) -> int:
        """A pass prefetches a line of prepared weights, so few tiles need short passes."""
        usual = unroll_for(self.target, self.dtype)
        is_few = math.ceil(self.tile_counts[-1] / rows) < usual
        return min(usual, 2) if self.is_prepared and is_few else usual

    def _step_cycles(self, rows: int, vectors: int) -> float:
        pairs = [pair for count in self.tile_counts for pair in tile_heights(count, rows)]
        return sum(n * costs.micro_kernel_cycles(self.target, h, vectors) for n, h in pairs)

    def _side(
        self, view: View, axes: Sequence[Sampling], matrix: Sequence[str], is_shared: bool
    ) -> Side:
        """`matrix` names the two axes that the tensor has in the products."""
        along, run = ("output", self.panel) if "output" in matrix else ("input", self.lanes)
        is_data, name = "tile" in matrix, view.buffer.name
        rows: dict[str, Index] = {"input": longest(self.inputs)}
        if is_data:
            rows = dict(self.blocks.longest)
        channels = round_up(longest(self.outputs if along == "output" else self.inputs), run)
        is_by_panel = is_shared and not is_data
        if is_by_panel:
            channels = self.panel

        # No patch is needed if there is no padding, and the channels come in whole runs.
        windows, patch = tuple(s.window for s in axes), None
        has_runs = view[along].holds_vectors(run) and view[along].size % run == 0
        if not has_runs or any(w.reads_padding for w in windows):
            sizes = {**rows, **{w.name: w.reach(rows.get(w.name, 1)) for w in windows}}
            patch = scratch(f"patch_{name}", self.dtype, sizes | {along: channels}, per_worker=True)

        shared: dict[str, Index] = {}
        if is_shared:
            counts = self.cuts.counts | {"output": self.outputs.tiles.count}
            shared = {"group": self.layer.groups, **{BLOCKS[n]: counts[n] for n in matrix}}
        by_stride = {name: count for s in axes for name, count in s.subgrids.items()}
        by_dilation = {name: count for s in axes for name, count in s.residues.items()}
        # The right factor is read in panels, and weights are transformed a panel at a time.
        has_panels = matrix[0] == "output" or not is_data
        if (
            self.is_gradient and not has_panels
        ):  # Each step along K is to a new row: keep them apart.
            channels = odd_lines(channels, self.dtype)

        def matrix_of(rows: Mapping[str, Index]) -> View:
            sizes = {**by_stride, **rows, **by_dilation}
            if has_panels:
                return scratch("", self.dtype, {along: channels, **sizes}, (along, run))
            return scratch("", self.dtype, {**sizes, along: channels})

        layout = space = matrix_of(rows)
        if (
            is_data and self.schedule.ranges
        ):  # A constant distance needs no register for each point.
            space = matrix_of({"tile": self.most_positions})
        # There is one such matrix for each point. A transform takes a cache line of each, so an odd
        # number of lines between the matrices keeps those in different cache sets.
        length = odd_lines(cast(Index, space.buffer.length), self.dtype)
        sizes = {**shared, **{s.point: len(s.matrix) for s in axes}, "element": length}
        whole = scratch(f"points_{name}", self.dtype, sizes, per_worker=not is_shared)
        whole = whole.at(element=0).with_axes(**layout.axes)
        if is_by_panel:
            stride = whole[BLOCKS["output"]].stride
            outputs = Axis(self.outputs.tiles.count * self.panel, stride, ((self.panel, 1),))
            whole = whole.at(**{BLOCKS["output"]: 0}).with_axes(output=outputs)
        vectors = 0 if is_data else self.panel // self.lanes
        return Side(view, tuple(axes), Patch(windows, patch), along, vectors, whole, is_shared)
