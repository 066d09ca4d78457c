"""The loop nest of the gradient of a convolution's weights.

It is a matrix product, in which rows are inputs and taps, columns are outputs, and K is the pixels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, fewest_loops
from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.index import Index, clamp, evaluate, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles, even_tiles, loop_count
from jitdnn.codegen.view import View
from jitdnn.kernels.blocks import describe_block, next_k_block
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
    # Blocks of pixels are the K blocks. A task has a part of them, and a block of the channels.
    pixels: Mapping[str, Blocks]
    parts: Blocks
    channels: Mapping[str, Blocks]
    # The axes that a register tile's rows span, flattened into one that is called row.
    row_axes: tuple[str, ...]
    rows_per_tile: int
    # The axis along the vectors: output, group, or the last spatial one, which is summed.
    vector_axis: str
    unroll: int
    # Whether it prefetches the next block of src and dst.
    prefetches: bool
    # The scratch to which a task packs its block of each tensor; None to work on that in place.
    packed_dst: View | None
    packed_weights: View | None

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("weight_gradient", part=self.parts.count, **self.channels):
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
                        self._sum_bias(k, dst, self.bias.at(**task), task, step > 0)
            if self.packed_weights:
                sweep(k, weights, sums)

    def _footprints(self, k: KernelBuilder, task: Mapping[str, Any], step: Index) -> list[View]:
        """What the next K block reads of src and dst."""
        later, number = next_k_block(k, step + 1, self.parts[task["part"]].size, self.parts)
        block = k.point(self.pixels, number)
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
        taps = {w.tap: w.taps for w in self.patch.windows if w.tap not in self.row_axes}
        rows = even_tiles(product(patch[name].size for name in self.row_axes), self.rows_per_tile)
        inputs = {} if "input" in self.row_axes else {"input": task["input"].size}
        last = self.patch.windows[-1]
        # With no patch, register tiles take only the pixels of a row that read no padding.
        has_edges = self.patch.space is None and last.reads_padding
        interior = {last.name: last.interior(block[last.name])} if has_edges else {}
        by_row, row_sums = (view.flattened("row", self.row_axes) for view in (patch, sums))
        loops = {**self._channel_loops(task), **taps, **inputs}
        prefetcher = Prefetcher(k, coming, loop_count(loops) * rows.count)
        for outer in k.nest(loops):
            pixels = self._real_pixels(block, outer) | interior
            for row in k.tiles("row", rows):
                prefetcher.take_turn()
                factors = [view.at(**outer, **pixels, row=row) for view in (by_row, dst)]
                accumulate(self._sum(k, factors), row_sums.at(**outer, row=row), continues)
            if not has_edges:
                continue
            # The pixels at the two ends of a row add to only some taps, one tap at a time.
            for edge in k.nest({last.tap: last.taps, "end": 2}):
                pixels = self._real_pixels(block, outer | edge)
                pixels[last.name] = _beside(interior[last.name], pixels[last.name], edge["end"])
                factors = [view.at(**outer, **edge, **pixels) for view in (patch, dst)]
                over = list(reversed(list(self.pixels)))
                columns = contract(k, factors, over, self.vector_axis, sums.dtype)
                accumulate(columns, sums.at(**outer, **edge), True)

    def _sum_bias(
        self, k: KernelBuilder, dst: View, bias: View, task: Mapping[str, Block], continues: Index
    ) -> None:
        for tile in k.nest(self._channel_loops(task)):
            accumulate(self._sum(k, [dst.at(**tile)]), bias.at(**tile), continues)

    def _sum(self, k: KernelBuilder, factors: list[View]) -> Tile:
        factors, over = fewest_loops(factors, list(self.pixels))
        return contract(k, factors, over, self.vector_axis, sum_type(self.dst.dtype), self.unroll)

    def _channel_loops(self, task: Mapping[str, Block]) -> dict[str, Index | Tiles]:
        if self.vector_axis == "group":
            return {"output": task["output"].size, "group": task["group"].tiles}
        return {"group": task["group"].size, "output": task["output"].tiles}

    def _real_pixels(self, block: Mapping[str, Block], tile: Mapping[str, Any]) -> dict[str, Span]:
        """Leaves out the pixels at which a register tile's tap lies in the padding."""
        spans = {}
        for w in self.patch.windows:
            if w.tap in tile and w.name != self.vector_axis:
                first = w.first_input(block[w.name].start) + tile[w.tap] * w.spacing
                spans[w.name] = w.inside(first, w.step, block[w.name].size)
        return spans

    def describe(self, sizes: Mapping[str, int]) -> str:
        src, weights, dst = (view.buffer.name for view in (self.src, self.weights, self.dst))
        columns = "group" if self.vector_axis == "group" else "output"
        rows = "taps and inputs" if len(self.row_axes) > 1 else "inputs"
        block = describe_block({**self.channels, **self.pixels}, sizes)
        text = (
            f"Correlate {src} with {dst} into {weights}, in register tiles of {self.rows_per_tile} "
            f"{rows} x {self.channels[columns].tiles.size} {columns}s with vectors along the "
            f"{self.vector_axis} axis, the form with the lowest estimated cost. A task works on "
            f"blocks that fit the L2 cache: {block}. {self.patch.describe(src)}"
        )
        if (parts := evaluate(self.parts.count, sizes)) > 1:
            text += f" Weights are few, so the pixels are split into {parts} parts."
        return text


def _beside(middle: Span, whole: Span, is_after: Index) -> Span:
    """The part of `whole` that lies before `middle`, or after it if `is_after` is 1 at run time."""
    before, after = (clamp(edge, whole.start, whole.stop) for edge in (middle.start, middle.stop))
    start = whole.start + is_after * (after - whole.start)
    return Span(start, before + is_after * (whole.stop - before) - start)
