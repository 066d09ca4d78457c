"""The loop nest of forward and backward data: each output gathers the inputs in its window."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, fewest_loops, share_of_panel
from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, evaluate, minimum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.sweep import finish, pack
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles, even_tiles, loop_count, tiles
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.window import Taps, Window

Task = Mapping[str, Block]
Loops = dict[str, "Index | Tiles"]


@dataclass(frozen=True)
class DirectConvolution:
    """dst[batch, group, output, pixel] = then(the sum of src * weights over taps and inputs)."""

    src: View
    weights: View
    then: Epilogue
    dst: View
    patch: Patch
    # A task is a block of pixels, of groups and of outputs. It takes a block of inputs at a time.
    grid: Mapping[str, Blocks]
    inputs: Blocks
    # The axes that a register tile runs through as if they were one, called pixel.
    flat: tuple[str, ...]
    pixels_per_tile: int
    # The axis along the vectors: output, group or pixel.
    lanes: str
    unroll: int
    # How many pixels ahead to prefetch the data, where the hardware would not; or 0.
    lookahead: int
    # Whether it prefetches the whole of the next block of src and dst.
    prefetches: bool
    # Where a task keeps its weights, and its outputs phase by phase, unless it works in place.
    packed_weights: View | None
    packed_dst: View | None

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.patch.windows

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("convolve", **self.grid):
            channels = {name: task[name] for name in ("batch", "group", "output")}
            src, weights = self.src.at(**channels), self.weights.at(**channels)
            if self.packed_dst:
                sums = self.packed_dst.resized({name: block.size for name, block in task.items()})
                then = Epilogue()
            else:
                sums = split_phases(self.dst, self.windows).at(**task)
                then = self.then.viewed(partial(split_phases, windows=self.windows)).at(**task)
            for inputs in k.blocks("input", self.inputs):
                patch = self.patch.fill(k, src.at(input=inputs), task)
                panels = pack(k, weights.at(input=inputs), self.packed_weights)
                prefetcher = self._prefetcher(k, task, inputs)
                for phase in k.nest({w.phase: w.phases for w in self.windows}):
                    taps = {w: w.taps_of(phase[w.phase]) for w in self.windows}
                    factors = _of_phase(patch, panels, taps)
                    results = sums.at(**phase), then.at(**phase)
                    self._multiply(k, *factors, *results, task, taps, inputs, prefetcher)
            if self.packed_dst:
                self._unpack(k, sums, task)

    def _multiply(
        self,
        k: KernelBuilder,
        patch: View,
        weights: View,
        sums: View,
        then: Epilogue,
        task: Task,
        taps: Mapping[Window, Taps],
        inputs: Block,
        prefetcher: Prefetcher,
    ) -> None:
        patch, sums = (view.flattened("pixel", self.flat) for view in (patch, sums))
        then = then.viewed(lambda view: view.flattened("pixel", self.flat))
        pixels = self._pixels(task)
        for tile in self._tiles(k, task, pixels):
            self._prefetch_data(k, patch, sums, tile)
            prefetcher.take_turn()
            real = self._real_taps(task, tile, taps)
            factors = [patch.at(**tile, **real), weights.at(**tile, **real)]
            factors, over = fewest_loops(factors, [*(w.tap for w in self.windows), "input"])
            ahead = None
            if self.lanes == "output" and not self.packed_weights:
                following = factors[1].at(output=Span(tile["output"].size, tile["output"].size))
                ahead = share_of_panel(following, "input", tile["pixel"], pixels, self.unroll)
            tile_sums = contract(
                k, factors, over, self.lanes, sum_type(patch.dtype), self.unroll, [ahead]
            )
            is_last = inputs.stop >= self.inputs.tiles.extent
            accumulate(tile_sums, sums.at(**tile), inputs.start > 0, is_last, then.at(**tile))

    def _prefetcher(self, k: KernelBuilder, task: Task, inputs: Block) -> Prefetcher:
        if not self.prefetches:
            return Prefetcher(k, [], 1)
        is_last = inputs.stop >= self.inputs.tiles.extent
        later = k.later_task(is_last)
        channels = {name: later[name] for name in ("batch", "group")}
        src = self.src.at(**channels, input=Span(inputs.stop * (1 - is_last), inputs.size))
        views = [self.patch.footprint(src, later), split_phases(self.dst, self.windows).at(**later)]
        outer, inner = self._loops(task)
        loops = {**outer, **inner, "pixel": self._pixels(task)}
        return Prefetcher(k, views, loop_count(loops | {w.phase: w.phases for w in self.windows}))

    def _pixels(self, task: Task) -> Tiles:
        cut = tiles if self.lanes == "pixel" else even_tiles
        return cut(product(task[name].size for name in self.flat), self.pixels_per_tile)

    def _loops(self, task: Task) -> tuple[Loops, Loops]:
        """Those round the pixels and within them: the operand along the vectors stays put."""
        rows = {
            name: task[name].size for name in task if name not in ("group", "output", *self.flat)
        }
        groups, outputs = task["group"], task["output"]
        loops: dict[str, tuple[Loops, Loops]] = {
            "output": ({"group": groups.size, "output": outputs.tiles, **rows}, {}),
            "pixel": ({"group": groups.size, **rows}, {"output": outputs.tiles}),
            "group": ({"output": outputs.size, **rows}, {"group": groups.tiles}),
        }
        return loops[self.lanes]

    def _tiles(self, k: KernelBuilder, task: Task, pixels: Tiles) -> Iterator[dict[str, Any]]:
        outer, inner = self._loops(task)
        for row in k.nest(outer):
            for stretch in self._stretches(k, task, pixels):
                yield from ({**row, **stretch, **rest} for rest in k.nest(inner))

    def _stretches(self, k: KernelBuilder, task: Task, pixels: Tiles) -> Iterator[dict[str, Any]]:
        width = self.windows[-1]
        if self.patch.space or not width.overhangs:
            yield from k.nest({"pixel": pixels})
            return
        # In place, tiles cover the pixels that read no padding, and the rest go one at a time.
        interior = width.interior(task[width.name])
        covered = interior.size // pixels.size * pixels.size
        for tile in k.range("pixel", covered // pixels.size):
            yield {"pixel": Span(interior.start + tile * pixels.size, pixels.size)}
        for edge in k.range("edge", pixels.extent - covered):
            position = edge + (edge >= interior.start) * covered
            yield {"pixel": Span(position, 1), width.name: position}

    def _real_taps(
        self, task: Task, tile: Mapping[str, Any], taps: Mapping[Window, Taps]
    ) -> dict[str, Span]:
        """Leaves out the taps for which all of a tile's pixels read padding."""
        spans = {}
        for w in self.windows:
            if w.name in tile:
                first = last = tile[w.name]
            elif w.name == self.flat[0] and self.flat[1:]:
                row = product(task[name].size for name in self.flat[1:])
                first, last = tile["pixel"].start // row, (tile["pixel"].stop - 1) // row
            else:
                continue
            origin = task[w.name].start * w.step + w.lowest + taps[w].line * w.grain
            step, count = w.line_step * w.grain, taps[w].count
            spans[w.tap] = w.inside(origin + first * w.step, step, count, origin + last * w.step)
        return spans

    def _prefetch_data(
        self, k: KernelBuilder, patch: View, sums: View, tile: Mapping[str, Any]
    ) -> None:
        newest = patch.at(**{w.tap: patch[w.tap].size - 1 for w in self.windows})
        for pixel in range(tile["pixel"].size if self.lookahead else 0):
            place = {**tile, "pixel": tile["pixel"].start + self.lookahead + pixel}
            k.prefetch(newest.at(**place))
            k.prefetch(sums.at(**place))

    def _unpack(self, k: KernelBuilder, sums: View, task: Task) -> None:
        where: dict[str, Span] = dict(task)
        for w in self.windows:
            start, size = task[w.name].start * w.phases, task[w.name].size * w.phases
            if w.outputs % w.phases:
                size = minimum(size, w.outputs - start)
            where[w.name] = Span(start, size)
            blocks = ((w.phases, sums[w.phase].stride),) if w.phases > 1 else ()
            interleaved = Axis(size, sums[w.name].stride, blocks)
            sums = sums.at(**{w.phase: 0}).with_axes(**{w.name: interleaved})
        then = self.then.at(**where)
        finish(k, self.dst.at(**where), sums, then)

    def describe(self, sizes: Mapping[str, int]) -> str:
        src, weights, dst = (view.buffer.name for view in (self.src, self.weights, self.dst))
        channels = "group" if self.lanes == "group" else "output"
        block = ", ".join(
            f"{name} {evaluate(minimum(blocks.longest, blocks.tiles.extent), sizes)}"
            for name, blocks in (*self.grid.items(), ("input at a time", self.inputs))
        )
        phases = product(w.phases for w in self.windows)
        return (
            f"Convolve {src} with {weights} into {dst}, in register tiles of "
            f"{self.pixels_per_tile} pixels x {self.grid[channels].tiles.size} {channels}s with "
            f"{self.lanes}s along the vectors, the form with the lowest estimated cost. Blocks "
            f"that fit the L2 cache make a task: {block}. {self.patch.describe(src)}"
            + f" Outputs fall into {phases} phases, each with its own taps." * (phases != 1)
            + " It packs its own weights, as few tasks share them." * bool(self.packed_weights)
            + " Outputs pass through scratch, as whole vectors." * bool(self.packed_dst)
        )


def split_phases(dst: View, windows: tuple[Window, ...]) -> View:
    """With each spatial axis as positions and phases."""
    for w in windows if any(w.name in dst.axes for w in windows) else ():
        phase = Axis(w.phases, dst[w.name].stride)
        dst = dst.stepped(w.name, 0, w.positions, w.phases).with_axes(**{w.phase: phase})
    return dst


def _of_phase(patch: View, weights: View, taps: Mapping[Window, Taps]) -> tuple[View, View]:
    for w, own in taps.items():
        if patch[w.tap].size == w.lines:
            patch = patch.stepped(w.tap, own.line, own.count, w.line_step)
        else:
            patch = patch.stepped(w.tap, own.weight, own.count, w.weight_step)
        weights = weights.stepped(w.tap, own.weight, own.count, w.weight_step)
    return patch, weights
