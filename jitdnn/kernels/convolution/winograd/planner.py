"""Plans Winograd's algorithm: the size of its tiles, its blocks, and what tasks share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import cast

from jitdnn.codegen.index import Index, ceil_div, clamp, round_up
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import Blocks, can_cover, tiles
from jitdnn.codegen.view import View, odd_lines
from jitdnn.kernels.convolution.blocking import block_pixels
from jitdnn.kernels.convolution.layer import Layer, at_most, longest
from jitdnn.kernels.convolution.winograd.sampling import Sampling, phases, residues, samplings
from jitdnn.kernels.convolution.winograd.side import Side
from jitdnn.kernels.convolution.winograd.spaces import patch_for, points_for
from jitdnn.kernels.convolution.winograd.step import BLOCKS, Winograd, block_counts
from jitdnn.kernels.convolution.winograd.tiles import CONSTRAINT, Tiling, tilings
from jitdnn.kernels.register_tiles import most_rows, panel_width, unroll_for
from jitdnn.kernels.schedule import SERVER_CORES, Schedule
from jitdnn.kernels.steps import Sum

# Enough tiles to multiply while the points of the weights, or of their sums, pass by.
_TILES = 30
# Enough inputs to repay adding to the sums.
_INPUTS = 64
# Larger blocks of channels would repeat fewer transforms, but crowd the cache.
_OUTPUTS, _GRADIENT_CHANNELS = 256, 128
# A part of the tiles must repay transforming and adding up one more copy of the weights.
_SHORTEST_PART = 96
# Cycles to write a shared vector, in all up to `_NEAR` times the L2 cache, and beyond that. Each
# reading, which overlaps with multiplying, costs a fifth as much.
_NEAR, _SHARING_CYCLES = 8, (3, 12)
# A direct sum is more accurate and compiles sooner, so it wins unless this is clearly faster.
_MARGIN = 1.15
# In L2 caches, the scratch for one task and for all.
_MOST_OWN, _MOST_SHARED = 8, 128
_COUNTS = range(1, 1 << 12)


def plan_winograd(schedule: Schedule, layer: Layer, is_gradient: bool) -> None:
    tiling = schedule.cheapest("tile", tilings(schedule, layer, is_gradient), CONSTRAINT)
    if is_gradient:
        best = _Schedule(schedule.trial(), layer, tiling, True, shared=None)
    else:
        schedules = {
            n: _Schedule(schedule.trial(), layer, tiling, False, n) for n in ("weights", "src")
        }
        best = schedule.cheapest("shares", schedules, "those are the two factors")
    best.add_steps()
    schedule.adopt(best.schedule)


class _Schedule:
    """`shared` names the factor that is transformed once for all tasks.

    Sharing the weights suits many tiles, and sharing the source few. Their gradient shares none.
    """

    def __init__(
        self,
        schedule: Schedule,
        layer: Layer,
        tiling: Tiling,
        is_gradient: bool,
        shared: str | None,
    ) -> None:
        self.schedule, self.layer, self.tiling, self.shared = schedule, layer, tiling, shared
        self.is_gradient, self.dtype, target = is_gradient, layer.sum_type, schedule.target
        self.row, self.term = ("input", "tile") if self.is_gradient else ("tile", "input")
        self.width = target.lanes(self.dtype)
        self.panel = cast(int, round_up(layer.outputs, self.width))
        self.panel = min(self.panel, panel_width(target, self.dtype))
        self.of_src, self.of_weights, self.of_dst = zip(
            *map(samplings, layer.windows, tiling.sizes), strict=True
        )
        self.residues = math.prod(map(residues, layer.windows))

        inputs, outputs, most_tiles = self._block_sizes()
        self.inputs = at_most(tiles(layer.inputs, self.width), inputs)
        self.outputs = at_most(tiles(layer.outputs, self.panel), outputs)
        self.blocks = block_pixels(
            schedule,
            layer.src["batch"].size,
            [s.window for s in self.of_src],
            lambda lengths: math.prod(lengths.values()) * self.residues <= most_tiles,
            row_grain=1,
        )
        self.counts = block_counts(self.blocks.grid, self.inputs, self.outputs)

    def _block_sizes(self) -> list[int]:
        src_phases, dst_phases = phases(self.layer.windows)
        sizes = {"inputs": _INPUTS, "outputs": _OUTPUTS // dst_phases, "tiles": _TILES}
        if self.is_gradient:
            sizes |= {"inputs": _GRADIENT_CHANNELS // src_phases, "outputs": _GRADIENT_CHANNELS}
        elif self.shared == "src":
            # As many tiles as keep their sums in the cache, to use each transformed weight often.
            sums = self.tiling.points * dst_phases * self.panel * self.dtype.itemsize
            sizes |= {
                "outputs": self.panel,
                "tiles": max(_TILES, self.schedule.target.l2_bytes // 2 // sums),
            }
        return [
            self.schedule.choose.number(
                f"block_{field}", max(size, 1), _COUNTS, "it is the most in a block"
            )
            for field, size in sizes.items()
        ]

    @cached_property
    def cycles(self) -> float:
        tiling, counts = self.tiling, {n: self.schedule.value(c) for n, c in self.counts.items()}
        cycles = tiling.product_cycles + tiling.result.cycles * self.schedule.value(
            self.parts.count
        )
        near = _NEAR * self.schedule.target.l2_bytes // self.schedule.target.vector_bytes
        for factor, name, users in (
            (tiling.src, "src", counts["output"]),
            (tiling.right, "weights", counts[self.row]),
        ):
            sharing = factor.vectors * _SHARING_CYCLES[factor.vectors > near] * (1 + users / 5)
            cycles += factor.cycles + sharing if name == self.shared else factor.cycles * users
        # Past the limit, both the transforms and the products wait for memory.
        return cycles * max(1, self._crowding) ** 2

    @property
    def _crowding(self) -> float:
        """Scratch over its limit, which a large dilation or stride can pass many times over."""
        tiling, target = self.tiling, self.schedule.target
        src_phases, dst_phases = phases(self.layer.windows)
        channels = longest(self.inputs) * src_phases + longest(self.outputs) * dst_phases
        own = math.prod(self.blocks.shapes[-1].values()) * self.residues * tiling.points * channels
        shared = {"src": tiling.src.vectors, "weights": tiling.right.vectors, None: 0}[self.shared]
        caches = self.dtype.itemsize / target.l2_bytes
        return max(own / _MOST_OWN, shared * self.width / _MOST_SHARED) * caches

    @cached_property
    def parts(self) -> Blocks:
        """With fewer blocks of weights than a large server has cores, tiles are split too."""
        count: Index = 1
        if self.is_gradient:
            tasks = self.layer.groups * self.inputs.count * self.outputs.count
            most = min(self.tiling.tiles // _SHORTEST_PART, SERVER_CORES // cast(int, tasks))
            if (wanted := min(most, self.schedule.value(self.counts["tile"]))) > 1:
                count = self.schedule.run_time_size("parts", wanted)
        return tiles(self.counts[self.term], 1).in_blocks(count)

    @cached_property
    def outputs_per_task(self) -> Blocks:
        """Smaller blocks repeat the source's transform, so they are only for idle workers."""
        cut = self.outputs.tiles
        others = self.layer.groups * self.parts.count * self.counts[self.row]
        if self.outputs.count == cut.count:
            return self.outputs
        return cut.in_blocks(clamp(ceil_div(WORKERS, others), self.outputs.count, cut.count))

    def add_steps(self) -> None:
        layer, schedule, weights = self.layer, self.schedule, self.layer.weights
        if self.parts.count != 1:
            weights = layer.weight_parts(self.parts.count, ("output", self.panel))
        filters = weights.renamed(**{w.tap: w.name for w in layer.windows})
        right, result = (filters, self.of_weights), (layer.dst, self.of_dst)
        if self.is_gradient:
            right, result = result, right
            schedule.sum(layer.dst, layer.bias)
        step = Winograd(
            self._side(layer.src, self.of_src, (self.row, self.term), self.shared == "src"),
            self._side(*right, ("output", self.term), self.shared == "weights"),
            self._side(*result, (self.row, "output"), is_shared=False),
            layer.then,
            self.row,
            self.term,
            self.blocks.grid,
            self.inputs,
            self.outputs_per_task,
            self.parts,
            self._rows_per_tile(),
            unroll_for(schedule.target, self.dtype),
            schedule.prefetches(schedule.overflows_l2(layer.src, layer.weights, layer.dst)),
        )
        schedule.add(step, _MARGIN * self.cycles)
        if self.parts.count != 1:
            schedule.add(Sum(weights, layer.weights), schedule.elements(weights) / 4)

    def _rows_per_tile(self) -> int:
        """The most that lets tiles of two heights cover every block."""
        if self.is_gradient:
            counts = {cast(int, self.inputs[n].size) for n in range(cast(int, self.inputs.count))}
        else:
            counts = {math.prod(shape.values()) * self.residues for shape in self.blocks.shapes}
        heights = range(most_rows(self.schedule.target, self.panel // self.width), 0, -1)
        return next(h for h in heights if all(can_cover(count, h) for count in counts))

    def _side(
        self, view: View, axes: Sequence[Sampling], matrix: Sequence[str], is_shared: bool
    ) -> Side:
        """`matrix` names the two axes that the tensor has in the products."""
        lanes, run = ("output", self.panel) if "output" in matrix else ("input", self.width)
        is_data = "tile" in matrix
        rows = dict(self.blocks.longest) if is_data else {"input": longest(self.inputs)}
        channels = round_up(longest(self.outputs if lanes == "output" else self.inputs), run)
        patch = patch_for(view, axes, rows, (lanes, channels), run, self.dtype)

        shared: dict[str, Index] = {}
        if is_shared:
            counts = self.counts | {"output": self.outputs_per_task.count}
            shared = {"group": self.layer.groups, **{BLOCKS[n]: counts[n] for n in matrix}}
            channels = self.outputs_per_task.longest if lanes == "output" else channels
        # The right factor is read in panels, and weights are transformed a panel at a time.
        panel = run if matrix[0] == "output" or not is_data else None
        if not panel and self.is_gradient:
            channels = odd_lines(channels, self.dtype)  # Each term is then in another row.
        at_points = points_for(view, axes, rows, (lanes, channels), panel, self.dtype, shared)
        vectors = 0 if is_data else self.panel // self.width
        return Side(view, tuple(axes), patch, lanes, vectors, at_points, is_shared)
