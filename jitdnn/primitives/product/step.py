"""The loop nest of a matrix product: tasks, then cache blocks, then register tiles."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import add

from jitdnn.codegen.contract import accumulate, contract
from jitdnn.codegen.index import ceil_div, evaluate
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Block, Blocks, Span
from jitdnn.codegen.view import Axis, View

E = lambda name, default: type(default)(os.environ.get(name, default))


@dataclass(frozen=True)
class Product:
    """result[m, n] = bias + the sum over k of a[m, k] * b[k, n], at each index of other axes.

    With several `parts` of k, `result` has a `part` axis, which a later step sums over.
    """

    a: View
    b: View
    result: View
    bias: View | None
    # The axis along the vectors: n for outer products, k for dot products.
    lanes: str
    # The blocks of m and n that make a task. The first axis is the outer loop at both levels.
    blocks: Mapping[str, Blocks]
    parts: Blocks
    # The most of k that is taken at a time, and where sums wait for the rest.
    depth: int
    staged_result: View | None
    # Where a task copies its blocks of a and b, unless it reads them in place.
    packed_a: View | None
    packed_b: View | None
    reason: str

    def emit(self, k: KernelBuilder) -> None:
        batches = {
            name: size for name, size in self.result.sizes.items() if name not in self.blocks
        }
        for task in k.parallel("multiply", **batches, **self.blocks):
            part = self.parts[task.get("part", 0)]
            a, b, result = (view.at(**task, k=part) for view in (self.a, self.b, self.result))
            bias = self.bias and self.bias.at(**task)
            sums = result
            if self.staged_result:
                # Scratch has room for whole tiles, which spares the last its own code.
                task["n"] = task["n"].rounded_up() if self.packed_b or self.b.buffer.length is not None else task["n"]
                sums = self.staged_result.at(**{name: Span(0, task[name].size) for name in "mn"})
            for depth in k.blocks("depth", part.tiles.in_blocks(ceil_div(part.size, self.depth))):
                left = _pack(k, a.at(k=depth), self.packed_a)
                right = _pack(k, b.at(k=depth), self.packed_b)
                for tile in self._tiles(k, task):
                    factors = left.at(**tile), right.at(**tile)
                    ahead = self._prefetches(right, task, tile, sums)
                    tile_sums = contract(k, factors, ["k"], self.lanes, sums.dtype, E("UNROLL", 1), ahead)
                    addend = bias.at(**tile) if bias and sums is result else None
                    accumulate(tile_sums, sums.at(**tile), depth, part.size, partial(_plus, addend))
            if sums is not result:
                sweep(k, result, _fitted(sums, result), *[bias] if bias else [], function=bias and add)

    def _tiles(self, k: KernelBuilder, task: Mapping[str, Block]) -> Iterator[dict[str, Span]]:
        outer, inner = self.blocks
        for first in k.tiles(outer, task[outer].tiles):
            for second in k.tiles(inner, task[inner].tiles):
                yield {outer: first, inner: second}

    def _prefetches(self, b, task, tile, sums):
        found = []
        width = self.blocks["n"].tiles.size
        if E("PFB", 0):
            here = b.at(n=tile["n"].start)
            found.append((replace(here, offset=here.offset + E("PFB", 0) * b["k"].stride), 1))
        if (
            E("PFN", 1)
            and b["k"].stride == width
            and not self.packed_b
            and next(iter(self.blocks)) == "n"
        ):
            rows = task["m"].tiles
            share = ceil_div(width, rows.count)
            following = b.at(n=tile["n"].start + width)
            offset = following.offset + ceil_div(tile["m"].start, rows.size) * share * b["k"].size
            found.append((View(b.buffer, {"k": Axis(b["k"].size, share)}, offset), 2))
        return found

    def describe(self, sizes: Mapping[str, int]) -> str:
        a, b = self.a.buffer.name, self.b.buffer.name
        m, n, depth = (
            evaluate(size, sizes) for size in (self.a["m"].size, self.b["n"].size, self.a["k"].size)
        )
        rows, columns = self.blocks["m"], self.blocks["n"]
        packed = [name for name, copy in ((a, self.packed_a), (b, self.packed_b)) if copy]
        parts = evaluate(self.parts.count, sizes)
        return (
            f"Multiply {a} ({m} x {depth}) by {b} ({depth} x {n}) into {self.result.buffer.name}, "
            f"in register tiles of {rows.tiles.size} x {columns.tiles.size} "
            f"{'dot' if self.lanes == 'k' else 'outer'} products: {self.reason}. "
            f"A task has up to {evaluate(rows.longest, sizes)} x {evaluate(columns.longest, sizes)} "
            f"outputs, sums {min(self.depth, depth)} terms at a time, and "
            + (f"packs its blocks of {' and '.join(packed)}." if packed else "reads both in place.")
            + f" Outputs are few, so each sum is split into {parts} parts." * (parts > 1)
        )


def _fitted(space: View, block: View) -> View:
    return space.at(**{name: Span(0, size) for name, size in block.sizes.items()})


def _pack(k: KernelBuilder, block: View, space: View | None) -> View:
    if space is None:
        return block
    sweep(k, _fitted(space, block), block)
    return _fitted(space, block)


def _plus(addend: View | None, sums: Tile) -> Tile:
    return sums.map(add, addend) if addend else sums
