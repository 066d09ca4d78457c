"""A small tensor held in vector registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from jitdnn.codegen import access
from jitdnn.codegen.conversion import element_type, widen
from jitdnn.codegen.elements import Element
from jitdnn.codegen.index import Index, minimum, product, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import INDICES, View
from jitdnn.core.data_types import data_type

Position = tuple[int, ...]
# Arithmetic has a latency of about 4 cycles, so 4 independent registers keep a unit busy.
INTERLEAVED = 4
# `map` loads at most this many views up front, since LLVM is slow with many live values.
_MOST_LOADED = 80
# What fills the lanes that hold no element. A loop that tests every lane may never end on poison.
_SPARE_LANES = "zeroinitializer"


@dataclass(frozen=True)
class TileShape:
    """How a tile fills registers: axis `lanes` in vectors of `width`, the other axes unrolled.

    A size may be a run-time value with an `upper_bound`. Registers beyond the actual size then hold
    garbage, which is never stored.
    """

    k: KernelBuilder
    sizes: Mapping[str, Index]
    lanes: str
    width: int
    dtype: Element

    @property
    def vector_type(self) -> Type:
        return Type(element_type(self.dtype), self.width)

    @cached_property
    def positions(self) -> list[Position]:
        """Where each register begins, along the axes in the order of `sizes`."""
        starts = (
            range(0, upper_bound(size), self.width if name == self.lanes else 1)
            for name, size in self.sizes.items()
        )
        return list(itertools.product(*starts))

    def tile(self, vectors: Iterator[Value]) -> Tile:
        return Tile(self, dict(zip(self.positions, vectors, strict=True)))

    def split(self, joined: Value) -> Tile:
        """The inverse of `Tile.joined`."""
        return self.tile(iter(_split(joined, len(self.positions), self.width)))

    def zeros(self) -> Tile:
        return self.tile(self.k.constant(self.vector_type, 0) for _ in self.positions)

    def load(self, view: View) -> Tile:
        if axis := self.transposing_axis(view):
            return replace(self, lanes=axis).load(view).transposed(self.lanes)
        return self.tile(self.vectors(view))

    def vectors(self, view: View, zero_tail: bool = False) -> Iterator[Value]:
        """Loads each register when it is asked for. `zero_tail` clears the lanes past the end."""
        loaded: dict[Position, Value] = {}
        varying = [not view[name].is_constant for name in self.sizes]
        load = self._loader(view, zero_tail)
        for position in self.positions:
            key = tuple(itertools.compress(position, varying))  # A broadcast is loaded only once.
            if key not in loaded or (zero_tail and view[self.lanes].is_constant):
                where = dict(zip(self.sizes, position, strict=True))
                start = where.pop(self.lanes)
                row = {name: _clamped(at, self.sizes[name]) for name, at in where.items()}
                loaded[key] = load(row, start)
            yield loaded[key]

    def transposing_axis(self, view: View) -> str | None:
        """If the view is strided along the lanes, an axis of the tile where it is contiguous."""
        if view[self.lanes].step in (0, 1) or self.width == 1:
            return None
        for name, size in self.sizes.items():
            count = min(upper_bound(size), self.width)
            if count > 1 and access.is_contiguous(view, name, 0, count):
                return name
        return None

    def _loader(self, view: View, zero_tail: bool) -> Callable[[access.Where, int], Value]:
        """The function that loads a register, given its row and its start along the lanes."""
        if view.buffer is INDICES:
            return lambda row, start: self._indices(view.at(**row), start)
        vectors, axis = access.Vectors(self.k, view, self.lanes), view[self.lanes]
        if axis.is_constant and not zero_tail:
            return lambda row, start: vectors.load_broadcast(row, self.width, self.dtype)
        # Scratch is padded, so a whole vector can be loaded with no mask.
        has_slack = view.buffer.length is not None and axis.step == 1 and not zero_tail
        unmasked = axis.run(0) if has_slack else 0

        def load(row: access.Where, start: int) -> Value:
            is_whole = start + self.width <= unmasked
            count = self.width if is_whole else self.sizes[self.lanes] - start
            return vectors.load(row, start, count, self.width, self.dtype)

        return load

    def _indices(self, row: View, start: int) -> Value:
        element, stride = Type(self.vector_type.element), cast(int, row[self.lanes].stride)
        first = widen(self.k.integer(row.offset), data_type.s64, self.dtype).broadcast(self.width)
        steps = (self.k.constant(element, (start + lane) * stride) for lane in range(self.width))
        return first + Value(self.k, self.vector_type, f"<{', '.join(map(str, steps))}>")


@dataclass(frozen=True)
class Tile:
    shape: TileShape
    vectors: Mapping[Position, Value]

    def map(self, function: Callable[..., Value], *views: View, interleave: bool = False) -> Tile:
        """Applies `function` to each element and the elements of `views` at its position.

        With `interleave`, each call gets several registers `joined`. With very many views, the
        function must be a formula: it gets the whole tile, and a callable that loads each view.
        """
        shape, count = self.shape, INTERLEAVED if interleave else 1
        if len(views) > _MOST_LOADED:
            loaders = (lambda view=view: shape.load(view).joined() for view in views)
            return shape.split(function(self.joined(), *loaders))
        tiles = [list(tile.vectors.values()) for tile in (self, *map(shape.load, views))]
        results: list[Value] = []
        for first in range(0, len(self.vectors), count):
            groups = [vectors[first : first + count] for vectors in tiles]
            results += _split(function(*map(_joined, groups)), len(groups[0]), shape.width)
        return shape.tile(iter(results))

    def converted(self, dtype: Element) -> Tile:
        vectors = (widen(vector, self.shape.dtype, dtype) for vector in self.vectors.values())
        return replace(self.shape, dtype=dtype).tile(vectors)

    def joined(self) -> Value:
        """All registers as one long vector. LLVM interleaves their work, which hides latency."""
        return _joined(list(self.vectors.values()))

    def at(self, axis: str, place: int | range) -> Tile:
        """Narrows an axis other than the lanes to a range, or fixes it at a position."""
        number, sizes = list(self.shape.sizes).index(axis), dict(self.shape.sizes)
        if isinstance(place, range):
            sizes[axis] = len(place)
        else:
            place = range(place, place + 1)
            del sizes[axis]
        vectors = (vector for at, vector in self.vectors.items() if at[number] in place)
        return replace(self.shape, sizes=sizes).tile(vectors)

    def store(self, view: View) -> None:
        shape, k = self.shape, self.shape.k
        if axis := shape.transposing_axis(view):
            self.transposed(axis).store(view)
            return
        vectors = access.Vectors(k, view, shape.lanes)
        for position, vector in self.vectors.items():
            where = dict(zip(shape.sizes, position, strict=True))
            start = where.pop(shape.lanes)
            # A product of conditions is their "and". No tile is empty, so position 0 needs no test.
            with k.when(product(at < shape.sizes[name] for name, at in where.items() if at > 0)):
                vectors.store(where, start, shape.sizes[shape.lanes] - start, vector)

    def transposed(self, lanes: str) -> Tile:
        """The same elements with another axis along the lanes."""
        shape, width = replace(self.shape, lanes=lanes), self.shape.width
        old, new = (list(shape.sizes).index(name) for name in (self.shape.lanes, lanes))
        unused = Value(shape.k, shape.vector_type, _SPARE_LANES)
        is_square = shape.sizes[lanes] == shape.sizes[self.shape.lanes] == width
        vectors: dict[Position, Value] = {}
        for corner in self.vectors:
            if corner[new] % width == 0:
                rows = [self.vectors.get(_moved(corner, new, i), unused) for i in range(width)]
                for i, column in enumerate(_transpose(rows, is_square)):
                    vectors[_moved(corner, old, i)] = column
        return shape.tile(vectors[position] for position in shape.positions)


class TileVariable:
    """A tile that loops and branches can change."""

    def __init__(self, initial: Tile) -> None:
        self.shape = initial.shape
        self.registers = [self.shape.k.variable(v, "sum") for v in initial.vectors.values()]

    def get(self) -> Tile:
        return self.shape.tile(register.get() for register in self.registers)

    def set(self, tile: Tile) -> None:
        for register, vector in zip(self.registers, tile.vectors.values(), strict=True):
            register.set(vector)


def _joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        if len(parts) % 2:
            parts = [*parts, Value(parts[0].k, parts[0].type, _SPARE_LANES)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.type.lanes), high) for low, high in pairs]
    return parts[0]


def _split(joined: Value, count: int, width: int) -> list[Value]:
    if count == 1:
        return [joined]
    return [joined.shuffle(range(start, start + width)) for start in range(0, count * width, width)]


def _clamped(position: int, size: Index) -> Index:
    return position if isinstance(size, int) or position == 0 else minimum(position, size - 1)


def _moved(position: Position, axis: int, distance: int) -> Position:
    return (*position[:axis], position[axis] + distance, *position[axis + 1 :])


def _transpose(rows: Sequence[Value], is_whole: bool) -> list[Value]:
    """Transposes a square with cheap shuffles: swaps of 16-byte groups, then unpacks in them.

    If the whole square is used, LLVM can find no better shuffles, but would search for long.
    A fence after each stage, which is no instruction, keeps it from that.
    """
    width, rows = len(rows), list(rows)
    group = min(width, 128 // rows[0].type.bits)
    distance = width // 2
    while distance:
        if distance < group:
            source = [i - i % group + i % group // 2 + i % 2 * width for i in range(width)]
            shift = group // 2
        else:
            source = [i + width - distance if i & distance else i for i in range(width)]
            shift = distance
        for low in range(width):
            if not low & distance:
                a, b = rows[low], rows[low + distance]
                rows[low] = a.shuffle(source, b)
                rows[low + distance] = a.shuffle([lane + shift for lane in source], b)
        if is_whole and rows[0].type.is_float:
            rows = [row.intrinsic("arithmetic.fence") for row in rows]
        distance //= 2
    return rows
