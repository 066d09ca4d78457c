"""Cuts an axis into register tiles, and groups those into cache blocks, remainders included."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jitdnn.codegen.index import Index, ceil_div, maximum, minimum, product, round_up


@dataclass(frozen=True)
class Span:
    start: Index
    size: Index

    @property
    def stop(self) -> Index:
        return self.start + self.size

    def moved(self, distance: Index) -> Span:
        return Span(self.start + distance, self.size)


@dataclass(frozen=True)
class Tiles:
    """`extent` elements as full tiles of `size`, followed by short ones of `tail`.

    `tiles(14, 4)` gives 4, 4, 4, 2. `even_tiles(14, 4)`, which sets `even`, gives 4, 4, 3, 3.
    With a `grain`, tiles of that size cover whatever the others leave, and the last may be partial.
    Blocks take all of those for one tile.
    """

    extent: Index
    size: int
    tail: Index
    even: bool
    grain: int = 0

    @property
    def count(self) -> Index:
        return ceil_div(self.extent, self.size)

    @property
    def full_count(self) -> Index:
        if not self.even:
            return self.extent // self.size
        full = self.extent - self._even_count * (self.size - 1)
        return minimum(full, self._even_count) if self.grain else full

    @property
    def short_count(self) -> Index:
        """How many tiles have the size `tail`."""
        return 0 if self.tail == 0 else self._even_count - self.full_count

    @property
    def _even_count(self) -> Index:
        if self.even and self.grain:
            return minimum(self.count, self.extent // (self.size - 1))
        return self.count

    def start_of(self, tile: Index) -> Index:
        shortfall = maximum(tile - self.full_count, 0) if self.even else 0
        return tile * self.size - shortfall

    def in_blocks(self, count: Index) -> Blocks:
        """Grouped into `count` blocks of nearly equal length; there must be that many tiles."""
        return Blocks(self, count, self.count, count)

    def in_runs(self, length: Index) -> Blocks:
        """Grouped into blocks of `length` tiles each, and a shorter last one."""
        return Blocks(self, ceil_div(self.count, length), length, 1)


@dataclass(frozen=True)
class Block(Span):
    """A span of whole tiles. Their positions are relative to its `start`."""

    tiles: Tiles

    def rounded_up(self, multiple: int = 0) -> Block:
        """For work on scratch that is padded: with whole tiles, or else whole `multiple`s."""
        cut = self.tiles
        is_padded = not isinstance(cut.tail, int)  # It does a whole tile's work anyway.
        if not multiple or is_padded or round_up(cut.tail, multiple) == cut.size:
            return Block(self.start, cut.count * cut.size, tiles(cut.count * cut.size, cut.size))
        size, tail = round_up(self.size, multiple), round_up(cut.tail, multiple)
        return Block(self.start, size, replace(cut, extent=size, tail=tail))


@dataclass(frozen=True)
class Blocks:
    """Tiles in `count` blocks. Block i starts at tile `i * tiles_per_period // period`."""

    tiles: Tiles
    count: Index
    tiles_per_period: Index
    period: Index

    @property
    def longest(self) -> Index:
        """The most elements in one block, with its short tiles counted as full."""
        return ceil_div(self.tiles_per_period, self.period) * self.tiles.size

    def __getitem__(self, block: Index) -> Block:
        tiles = self.tiles
        if self.count == 1:
            return Block(0, tiles.extent, tiles)
        start, stop = self._start_of(block), self._start_of(block + 1)
        if self._start_of(self.count) != tiles.extent:
            stop = minimum(stop, tiles.extent)
        return Block(start, stop - start, replace(tiles, extent=stop - start))

    def _start_of(self, block: Index) -> Index:
        return self.tiles.start_of(block * self.tiles_per_period // self.period)


def loop_count(loops: Mapping[str, Index | Tiles]) -> Index:
    """How many times the body of these nested loops runs."""
    return product(loop.count if isinstance(loop, Tiles) else loop for loop in loops.values())


def tiles(extent: Index, size: int, grain: int = 0) -> Tiles:
    """Full tiles, then the remainder. This suits an axis that lies along the lanes.

    A remainder that is known only at run time costs as much as a full tile. Given a `grain`, such
    as one vector, it is taken in as many tiles of that size as it needs instead.
    """
    tail = extent % size
    if isinstance(tail, int):
        return Tiles(extent, size, tail, even=False)
    if 0 < grain < size:
        return Tiles(extent, size, 0, even=False, grain=grain)
    return Tiles(extent, size, minimum(tail, size), even=False)


def even_tiles(extent: Index, size: int, is_covered: bool = True) -> Tiles:
    """Tiles of `size` and `size - 1`. None is nearly empty, and two loop bodies serve any extent.

    Unless the caller knows that `can_cover` holds, a third body takes what is left, one by one.
    """
    if extent % size == 0:
        return tiles(extent, size)
    return Tiles(extent, size, size - 1, even=True, grain=0 if is_covered or size < 3 else 1)


def can_cover(extent: int, size: int) -> bool:
    """Whether `even_tiles` can cover the extent with tiles of this size."""
    count = (extent + size - 1) // size
    return extent >= count * (size - 1)


def even_size(extent: int, most: int) -> int:
    """The smallest tile that covers `extent` in as few tiles as one of size `most` does."""
    count = (extent + most - 1) // most
    return (extent + count - 1) // count
