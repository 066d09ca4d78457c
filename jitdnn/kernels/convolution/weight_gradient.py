"""The loop nest of the gradient of a convolution's weights.

It is a matrix product, in which rows are inputs and taps, columns are outputs, and K is the pixels.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, fewest_loops
from jitdnn.codegen.index import Index, evaluate, minimum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Blocks, Span, Tiles, even_tiles, loop_count
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels.blocks import describe_block, next_k_block
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.window import Window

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
    # If micro-kernels do that as they go along the pixels, the lines of each in one pass.
    lines_ahead: tuple[int, int] | None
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

    def _prefetcher(
        self, k: KernelBuilder, task: Place, step: Index, block: Place, turns: Index
    ) -> Prefetcher:
        """For the next K block: what tiles fetch before they start, and as they go along K."""
        if not self.prefetches:
            return Prefetcher(k, [], 1)
        later, number = next_k_block(k, step + 1, self.parts[task["part"]].size, self.parts)
        coming = k.point(self.pixels, number)
        src, dst = self.layer.src.at(**later, batch=coming["batch"]), self.layer.dst.at(**later)
        if not self.lines_ahead:
            return Prefetcher(k, [self.patch.footprint(src, coming), dst.at(**coming)], turns)
        windows, prefetcher = self.layer.windows, Prefetcher(k, [], 1)
        src = Patch(windows, None).over(src, coming)
        # Only a window's last few taps read inputs that no earlier pixel has read.
        newest = {w.tap: w.new_shifts(w.taps) for w in windows}
        for view, lines in zip((src.at(**newest), dst.at(**coming)), self.lines_ahead, strict=True):
            view = view.resized({name: span.size for name, span in block.items()})
            view = view.with_axes(unrolled=Axis(self.unroll, view[windows[-1].name].stride))
            prefetcher.track(view, block, lines)
        return prefetcher

    def _add_k_block(self, k: KernelBuilder, task: Place, step: Index, sums: View) -> View:
        """Returns the block of dst, which it may have packed."""
        block = k.point(self.pixels, self.parts[task["part"]].start + step)
        patch = self.patch.fill(k, self.layer.src.at(**task, batch=block["batch"]), block)
        dst = pack(k, self.layer.dst.at(**task, **block), self.packed_dst)
        taps = {w.tap: w.taps for w in self.layer.windows if w.tap not in self.row_axes}
        rows = even_tiles(product(patch[name].size for name in self.row_axes), self.rows_per_tile)
        inputs = {} if "input" in self.row_axes else {"input": task["input"].size}
        last = self.layer.windows[-1]
        # With no patch, a tile of several taps takes the pixels at the ends of a row one by one.
        has_edges = self.patch.space is None and last.reads_padding and last.tap in self.row_axes
        interior = {last.name: last.interior(block[last.name])} if has_edges else {}
        by_row, row_sums = (view.flattened("row", self.row_axes) for view in (patch, sums))
        loops = {**self._channel_loops(task), **taps, **inputs}
        prefetcher = self._prefetcher(k, task, step, block, loop_count(loops) * rows.count)
        for outer in k.nest(loops):
            pixels = self._real_pixels(block, outer)
            views = [view.at(**outer) for view in (row_sums, by_row, dst)]
            for row in k.tiles("row", rows):
                prefetcher.take_turn()
                ahead = prefetcher.tracks()
                self._add(k, [*views, *ahead], pixels | interior | {"row": row}, step > 0)
                if has_edges:
                    for edge in _edges(k, last, block[last.name], row):
                        self._add(k, views, pixels | edge, True)
        return dst

    def _add(self, k: KernelBuilder, views: list[View], tile: Place, continues: Index) -> None:
        """`views` has the sums, the two factors, and then anything to prefetch."""
        sums, src, dst, *ahead = (view.at(**tile) for view in views)
        accumulate(self._sum(k, [src, dst], ahead), sums, continues)

    def _sum(self, k: KernelBuilder, factors: list[View], ahead: Sequence[View] = ()) -> Tile:
        views, over = fewest_loops([*factors, *ahead], list(self.pixels))
        factors, ahead = views[: len(factors)], views[len(factors) :]
        return contract(k, factors, over, self.vector_axis, self.layer.sum_type, self.unroll, ahead)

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


def _edges(k: KernelBuilder, w: Window, block: Span, taps: Span) -> Iterator[dict[str, Span]]:
    """Each position of a block that reads padding, with those of a tile's taps that do not."""
    interior = w.interior(block)
    for edge in k.range("edge", block.size - interior.size):
        position = edge + (edge >= interior.start) * interior.size  # This skips the interior.
        first = w.first_input(block.start + position) + taps.start * w.spacing
        real = w.inside(first, w.spacing, taps.size)
        count = minimum(k.index("taps", k.integer(real.size)), taps.size)
        with k.when(count):
            yield {w.name: Span(position, 1), "row": Span(taps.start + real.start, count)}
