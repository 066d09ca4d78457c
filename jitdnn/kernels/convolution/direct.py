"""The loop nest of a direct convolution of data, forward or backward.

It is a matrix product, in which rows are pixels, columns are outputs, and K is taps times inputs:

    for each task, which is a block of pixels, of groups and of outputs:
        for each K block, which is a block of inputs:
            copy what it reads of the source to a patch, and pack its weights
            for each subgrid, and each register tile:
                run the micro-kernel, `contract`, over taps and inputs, and add that to the sums
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, fewest_loops, share_of_panel
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, minimum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher, prefetch_lines, prefetch_tile
from jitdnn.codegen.sweep import finish, pack
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles, even_tiles, loop_count, tiles
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels.blocks import describe_block, next_k_block
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.window import Taps, Window

Task = Mapping[str, Block]
Place = dict[str, Any]
Loops = dict[str, "Index | Tiles"]


@dataclass(frozen=True)
class DirectConvolution:
    """dst[batch, group, output, pixel] = then(the sum of src * weights over taps and inputs)."""

    layer: Layer
    patch: Patch
    # The blocks that make the tasks, and the K blocks.
    grid: Mapping[str, Blocks]
    inputs: Blocks
    # If blocks are too few for the workers, so many tasks share the register tiles of each.
    shares: Index
    # The axes that a register tile spans, flattened into one that is called pixel.
    pixel_axes: tuple[str, ...]
    pixels_per_tile: int
    # Whether even tiles of that size are known to cover every block.
    is_covered: bool
    # The axis along the vectors: output, group or pixel.
    vector_axis: str
    unroll: int
    # How many pixels ahead to prefetch the data, where the hardware would not; or 0.
    lookahead: int
    # Whether it prefetches the whole of the next block of src and dst.
    prefetches: bool
    # The cache lines of each that one pass of the micro-kernel would then fetch; 0 if it may not.
    lines_ahead: tuple[int, int]
    # A task's scratch for its weights, and for its outputs by subgrid; None to work in place.
    packed_weights: View | None
    packed_dst: View | None

    @property
    def _subgrids(self) -> dict[str, int]:
        return {w.subgrid: w.subgrids for w in self.layer.windows}

    def emit(self, k: KernelBuilder) -> None:
        split = partial(split_subgrids, windows=self.layer.windows)
        for task in k.parallel("convolve", **self.grid, share=self.shares):
            share = task.pop("share")
            if self.packed_dst:
                sums = self.packed_dst.resized({name: block.size for name, block in task.items()})
                then = Epilogue()
            else:
                sums = split(self.layer.dst).at(**task)
                then = self.layer.then.viewed(split).at(**task)
            for inputs in k.blocks("input", self.inputs):
                self._add_k_block(k, task, share, inputs, sums, then)
            if self.packed_dst:
                self._unpack(k, sums, task)

    def _add_k_block(
        self, k: KernelBuilder, task: Task, share: Index, inputs: Block, sums: View, then: Epilogue
    ) -> None:
        channels = {name: task[name] for name in ("batch", "group", "output")} | {"input": inputs}
        zero = self.layer.zero_point
        patch = self.patch.fill(k, self.layer.src.at(**channels), task, zero)
        panels = pack(k, self.layer.weights.at(**channels), self.packed_weights)
        prefetcher, pixels = self._prefetcher(k, task, inputs), self._pixels(task)
        is_last = inputs.stop >= self.inputs.tiles.extent
        for subgrid in k.nest(self._subgrids):
            taps = {w: w.taps_of(subgrid[w.subgrid]) for w in self.layer.windows}
            src, weights = _of_subgrid(patch, panels, taps)
            src, results = self._flattened(src), self._flattened(sums.at(**subgrid))
            epilogue = then.at(**subgrid).viewed(self._flattened)
            for tile in self._register_tiles(k, task, pixels.in_blocks(self.shares)[share]):
                if self.lookahead:
                    self._prefetch_pixels(k, src, results, tile)
                if self.vector_axis == "output":
                    prefetch_tile(k, epilogue.at(**tile).operands, "pixel", "output")
                prefetcher.take_turn()
                where = (
                    tile | self._real_taps(task, tile, taps) if self.layer.skips_padding else tile
                )
                factors = [src.at(**where), weights.at(**where)]
                part = self._multiply(k, factors, tile, pixels, prefetcher)
                if zero:
                    part = zero.at(**task).at(**tile).taken_off(part, inputs.start < 1)
                accumulate(part, results.at(**tile), inputs.start > 0, is_last, epilogue.at(**tile))

    def _multiply(
        self,
        k: KernelBuilder,
        factors: list[View],
        tile: Place,
        pixels: Tiles,
        prefetcher: Prefetcher,
    ) -> Tile:
        factors, over = fewest_loops(factors, [*self.layer.taps, "input"])
        ahead: list[View | None] = [*prefetcher.flows(over[-1], factors[0][over[-1]].size)]
        # The tiles that use one panel of weights prefetch the next.
        if self.vector_axis == "output" and not self.packed_weights:
            next_panel = factors[1].at(output=Span(tile["output"].size, tile["output"].size))
            ahead.append(share_of_panel(next_panel, "input", tile["pixel"], pixels, self.unroll))
        # A pixel at an edge has a run-time count of taps, which is too short to unroll.
        unroll = 1 if self.layer.windows[-1].name in tile else self.unroll
        return contract(k, factors, over, self.vector_axis, self.layer.sum_type, unroll, ahead)

    def _flattened(self, view: View) -> View:
        return view.flattened("pixel", self.pixel_axes)

    def _prefetcher(self, k: KernelBuilder, task: Task, inputs: Block) -> Prefetcher:
        if not self.prefetches:
            return Prefetcher(k, [], 1)
        later, start = next_k_block(k, inputs.stop, self.inputs.tiles.extent)
        src = self.layer.src.at(batch=later["batch"], group=later["group"])
        src = self.patch.footprint(src.at(input=Span(start, inputs.size)), later)
        dst = split_subgrids(self.layer.dst, self.layer.windows).at(**later)
        outer, inner = self._loops(task)
        turns = loop_count({**outer, **inner, "pixel": self._pixels(task), **self._subgrids})
        return Prefetcher(k, [src, dst], turns, self.lines_ahead)

    def _pixels(self, task: Task) -> Tiles:
        pixels = product(task[name].size for name in self.pixel_axes)
        if self.vector_axis == "pixel":
            return tiles(pixels, self.pixels_per_tile)
        return even_tiles(pixels, self.pixels_per_tile, self.is_covered)

    def _loops(self, task: Task) -> tuple[Loops, Loops]:
        """The loops outside that over the tiles of pixels, and the loops inside it."""
        tiled = "group", "output", *self.pixel_axes
        rows = {name: block.size for name, block in task.items() if name not in tiled}
        groups, outputs = task["group"], task["output"]
        if self.vector_axis == "output":
            return {"group": groups.size, "output": outputs.tiles, **rows}, {}
        if self.vector_axis == "pixel":
            return {"group": groups.size, **rows}, {"output": outputs.tiles}
        return {"output": outputs.size, **rows}, {"group": groups.tiles}

    def _register_tiles(self, k: KernelBuilder, task: Task, pixels: Block) -> Iterator[Place]:
        outer_loops, inner_loops = self._loops(task)
        for outer in k.nest(outer_loops):
            for span in self._pixel_spans(k, task, pixels):
                for inner in k.nest(inner_loops):
                    yield outer | span | inner

    def _pixel_spans(self, k: KernelBuilder, task: Task, pixels: Block) -> Iterator[Place]:
        row = self.layer.windows[-1]
        if self.patch.space or not row.reads_padding:
            yield from ({"pixel": s.moved(pixels.start)} for s in k.tiles("pixel", pixels.tiles))
            return
        # With no patch, tiles cover the pixels that read no padding. The rest go one at a time.
        interior = row.interior(task[row.name])
        size = self.pixels_per_tile
        covered = interior.size // size * size
        for tile in k.range("pixel", covered // size):
            yield {"pixel": Span(interior.start + tile * size, size)}
        for edge in k.range("edge", pixels.size - covered):
            position = edge + (edge >= interior.start) * covered  # This skips the covered pixels.
            yield {"pixel": Span(position, 1), row.name: position}

    def _real_taps(self, task: Task, tile: Place, taps: Mapping[Window, Taps]) -> dict[str, Span]:
        """Leaves out the taps for which all of a register tile's pixels read padding."""
        spans, (outermost, *inner) = {}, self.pixel_axes
        for w in self.layer.windows:
            if w.name in tile:
                first = last = tile[w.name]
            elif w.name == outermost and inner:
                row = product(task[name].size for name in inner)
                first, last = tile["pixel"].start // row, (tile["pixel"].stop - 1) // row
            else:
                continue
            start = w.first_input(task[w.name].start) + taps[w].shift * w.spacing
            step, count = w.shift_step * w.spacing, taps[w].count
            spans[w.tap] = w.inside(start + first * w.step, step, count, start + last * w.step)
        return spans

    def _prefetch_pixels(self, k: KernelBuilder, patch: View, sums: View, tile: Place) -> None:
        # Only a window's last few taps read inputs that no earlier pixel has read.
        newest = patch.at(**{w.tap: w.new_shifts(patch[w.tap].size) for w in self.layer.windows})
        later = {**tile, "pixel": tile["pixel"].moved(self.lookahead)}
        for view in newest, sums:
            prefetch_lines(k, view.at(**later, input=0), "group")

    def _unpack(self, k: KernelBuilder, sums: View, task: Task) -> None:
        """Takes a task's sums from scratch to dst, interleaving the subgrids."""
        where: dict[str, Span] = dict(task)
        for w in self.layer.windows:
            start, size = task[w.name].start * w.subgrids, task[w.name].size * w.subgrids
            if w.outputs % w.subgrids != 0:
                size = minimum(size, w.outputs - start)
            where[w.name] = Span(start, size)
            blocks = ((w.subgrids, sums[w.subgrid].stride),) if w.subgrids > 1 else ()
            interleaved = Axis(size, sums[w.name].stride, blocks)
            sums = sums.at(**{w.subgrid: 0}).with_axes(**{w.name: interleaved})
        finish(k, self.layer.dst.at(**where), sums, self.layer.then.at(**where))

    def describe(self, sizes: Mapping[str, int]) -> str:
        src, weights, dst = self.layer.names
        channels = "group" if self.vector_axis == "group" else "output"
        block = describe_block({**self.grid, "input at a time": self.inputs}, sizes)
        text = (
            f"Convolve {src} with {weights} into {dst}, in register tiles of "
            f"{self.pixels_per_tile} pixels x {self.grid[channels].tiles.size} {channels}s with "
            f"{self.vector_axis}s along the vectors, the form with the lowest estimated cost. "
            f"Blocks that fit the L2 cache make a task: {block}. {self.patch.describe(src)}"
        )
        if (subgrids := loop_count(self._subgrids)) != 1:
            text += f" Outputs fall into {subgrids} subgrids, each with its own taps."
        if self.packed_weights:
            text += " It packs its own weights, as few tasks share them."
        if self.packed_dst:
            text += " Outputs pass through scratch, as whole vectors."
        return text


def split_subgrids(dst: View, windows: tuple[Window, ...]) -> View:
    """With each spatial axis as two: positions and subgrids."""
    if not any(w.name in dst.axes for w in windows):
        return dst
    for w in windows:
        subgrids = Axis(w.subgrids, dst[w.name].stride)
        dst = dst.stepped(w.name, 0, w.positions, w.subgrids).with_axes(**{w.subgrid: subgrids})
    return dst


def _of_subgrid(patch: View, weights: View, taps: Mapping[Window, Taps]) -> tuple[View, View]:
    """Both factors, narrowed to the taps of one subgrid."""
    for w, own in taps.items():
        if patch[w.tap].size == w.shifts:
            patch = patch.stepped(w.tap, own.shift, own.count, w.shift_step)
        else:  # The patch has only the used shifts, which are numbered as the weights are.
            patch = patch.stepped(w.tap, own.weight, own.count, w.weight_step)
        weights = weights.stepped(w.tap, own.weight, own.count, w.weight_step)
    return patch, weights
