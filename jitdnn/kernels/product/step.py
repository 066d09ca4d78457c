"""The loop nest of a matrix product: tasks, then cache blocks, then register tiles."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, share_of_panel
from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import ceil_div, evaluate
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher, prefetch_tile
from jitdnn.codegen.sweep import finish, pack
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles, loop_count
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.kernels.blocks import describe_block, next_k_block
from jitdnn.kernels.product.quantized import Scaling
from jitdnn.kernels.zero_points import ZeroPoint

Task = Mapping[str, Any]


def type_of_sums(a: View, scaling: Scaling | None) -> data_type:
    return data_type.f32 if scaling else sum_type(a.dtype)


@dataclass(frozen=True)
class Product:
    """result[m, n] = then(the sum over k of a[m, k] * b[k, n]), at each index of other axes.

    With several `parts` of K, `result` has a `part` axis, which a later step sums over.
    """

    a: View
    b: View
    result: View
    then: Epilogue
    # Whether the sums start from what the result holds.
    accumulates: bool
    # The axis along the vectors: n for outer products, k for dot products.
    vector_axis: str
    # The blocks of m and n that make a task. The first axis is the outer loop at both levels.
    blocks: Mapping[str, Blocks]
    parts: Blocks
    # The length of a K block.
    depth: int
    # Whether K may be longer than that.
    has_k_blocks: bool
    unroll: int
    # How many cache lines of b's next panel a tile prefetches in each pass.
    lines_ahead: int
    # Whether it prefetches the next block that it will pack.
    prefetches: bool
    # The scratch to which a task packs its block of each tensor; None to work on that in place.
    packed_a: View | None
    packed_b: View | None
    packed_result: View | None
    # If b is quantized. It is decoded as it is packed, or else in registers.
    scaling: Scaling | None = None
    zero_points: tuple[ZeroPoint, ...] = ()

    def emit(self, k: KernelBuilder) -> None:
        batches = {name: n for name, n in self.result.sizes.items() if name not in self.blocks}
        for task in k.parallel("multiply", **batches, **self.blocks):
            result, then = self.result.at(**task), self.then.at(**task)
            if self.packed_result:
                self._multiply(k, task, self.packed_result, Epilogue())
                finish(k, result, self.packed_result.resized(result.sizes), then)
            else:
                self._multiply(k, task, result, then)

    def _multiply(self, k: KernelBuilder, task: Task, result: View, then: Epilogue) -> None:
        part = self.parts[task.get("part", 0)]
        a, b = self.a.at(**task, k=part), self.b.at(**task, k=part)
        loops = {name: task[name].tiles for name in self.blocks}
        # If b and the result are both scratch, a short last vector is made whole to need no masks.
        has_panels = b.buffer.length is not None and b["n"].run(0) in (sys.maxsize, loops["n"].size)
        is_padded = self.packed_b or (has_panels and not self.scaling)
        zeros = [each.at(**task) for each in self.zero_points]
        if self.packed_result and is_padded and self.vector_axis == "n" and not zeros:
            loops["n"] = task["n"].rounded_up(k.target.lanes(sum_type(a.dtype))).tiles
        # Only the smallest results, whose sizes are always constants, may interleave their sums.
        in_order = self.result["m"].size * self.result["n"].size not in (1, 2)
        count = ceil_div(part.size, self.depth) if self.has_k_blocks else 1
        for k_block in k.blocks("depth", part.tiles.in_blocks(count)):
            left = pack(k, a.at(k=k_block), self.packed_a)
            scaling = self.scaling and self.scaling.at(**task, k=part).at(k=k_block)
            right = self._packed_b(k, b.at(k=k_block), scaling, task["n"].tiles)
            later_a, later_b = self._next_blocks(k, k_block, part)
            pairs = (later_a, self.packed_a), (later_b, self.packed_b)
            coming = [view for view, space in pairs if space and self.prefetches]
            prefetcher = Prefetcher(k, coming, loop_count(loops))
            for tile in k.nest(loops):
                prefetcher.take_turn()
                prefetch_tile(k, then.at(**tile).operands, "m", "n")
                factors, ahead = (left.at(**tile), right.at(**tile)), []
                # If b streams past, the tiles that use one of its panels prefetch the next.
                if next(iter(loops)) == "n" and not (self.packed_b or scaling):
                    panel = _next_panel(k, right, tile["n"], later_b)
                    ahead = self._share_of(panel, tile["m"], loops["m"])
                elif next(iter(loops)) == "m" and self.vector_axis == "n" and a["k"].step == 1:
                    # If a does, those that use some of its rows each prefetch one of the next.
                    row = tile["n"].start // loops["n"].size % loops["m"].size
                    ahead = [left.at(m=tile["m"].stop + row)]
                if scaling and not self.packed_b:
                    sums = scaling.at(**tile).product(k, *factors)
                else:
                    lanes, dtype = self.vector_axis, sum_type(a.dtype)
                    sums = contract(k, factors, ["k"], lanes, dtype, self.unroll, ahead, in_order)
                for zero in zeros:
                    sums = zero.at(**tile).taken_off(sums, part.start + k_block.start < 1)
                continues = self.accumulates or k_block.start > 0
                is_last = k_block.stop >= part.size
                accumulate(sums, result.at(**tile), continues, is_last, then.at(**tile))

    def _packed_b(
        self, k: KernelBuilder, block: View, scaling: Scaling | None, columns: Tiles
    ) -> View:
        if not (scaling and self.packed_b):
            return pack(k, block, self.packed_b)
        panels = self.packed_b.resized(block.sizes)
        scaling.decode(k, block, columns, panels)
        return panels

    def _next_blocks(self, k: KernelBuilder, k_block: Block, part: Block) -> list[View]:
        task, start = next_k_block(k, k_block.stop, part.size, self.parts)
        return [view.at(**task, k=Span(start, k_block.size)) for view in (self.a, self.b)]

    def _share_of(self, panel: View, rows: Span, cut: Tiles) -> list[View]:
        """A view for each cache line that the tile at `rows` prefetches in one pass."""
        first = share_of_panel(panel, "k", rows, cut, self.unroll, self.lines_ahead)
        if first is None:
            return []
        line = CACHE_LINE // panel.dtype.itemsize
        return [replace(first, offset=first.offset + n * line) for n in range(self.lines_ahead)]

    def describe(self, sizes: Mapping[str, int]) -> str:
        a, b, result = (view.buffer.name for view in (self.a, self.b, self.result))
        rows, columns = self.blocks["m"].tiles, self.blocks["n"].tiles
        m, n, k = (evaluate(i, sizes) for i in (rows.extent, columns.extent, self.a["k"].size))
        text = (
            f"Multiply {a} ({m} x {k}) by {b} ({k} x {n}) into {result}, in register tiles of "
            f"{rows.size} x {columns.size} {'dot' if self.vector_axis == 'k' else 'outer'} "
            f"products, the form with the lowest estimated cost. A task has outputs up to "
            f"{describe_block(self.blocks, sizes)} and K blocks of up to {min(self.depth, k)}, so "
            f"that its block of {b if next(iter(self.blocks)) == 'm' else a} stays in the L2 cache."
        )
        if self.packed_a:
            text += f" It packs a block of {a}, whose elements along K lie far apart."
        if self.packed_b:
            text += f" It packs a block of {b}, to read it as one stream of vectors."
        if self.scaling:
            place = "as it packs them" if self.packed_b else "in registers"
            text += f" It decodes the {self.scaling.fields.word.part} integers of {b} {place}."
        if self.packed_result:
            text += " It keeps its outputs in scratch, to add to them as whole vectors."
        if (parts := evaluate(self.parts.count, sizes)) > 1:
            text += f" Outputs are few, so each sum is split into {parts} parts."
        return text


def _next_panel(k: KernelBuilder, block: View, columns: Span, next_block: View) -> View:
    """The panel that follows the one at `columns`. After a block's last comes the next's first."""
    panel, is_last = block.at(n=columns.moved(columns.size)), columns.stop >= block["n"].size
    within, beyond = k.integer(panel.offset), k.integer(next_block.offset)
    return replace(panel, offset=k.index("ahead", beyond.where(k.integer(is_last) > 0, within)))
