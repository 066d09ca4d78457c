"""The loop nest of a matrix product: tasks, then cache blocks, then register tiles."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.contract import accumulate, contract, share_of_panel
from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import ceil_div, evaluate
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.sweep import finish, pack
from jitdnn.codegen.tiling import Block, Blocks, Span, loop_count
from jitdnn.codegen.view import View


@dataclass(frozen=True)
class Product:
    """result[m, n] = then(the sum over k of a[m, k] * b[k, n]), at each index of other axes.

    With several `parts` of k, `result` has a `part` axis, which a later step sums over.
    """

    a: View
    b: View
    result: View
    then: Epilogue
    # Whether the sums start from what the result holds.
    accumulates: bool
    # The axis along the vectors: n for outer products, k for dot products.
    lanes: str
    # The blocks of m and n that make a task. The first axis is the outer loop at both levels.
    blocks: Mapping[str, Blocks]
    parts: Blocks
    # The most of k that is taken at a time.
    depth: int
    unroll: int
    # Whether it prefetches the next block that it will pack.
    prefetches: bool
    # Where a task keeps its block of each tensor, unless it works on the tensor in place.
    packed_a: View | None
    packed_b: View | None
    packed_result: View | None

    def emit(self, k: KernelBuilder) -> None:
        batches = {
            name: size for name, size in self.result.sizes.items() if name not in self.blocks
        }
        for task in k.parallel("multiply", **batches, **self.blocks):
            part = self.parts[task.get("part", 0)]
            a, b, result = (view.at(**task, k=part) for view in (self.a, self.b, self.result))
            then = self.then.at(**task)
            blocks = {name: task[name] for name in self.blocks}
            if self.packed_result is None:
                self._multiply(k, a, b, result, then, blocks, part)
                continue
            is_scratch = b.buffer.length is not None and b["n"].run(0) in (
                sys.maxsize,
                blocks["n"].tiles.size,
            )
            if self.packed_b or is_scratch:
                blocks["n"] = blocks["n"].rounded_up()
            self._multiply(k, a, b, self.packed_result, Epilogue(), blocks, part)
            sums = self.packed_result.resized(result.sizes)
            finish(k, result, sums, then)

    def _multiply(
        self,
        k: KernelBuilder,
        a: View,
        b: View,
        result: View,
        then: Epilogue,
        blocks: Mapping[str, Block],
        part: Block,
    ) -> None:
        for depth in k.blocks("depth", part.tiles.in_blocks(ceil_div(part.size, self.depth))):
            left = pack(k, a.at(k=depth), self.packed_a)
            right = pack(k, b.at(k=depth), self.packed_b)
            loops = {name: block.tiles for name, block in blocks.items()}
            coming = self._packed_next(k, depth, part) if self.prefetches else []
            prefetcher = Prefetcher(k, coming, loop_count(loops))
            for tile in k.nest(loops):
                prefetcher.take_turn()
                factors = left.at(**tile), right.at(**tile)
                ahead = None
                if next(iter(blocks)) == "n" and not self.packed_b:
                    following = right.at(n=tile["n"].moved(tile["n"].size))
                    ahead = share_of_panel(
                        following, "k", tile["m"], blocks["m"].tiles, self.unroll
                    )
                sums = contract(
                    k, factors, ["k"], self.lanes, sum_type(a.dtype), self.unroll, [ahead]
                )
                continues, is_last = self.accumulates or depth.start > 0, depth.stop >= part.size
                accumulate(sums, result.at(**tile), continues, is_last, then.at(**tile))

    def _packed_next(self, k: KernelBuilder, depth: Block, part: Block) -> list[View]:
        is_last = depth.stop >= part.size
        later = k.later_task(is_last)
        start = self.parts[later.get("part", 0)].start + depth.stop * (1 - is_last)
        packed = [
            view for view, space in ((self.a, self.packed_a), (self.b, self.packed_b)) if space
        ]
        return [view.at(**later, k=Span(start, depth.size)) for view in packed]

    def describe(self, sizes: Mapping[str, int]) -> str:
        a, b, result = (view.buffer.name for view in (self.a, self.b, self.result))
        rows, columns = self.blocks["m"], self.blocks["n"]
        m, n = (evaluate(blocks.tiles.extent, sizes) for blocks in (rows, columns))
        depth, parts = evaluate(self.a["k"].size, sizes), evaluate(self.parts.count, sizes)
        why_packed = {
            f"a block of {a}, whose terms lie far apart": self.packed_a,
            f"a block of {b}, to read it as one stream of vectors": self.packed_b,
            "its outputs, to add to them as whole vectors": self.packed_result,
        }
        copies = " and ".join(
            f"keeps a copy of {what}" for what, copy in why_packed.items() if copy
        )
        kind = "dot" if self.lanes == "k" else "outer"
        return (
            f"Multiply {a} ({m} x {depth}) by {b} ({depth} x {n}) into {result}, in register "
            f"tiles of {rows.tiles.size} x {columns.tiles.size} {kind} products, the form with the "
            f"lowest estimated cost. A task has up to {min(m, evaluate(rows.longest, sizes))} x "
            f"{min(n, evaluate(columns.longest, sizes))} outputs and takes up to "
            f"{min(self.depth, depth)} terms at a time, so that its block of "
            f"{b if next(iter(self.blocks)) == 'm' else a} stays in the L2 cache. "
            f"It {copies or 'works in place'}."
        ) + f" Outputs are few, so each sum is split into {parts} parts." * (parts > 1)
