"""The loop nest of the gradient of a convolution's weights.

It is a matrix product, in which rows are inputs and taps, columns are outputs, and K is the pixels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, fewest_loops
from jitdnn.codegen.index import Index, clamp, evaluate, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Blocks, Span, Tiles, even_tiles, loop_count
from jitdnn.codegen.view import View
from jitdnn.kernels.blocks import describe_block, next_k_block
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.patch import Patch

Place = Mapping[str, Any]


@dataclass(frozen=True)
class WeightGradient:
    """weights[group, output, input, tap] = the sum of src * dst over pixels; bias sums dst alone.

    With several `parts`, weights and bias have a `part` axis, which a later step sums over.
    """

    layer: Layer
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
            weights = self.layer.weights.at(**task)
            sums = self.packed_weights.resized(weights.sizes) if self.packed_weights else weights
            for step in k.range("block", self.parts[task["part"]].size):
                dst = self._add_k_block(k, task, step, sums)
                if self.layer.bias:
                    bias = self.layer.bias.at(**task)
                    # Tasks that differ only in their inputs have the same bias, so one sums it.
                    with k.when(task["input"].start < 1):
                        for tile in k.nest(self._channel_loops(task)):
                            accumulate(self._sum(k, [dst.at(**tile)]), bias.at(**tile), step > 0)
            if self.packed_weights:
                sweep(k, weights, sums)

    def _footprints(self, k: KernelBuilder, task: Place, step: Index) -> list[View]:
        """What the next K block reads of src and dst."""
        later, number = next_k_block(k, step + 1, self.parts[task["part"]].size, self.parts)
        block = k.point(self.pixels, number)
        src = self.layer.src.at(**later, batch=block["batch"])
        return [self.patch.footprint(src, block), self.layer.dst.at(**later, **block)]

    def _add_k_block(self, k: KernelBuilder, task: Place, step: Index, sums: View) -> View:
        """Returns the block of dst, which it may have packed."""
        block = k.point(self.pixels, self.parts[task["part"]].start + step)
        patch = self.patch.fill(k, self.layer.src.at(**task, batch=block["batch"]), block)
        dst = pack(k, self.layer.dst.at(**task, **block), self.packed_dst)
        taps = {w.tap: w.taps for w in self.layer.windows if w.tap not in self.row_axes}
        rows = even_tiles(product(patch[name].size for name in self.row_axes), self.rows_per_tile)
        inputs = {} if "input" in self.row_axes else {"input": task["input"].size}
        last = self.layer.windows[-1]
        # With no patch, register tiles take only the pixels of a row that read no padding.
        has_edges = self.patch.space is None and last.reads_padding
        interior = {last.name: last.interior(block[last.name])} if has_edges else {}
        by_row, row_sums = (view.flattened("row", self.row_axes) for view in (patch, sums))
        loops = {**self._channel_loops(task), **taps, **inputs}
        coming = self._footprints(k, task, step) if self.prefetches else []
        prefetcher = Prefetcher(k, coming, loop_count(loops) * rows.count)
        for outer in k.nest(loops):
            pixels = self._real_pixels(block, outer) | interior
            for row in k.tiles("row", rows):
                prefetcher.take_turn()
                factors = [view.at(**outer, **pixels, row=row) for view in (by_row, dst)]
                accumulate(self._sum(k, factors), row_sums.at(**outer, row=row), step > 0)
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
        return dst

    def _sum(self, k: KernelBuilder, factors: list[View]) -> Tile:
        factors, over = fewest_loops(factors, list(self.pixels))
        return contract(k, factors, over, self.vector_axis, self.layer.sum_type, self.unroll)

    def _channel_loops(self, task: Place) -> dict[str, Index | Tiles]:
        if self.vector_axis == "group":
            return {"output": task["output"].size, "group": task["group"].tiles}
        return {"group": task["group"].size, "output": task["output"].tiles}

    def _real_pixels(self, block: Place, tile: Place) -> dict[str, Span]:
        """Leaves out the pixels at which a register tile's tap lies in the padding."""
        spans = {}
        for w in self.layer.windows:
            if w.tap in tile and w.name != self.vector_axis:
                first = w.first_input(block[w.name].start) + tile[w.tap] * w.spacing
                spans[w.name] = w.inside(first, w.step, block[w.name].size)
        return spans

    def describe(self, sizes: Mapping[str, int]) -> str:
        src, weights, dst = self.layer.names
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
