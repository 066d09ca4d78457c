"""The loop nest of backward weights: each weight sums, over pixels, what it connects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, fewest_loops
from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.index import Index, clamp, evaluate, minimum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles, even_tiles, loop_count
from jitdnn.codegen.view import View
from jitdnn.kernels.convolution.patch import Patch


@dataclass(frozen=True)
class WeightGradient:
    """weights[group, output, input, tap] = the sum of src * dst over pixels; bias sums dst alone.

    With several `parts`, weights and bias have a `part` axis, which a later step sums over.
    """

    src: View
    weights: View
    bias: View | None
    dst: View
    patch: Patch
    # A task is a part of the blocks of pixels, and a block of groups, of outputs and of inputs.
    pixels: Mapping[str, Blocks]
    parts: Blocks
    channels: Mapping[str, Blocks]
    # The axes that a register tile runs through as if they were one, called row.
    flat: tuple[str, ...]
    rows_per_tile: int
    # The axis along the vectors: output, group, or the last spatial one, which is summed.
    lanes: str
    unroll: int
    # Whether it prefetches the next block of src and dst.
    prefetches: bool
    # Where a task keeps its block of each tensor, unless it works on the tensor in place.
    packed_dst: View | None
    packed_weights: View | None

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("correlate", part=self.parts.count, **self.channels):
            part, weights = self.parts[task["part"]], self.weights.at(**task)
            sums = self.packed_weights.resized(weights.sizes) if self.packed_weights else weights
            for step in k.range("block", part.size):
                block = k.point(self.pixels, part.start + step)
                src = self.src.at(**task, batch=block["batch"])
                patch = self.patch.fill(k, src, block)
                dst = pack(k, self.dst.at(**task, **block), self.packed_dst)
                coming = self._footprints(k, task, step) if self.prefetches else []
                self._multiply(k, patch, dst, sums, task, block, step > 0, coming)
                if self.bias:
                    with k.when(task["input"].start < 1):
                        self._add_up(k, dst, self.bias.at(**task), task, step > 0)
            if self.packed_weights:
                sweep(k, weights, sums)

    def _footprints(self, k: KernelBuilder, task: Mapping[str, Any], step: Index) -> list[View]:
        """What the next step reads of src and dst."""
        is_last = step + 1 >= self.parts[task["part"]].size
        later = k.later_task(is_last)
        block = k.point(self.pixels, self.parts[later["part"]].start + (step + 1) * (1 - is_last))
        src = self.src.at(**later, batch=block["batch"])
        return [self.patch.footprint(src, block), self.dst.at(**later, **block)]

    def _multiply(
        self,
        k: KernelBuilder,
        patch: View,
        dst: View,
        sums: View,
        task: Mapping[str, Block],
        block: Mapping[str, Block],
        continues: Index,
        coming: list[View],
    ) -> None:
        taps = {w.tap: w.taps for w in self.patch.windows if w.tap not in self.flat}
        rows = even_tiles(product(patch[name].size for name in self.flat), self.rows_per_tile)
        inputs = {} if "input" in self.flat else {"input": task["input"].size}
        width = self.patch.windows[-1]
        has_edges = self.patch.space is None and width.overhangs
        interior = {width.name: width.interior(block[width.name])} if has_edges else {}
        by_row, row_sums = (view.flattened("row", self.flat) for view in (patch, sums))
        loops = {**self._channel_loops(task), **taps, **inputs}
        prefetcher = Prefetcher(k, coming, loop_count(loops) * rows.count)
        for outer in k.nest(loops):
            real = self._real_pixels(block, outer)
            for row in k.tiles("row", rows):
                prefetcher.take_turn()
                factors = [v.at(**outer, **real | interior, row=row) for v in (by_row, dst)]
                accumulate(self._sum(k, factors), row_sums.at(**outer, row=row), continues)
            # In place, the pixels at each end of a row add to only some taps, one tap at a time.
            for edge in k.nest({width.tap: width.taps, "end": 2}) if has_edges else ():
                reached = self._real_pixels(block, outer | edge)
                span = _beside(interior[width.name], reached[width.name], edge["end"])
                factors = [
                    v.at(**outer, **edge, **reached | {width.name: span}) for v in (patch, dst)
                ]
                columns = contract(k, factors, list(self.pixels)[::-1], self.lanes, sums.dtype)
                accumulate(columns, sums.at(**outer, **edge), True)

    def _add_up(
        self, k: KernelBuilder, dst: View, bias: View, task: Mapping[str, Block], continues: Index
    ) -> None:
        for tile in k.nest(self._channel_loops(task)):
            accumulate(self._sum(k, [dst.at(**tile)]), bias.at(**tile), continues)

    def _sum(self, k: KernelBuilder, factors: list[View]) -> Tile:
        factors, over = fewest_loops(factors, list(self.pixels))
        return contract(k, factors, over, self.lanes, sum_type(self.dst.dtype), self.unroll)

    def _channel_loops(self, task: Mapping[str, Block]) -> dict[str, Index | Tiles]:
        if self.lanes == "group":
            return {"output": task["output"].size, "group": task["group"].tiles}
        return {"group": task["group"].size, "output": task["output"].tiles}

    def _real_pixels(self, block: Mapping[str, Block], tile: Mapping[str, Any]) -> dict[str, Span]:
        """Leaves out the pixels at which a tile's tap lies in the padding."""
        spans = {}
        for w in self.patch.windows:
            if w.tap in tile and w.name != self.lanes:
                first = block[w.name].start * w.step + w.lowest + tile[w.tap] * w.grain
                spans[w.name] = w.inside(first, w.step, block[w.name].size)
        return spans

    def describe(self, sizes: Mapping[str, int]) -> str:
        src, weights, dst = (view.buffer.name for view in (self.src, self.weights, self.dst))
        columns = "group" if self.lanes == "group" else "output"
        block = ", ".join(
            f"{name} {evaluate(minimum(blocks.longest, blocks.tiles.extent), sizes)}"
            for name, blocks in {**self.channels, **self.pixels}.items()
        )
        parts = evaluate(self.parts.count, sizes)
        return (
            f"Correlate {src} with {dst} into {weights}, in register tiles of {self.rows_per_tile} "
            f"{'taps and ' * (len(self.flat) > 1)}inputs x {self.channels[columns].tiles.size} "
            f"{columns}s with vectors along the {self.lanes} axis, the form with the lowest "
            f"estimated cost. A task works on blocks that fit the L2 cache: {block}. "
            + self.patch.describe(src)
            + f" Weights are few, so the pixels are split into {parts} parts." * (parts > 1)
        )


def _beside(middle: Span, whole: Span, is_after: Index) -> Span:
    """The part of `whole` that lies before `middle`, or after it."""
    before, after = (clamp(edge, whole.start, whole.stop) for edge in (middle.start, middle.stop))
    start = whole.start + is_after * (after - whole.start)
    return Span(start, before + is_after * (whole.stop - before) - start)
