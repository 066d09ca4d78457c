"""The loop nest of Winograd's algorithm, in all three directions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, share_of_panel
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, evaluate, minimum
from jitdnn.codegen.kernel import KernelBuilder, points
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.tiling import Blocks, Span, Tiles, even_tiles, loop_count
from jitdnn.codegen.view import View
from jitdnn.kernels.convolution.winograd.side import Side

# Blocks are numbered along these axes, which each side's shared points have too.
BLOCKS = {"tile": "tile_block", "input": "input_block", "output": "output_block"}

Numbers = Mapping[str, Index]


def block_counts(tiles: Mapping[str, Blocks], inputs: Blocks, outputs: Blocks) -> dict[str, Index]:
    return {"tile": points(tiles), "input": inputs.count, "output": outputs.count}


@dataclass(frozen=True)
class Winograd:
    """At each point, result[row, output] = the sum of left[row, term] * right[term, output].

    The left factor is the source. Rows are tiles and terms are inputs, or for the gradient of the
    weights the other way round. With several `parts` of the terms, the result has a `part` axis.
    """

    left: Side
    right: Side
    result: Side
    then: Epilogue
    row: str
    term: str
    tiles: Mapping[str, Blocks]
    inputs: Blocks
    outputs: Blocks
    parts: Blocks
    rows_per_tile: int
    unroll: int
    # Whether it prefetches what it will transform next.
    prefetches: bool

    def emit(self, k: KernelBuilder) -> None:
        for side, axes in (self.left, (self.row, self.term)), (self.right, ("output", self.term)):
            if side.is_shared:
                for task in k.parallel(f"share_{side.view.buffer.name}", **self._grid(*axes)):
                    side.to_points(k, self._block(k, task), side.points.at(**task))
        own = [side for side in (self.left, self.right) if not side.is_shared]
        for task in k.parallel("winograd", part=self.parts.count, **self._grid(self.row, "output")):
            part = self.parts[task["part"]]
            for step in k.range("block", part.size):
                numbers = {**task, BLOCKS[self.term]: part.start + step}
                for side in own:
                    side.to_points(k, self._block(k, numbers), side.points)
                with k.routine("multiply"):
                    coming = self._coming(k, own, numbers, step + 1 >= part.size)
                    self._multiply(k, numbers, step > 0, coming)
            self.result.from_points(k, self._block(k, task), self.then)

    def _grid(self, *axes: str) -> dict[str, Index]:
        counts = block_counts(self.tiles, self.inputs, self.outputs)
        return {"group": self.left.view["group"].size, **{BLOCKS[a]: counts[a] for a in axes}}

    def _block(self, k: KernelBuilder, numbers: Numbers) -> dict[str, Any]:
        """From the numbers of blocks to their spans."""
        block: dict[str, Any] = {
            name: numbers[name] for name in ("group", "part") if name in numbers
        }
        for axis, blocks in ("input", self.inputs), ("output", self.outputs):
            if BLOCKS[axis] in numbers:
                block[axis] = blocks[numbers[BLOCKS[axis]]]
        if BLOCKS["tile"] in numbers:
            block |= k.point(self.tiles, numbers[BLOCKS["tile"]])
        return block

    def _coming(
        self, k: KernelBuilder, own: list[Side], numbers: Numbers, is_last: Index
    ) -> list[View]:
        """What the next step transforms, and where this task's results go."""
        if not self.prefetches:
            return []
        terms = BLOCKS[self.term]
        following = (numbers[terms] + 1) % self._grid(self.term)[terms]
        later = self._block(k, k.later_task(is_last) | {terms: following})
        results = [self.result.footprint(self._block(k, numbers))] * (self.row == "tile")
        return [side.footprint(later) for side in own] + results

    def _multiply(
        self, k: KernelBuilder, numbers: Numbers, continues: Index, coming: list[View]
    ) -> None:
        block = self._block(k, numbers)
        left, right, sums = (
            self._matrices(side, numbers, block) for side in (self.left, self.right, self.result)
        )
        over = [
            name for name in ("phase", self.term) if name in left.axes and name not in sums.axes
        ]
        rows = even_tiles(left[self.row].size, self.rows_per_tile)
        loops: dict[str, Index | Tiles] = {
            name: sums[name].size for name in ("point", "phase") if name in sums.axes
        }
        loops |= {"output": block["output"].rounded_up().tiles, self.row: rows}
        prefetcher = Prefetcher(k, coming, loop_count(loops))
        for tile in k.nest(loops):
            prefetcher.take_turn()
            factors, ahead = (left.at(**tile), right.at(**tile)), None
            if self.right.is_shared:
                following = replace(factors[1], offset=factors[1].offset + right["output"].stride)
                ahead = share_of_panel(following, self.term, tile[self.row], rows, self.unroll)
            products = contract(k, factors, over, "output", sums.dtype, self.unroll, [ahead])
            accumulate(products, sums.at(**tile), continues)

    def _matrices(self, side: Side, numbers: Numbers, block: Mapping[str, Any]) -> View:
        """A block of a side's points, with one axis each for points, phases and tiles."""
        view = side.points.at(**numbers)
        view = view.resized({n: span.size for n, span in block.items() if isinstance(span, Span)})
        endings = {"point": ("_point",), "phase": ("_phase",), "tile": (*self.tiles, "_residue")}
        for name, ending in endings.items():
            if parts := [axis for axis in view.axes if axis.endswith(ending)]:
                view = view.flattened(name, parts)
        return view

    def describe(self, sizes: Mapping[str, int]) -> str:
        left, right, result = (s.view.buffer.name for s in (self.left, self.right, self.result))
        points = " x ".join(str(len(s.matrix)) for s in self.left.samplings)
        blocks = {**self.tiles, "input": self.inputs, "output": self.outputs}
        block = ", ".join(
            f"{name} {evaluate(minimum(cut.longest, cut.tiles.extent), sizes)}"
            for name, cut in blocks.items()
        )
        shared = " and ".join(s.view.buffer.name for s in (self.left, self.right) if s.is_shared)
        parts = evaluate(self.parts.count, sizes)
        return (
            f"Transform {left} and {right} to Winograd's {points} points, multiply them there in "
            f"register tiles of {self.rows_per_tile} {self.row}s x {self.outputs.tiles.size} "
            f"outputs, and transform the sums to {result}. A block, counted in tiles: {block}."
            + f" An earlier phase transforms {shared} once for all tasks." * bool(shared)
            + f" Weights are few, so the tiles are split into {parts} parts." * (parts > 1)
        )
