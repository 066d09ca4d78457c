"""A small tensor held in vector registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jitdnn.codegen import access
from jitdnn.codegen.conversion import element_type, widen
from jitdnn.codegen.elements import Element
from jitdnn.codegen.index import Index, minimum, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import View

Position = tuple[int, ...]
# As many independent chains as an instruction takes cycles.
INTERLEAVED = 4
# LLVM's time grows faster than the number of values that are live at once.
_MOST_LOADED = 80


@dataclass(frozen=True)
class TileShape:
    """The `lanes` axis lies along vectors of `width` elements; the others are unrolled.

    A size may be a run-time value with a constant bound. Registers past it hold anything, and
    memory past it is left alone.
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
        if across := self.crossing_axis(view):
            return replace(self, lanes=across).load(view).turned(self.lanes)
        return self.tile(self.vectors(view))

    def vectors(self, view: View, zero_tail: bool = False) -> Iterator[Value]:
        """Loads the registers one by one, as they are asked for, and none of them twice."""
        loaded: dict[Position, Value] = {}
        varying = [not view[name].is_constant for name in self.sizes]
        for position in self.positions:
            key = tuple(itertools.compress(position, varying))
            if key not in loaded or (zero_tail and view[self.lanes].is_constant):
                loaded[key] = self._vector(view, position, zero_tail)
            yield loaded[key]

    def crossing_axis(self, view: View) -> str | None:
        """The axis to vectorise the view along instead, if a transpose beats single elements."""
        if view[self.lanes].step in (0, 1) or self.width == 1:
            return None
        for name, size in self.sizes.items():
            count = min(upper_bound(size), self.width)
            if count > 1 and access.is_contiguous(view, name, 0, count):
                return name
        return None

    def _vector(self, view: View, position: Position, zero_tail: bool) -> Value:
        where = dict(zip(self.sizes, position, strict=True))
        start = where.pop(self.lanes)
        inside = {name: _at_most(at, self.sizes[name]) for name, at in where.items()}
        line, count = view.at(**inside), self.sizes[self.lanes] - start
        if view[self.lanes].is_constant and not zero_tail:
            return access.load_broadcast(self.k, line, self.width, self.dtype)
        has_slack = view.buffer.length is not None and view[self.lanes].step == 1
        if has_slack and not zero_tail and view[self.lanes].run(0) >= start + self.width:
            count = self.width
        return access.load(self.k, line, self.lanes, start, count, self.width, self.dtype)


@dataclass(frozen=True)
class Tile:
    shape: TileShape
    vectors: Mapping[Position, Value]

    def map(self, function: Callable[..., Value], *views: View, interleave: bool = False) -> Tile:
        """Applies `function` to each element and the elements of `views` at its position.

        With `interleave` it takes several registers at a time, as `joined` does. Only a formula
        has very many views. It gets the whole tile at once, and for each view a way to load it.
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
        """All registers as one long vector.

        LLVM splits an operation on it into neighbouring instructions, which hides the latency of a
        long chain of them.
        """
        return _joined(list(self.vectors.values()))

    def at(self, axis: str, place: int | range) -> Tile:
        """Narrows an axis other than the lanes to a range, or fixes it at a position."""
        number, sizes = list(self.shape.sizes).index(axis), dict(self.shape.sizes)
        if isinstance(place, range):
            sizes[axis] = len(place)
        else:
            place, _ = range(place, place + 1), sizes.pop(axis)
        vectors = (vector for at, vector in self.vectors.items() if at[number] in place)
        return replace(self.shape, sizes=sizes).tile(vectors)

    def store(self, view: View) -> None:
        shape, k = self.shape, self.shape.k
        if across := shape.crossing_axis(view):
            return self.turned(across).store(view)
        for position, vector in self.vectors.items():
            where = dict(zip(shape.sizes, position, strict=True))
            start = where.pop(shape.lanes)
            inside: Index = 1
            for name, at in where.items():
                inside *= at == 0 or at < shape.sizes[name]
            with k.when(inside):
                count = shape.sizes[shape.lanes] - start
                access.store(k, view.at(**where), shape.lanes, start, count, vector)
        return None

    def turned(self, lanes: str) -> Tile:
        """The same elements with another axis along the lanes."""
        shape, width = replace(self.shape, lanes=lanes), self.shape.width
        old, new = (list(shape.sizes).index(name) for name in (self.shape.lanes, lanes))
        unused = Value(shape.k, shape.vector_type, "poison")
        turned: dict[Position, Value] = {}
        for corner in self.vectors:
            if corner[new] % width == 0:
                rows = [self.vectors.get(_moved(corner, new, i), unused) for i in range(width)]
                for i, column in enumerate(_transpose(rows)):
                    turned[_moved(corner, old, i)] = column
        return shape.tile(turned[position] for position in shape.positions)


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
    while parts[1:]:
        parts = [*parts, *[Value(parts[0].k, parts[0].type, "poison")] * (len(parts) % 2)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.type.lanes), high) for low, high in pairs]
    return parts[0]


def _split(joined: Value, count: int, width: int) -> list[Value]:
    if count == 1:
        return [joined]
    return [joined.shuffle(range(start, start + width)) for start in range(0, count * width, width)]


def _at_most(position: int, size: Index) -> Index:
    return position if isinstance(size, int) or not position else minimum(position, size - 1)


def _moved(position: Position, axis: int, distance: int) -> Position:
    return (*position[:axis], position[axis] + distance, *position[axis + 1 :])


def _transpose(rows: Sequence[Value]) -> list[Value]:
    """Interleaves within 16-byte groups and then swaps whole groups, as all CPUs do cheaply."""
    width, rows = len(rows), list(rows)
    group = min(width, 128 // rows[0].type.bits)
    distance = width // 2
    while distance:
        if distance < group:
            source = [i - i % group + i % group // 2 + i % 2 * width for i in range(width)]
            shift = group // 2
        else:
            source = [i + (width - distance) * bool(i & distance) for i in range(width)]
            shift = distance
        for low in range(width):
            if not low & distance:
                a, b = rows[low], rows[low + distance]
                rows[low] = a.shuffle(source, b)
                rows[low + distance] = a.shuffle([lane + shift for lane in source], b)
        distance //= 2
    return rows
