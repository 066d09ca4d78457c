"""The one reducing loop nest: passes over a group of elements, while they are still in the cache.

Vectors lie along whichever axis is innermost in memory. If that is a reduced axis, a group is one
line and a statistic is the same in every lane. If it is kept, each lane has a line of its own.
Either way elements and statistics are vectors of one type, so the mathematics is written once.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from jitdnn.codegen import access
from jitdnn.codegen.conversion import compute_type, widen
from jitdnn.codegen.index import Index, ceil_div, maximum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tile import TileShape
from jitdnn.codegen.tiling import Span, tiles
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type

# Gives the vector that the tensor of this name has at the current position.
Elements = Callable[[str], Value]
# One term of a sum, or its two factors.
Term = Value | tuple[Value, Value]

_TASK_ELEMENTS = 1 << 13
# So many registers at a time hide the latency of an addition.
_REGISTERS = 4
# A lane adds this many terms in the type it computes in, then passes their sum on to one in f64.
_RUN = 32
# Hardware follows longer lines by itself, and two of their groups may not fit the cache.
_LONGEST_PREFETCH = 2048


@dataclass(frozen=True)
class Reduction:
    """Named tensors, and the axes `over` which to reduce them. The first tensor guides the loops.

    Every value in a group has the type `dtype`, however the tensors are stored. With a
    `part_length`, each such stretch of the one reduced axis is a group of its own. `tallies` names
    tensors that start as zeros in each task, for its groups to add to.
    """

    tensors: Mapping[str, View]
    kept: tuple[str, ...]
    over: tuple[str, ...]
    lanes: str
    dtype: data_type
    part_length: int = 0
    # What `fitted` chooses: how many elements along the lanes to expect, and whether to prefetch.
    usual_breadth: int = sys.maxsize
    prefetches: bool = False
    tallies: tuple[str, ...] = ()

    @staticmethod
    def of(
        tensors: Mapping[str, View], over: Collection[str], dtype: data_type | None = None
    ) -> Reduction:
        """Drops axes of size 1, and joins neighbours that all tensors lay out as one."""
        first = next(iter(tensors))
        single = {name: 0 for name, size in tensors[first].sizes.items() if size == 1}
        views = {name: view.at(**single) for name, view in tensors.items()}
        for outer, inner in itertools.pairwise(views[first].by_stride()):
            joined = {
                name: merged
                for name, view in views.items()
                if (outer in view.axes) == (inner in view.axes)
                and (merged := view.merged(inner, [outer, inner]) if inner in view.axes else view)
            }
            if (outer in over) == (inner in over) and len(joined) == len(views):
                views = joined
        varying = views[first].by_stride()
        order = [name for name in views[first].axes if name not in varying] + varying
        kept = tuple(name for name in order if name not in over) or ("line",)
        reduced = tuple(name for name in order if name in over) or ("element",)
        dtype = dtype or compute_type(tensors[first].dtype)
        return Reduction(views, kept, reduced, (order or reduced)[-1], dtype)

    @property
    def guide(self) -> View:
        return next(iter(self.tensors.values()))

    def fitted(self, value: Callable[[Index], int]) -> Reduction:
        """With loops that suit the sizes' usual values. That changes no result."""
        length = self.part_length or value(self.guide[self.over[-1]].size)
        breadth = min(value(self.guide[self.lanes].size), _REGISTERS * 16)
        breadth = 1 << max(breadth - 1, 0).bit_length()
        return replace(self, usual_breadth=breadth, prefetches=length <= _LONGEST_PREFETCH)

    def compact_length(self, value: Callable[[Index], int]) -> int:
        """A length for parts that are compact in memory."""
        inner = self.over[-1]
        length = max(_RUN, _TASK_ELEMENTS // max(1, abs(value(self.guide[inner].step))))
        if inner == self.lanes and length > 64:
            length -= length % 64  # Whole vectors.
        return length

    def in_parts(self, length: int, *names: str) -> tuple[Reduction, dict[str, View]]:
        """Cut into parts of this length, with scratch for each part's results."""
        guide, (*outer, inner) = self.guide, self.over
        sizes = {name: guide[name].size for name in outer}
        sizes["part"] = ceil_div(guide[inner].size, length)
        sizes |= {name: guide[name].size for name in self.kept}
        partials = {name: scratch(f"partial_{name}", self.dtype, sizes) for name in names}
        tensors, kept = {**self.tensors, **partials}, (*outer, *self.kept)
        return Reduction(tensors, kept, (inner,), self.lanes, self.dtype, length), partials

    def with_tallies(self, *names: str) -> tuple[Reduction, dict[str, View]]:
        """With scratch in which a task sums its lines, element by element. Lanes are reduced."""
        guide, (*outer, inner) = self.guide, self.kept
        sizes = {name: guide[name].size for name in outer}
        sizes["part"] = ceil_div(guide[inner].size, _RUN)
        sizes |= {name: guide[name].size for name in self.over}
        tallies = {name: scratch(f"tally_{name}", self.dtype, sizes) for name in names}
        return replace(self, tensors={**self.tensors, **tallies}, tallies=names), tallies

    def groups(self, k: KernelBuilder, phase: str) -> Iterator[Group]:
        """A parallel phase. What is done with the group that it yields is done with each."""
        guide, lanes = self.guide, self.lanes
        width = k.target.lanes(self.dtype)
        for view in self.tensors.values():
            width = view[lanes].vector_width(width)
        breadth = min(max(self.usual_breadth, width), _REGISTERS * width)

        inner = lanes if lanes in self.kept else self.kept[-1]
        cut = tiles(guide[inner].size, breadth if inner == lanes else 1)
        length = product(guide[name].size for name in self.over)
        per_task = _TASK_ELEMENTS // maximum(length * cut.size, 1)
        grid = {name: guide[name].size for name in self.kept if name != inner}
        if self.part_length:
            parts = tiles(guide[self.over[0]].size, 1).in_runs(self.part_length)
            grid["part"], per_task = parts.count, _RUN if inner == lanes else 1
        runs = cut.in_runs(_RUN if self.tallies else maximum(1, per_task))
        tasks = {"part": runs.count} if self.tallies else {inner: runs}
        for where in k.parallel(phase, **grid, **tasks):
            if self.part_length:
                where[self.over[0]] = parts[where["part"]]
            if self.tallies:
                where[inner] = runs[where["part"]]
            for name in self.tallies:
                sweep(k, self.tensors[name].at(**where))
            for span in k.tiles(inner, where[inner].tiles):
                place = {inner: span if inner == lanes else span.start}
                views = {name: view.at(**where).at(**place) for name, view in self.tensors.items()}
                following = {inner: span.moved(2 * breadth) if inner == lanes else span.start + 1}
                upcoming = [view.at(**where).at(**following) for view in self._streams()]
                yield Group(k, replace(self, tensors=views), width, breadth, upcoming)

    def _streams(self) -> list[View]:
        """The tensors to prefetch: those that a group reads as short lines."""
        if not self.prefetches:
            return []
        return [
            view
            for view in self.tensors.values()
            if view.sizes == self.guide.sizes and view[self.lanes].step == 1
        ]

    def __str__(self) -> str:
        parts = f" in parts of {self.part_length}" if self.part_length else ""
        return f"over {', '.join(self.over)}{parts}, with vectors along {self.lanes}"


class Group:
    """The elements that share their statistics. A vector has `breadth` lanes, in registers of
    `width`; LLVM splits each operation on it into independent instructions."""

    def __init__(
        self, k: KernelBuilder, plan: Reduction, width: int, breadth: int, upcoming: Sequence[View]
    ) -> None:
        self._k, self._plan, self._width, self._breadth = k, plan, width, breadth
        self._type = self._shape(1).vector_type._replace(lanes=breadth)
        self._is_one_line = plan.lanes in plan.over
        self._upcoming = upcoming

    def __getitem__(self, name: str) -> Value:
        """A tensor that has one element for the whole group."""
        return self._load(self._plan.tensors[name], self._lines)

    def __setitem__(self, name: str, value: Value) -> None:
        view = self._plan.tensors[name]
        if self._is_one_line:
            access.store(self._k, view, self._plan.lanes, 0, 1, value)
        else:
            self._shape(self._lines).split(value).store(view)

    def constant(self, number: float) -> Value:
        return self._k.constant(self._type, number)

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """For passes that run only if the condition holds for some line. They prefetch nothing."""
        with self.without_prefetches(), self._k.when(condition.any()):
            yield

    @contextmanager
    def without_prefetches(self) -> Iterator[None]:
        """Leaves them to a later pass."""
        upcoming, self._upcoming = self._upcoming, ()
        yield
        self._upcoming = upcoming

    def statistic(self, value: Value) -> Value:
        """Shows LLVM that one line's lanes are equal, so that what follows takes one register."""
        return value.shuffle([0] * self._breadth) if self._is_one_line else value

    @property
    def count(self) -> Value:
        """How many elements each line has."""
        count = self._k.integer(product(self._plan.guide[name].size for name in self._plan.over))
        return widen(count, data_type.s64, self._plan.dtype).broadcast(self._breadth)

    def maximum(self, element: Callable[[Position], Value]) -> Value:
        """Ignores NaN."""
        return self.fold(element, _larger, -math.inf)

    def fold(
        self,
        element: Callable[[Position], Value],
        combine: Callable[[Value, Value], Value],
        neutral: float,
    ) -> Value:
        """Combines the elements in any order. For integers, an infinity means the last of them."""
        if math.isinf(neutral) and not self._type.is_float:
            limit = 1 << (self._type.bits - 1)
            neutral = limit - 1 if neutral > 0 else -limit
        top = self._k.variable(self.constant(neutral), "top")
        for run in self._runs():
            for at in run:
                top.set(combine(at.masked(element(at), neutral), top.get()))
        return self._across_lanes(top.get(), combine)

    def sums(self, terms: Callable[[Position], Sequence[Term]], count: int) -> list[Value]:
        """The sums of `count` terms, in one pass."""
        k, plan = self._k, self._plan
        length = plan.part_length or plan.guide[plan.over[-1]].size
        run_length = _RUN * (self._breadth if self._is_one_line else 1)
        is_short = not plan.over[1:] and isinstance(length, int) and length <= run_length
        # A lone run gives the same bits in either type, if its lanes are added up before it widens.
        lanes = self._breadth
        if self._is_one_line:
            lanes = self._width if plan.over[1:] else 1
        wide = Type("double" if self._type.is_float and not is_short else self._type.element, lanes)
        totals = [k.variable(k.constant(wide, 0), "total") for _ in range(count)]
        for run in self._runs():
            sums = [k.variable(k.constant(self._type, 0), "sum") for _ in totals]
            for at in run:
                self._prefetch_next_group(at.where)
                for partial, term in zip(sums, terms(at), strict=True):
                    if isinstance(term, Value):
                        partial.set(partial.get() + at.masked(term, 0))
                    else:
                        partial.set(partial.get().add_product(*(at.masked(x, 0) for x in term)))
            for total, partial in zip(totals, sums, strict=True):
                folded = partial.get().folded(operator.add, wide.lanes)
                total.set(total.get() + folded.cast("fpext", wide.element))
        self._upcoming = ()
        return [self._across_lanes(total.get(), operator.add) for total in totals]

    def sum(self, term: Callable[[Position], Value]) -> Value:
        return self.sums(lambda at: [term(at)], 1)[0]

    def positions(self) -> Iterator[Position]:
        """A pass over the elements."""
        return itertools.chain.from_iterable(self._runs())

    @property
    def _lines(self) -> Index:
        return self._breadth if self._is_one_line else self._plan.guide[self._plan.lanes].size

    def _runs(self) -> Iterator[Iterator[Position]]:
        k, guide, (*outer, inner) = self._k, self._plan.guide, self._plan.over
        cut = tiles(guide[inner].size, self._breadth if self._is_one_line else 1)
        for where in k.nest({name: guide[name].size for name in outer}):
            for run in k.blocks(inner, cut.in_runs(_RUN)):
                spans = (span.moved(run.start) for span in k.tiles(inner, run.tiles))
                yield (self._position(where, span) for span in spans)

    def _position(self, outer: Mapping[str, Index], span: Span) -> Position:
        inner = self._plan.over[-1]
        if self._is_one_line:
            return Position(self, {**outer, inner: span}, span.size)
        return Position(self, {**outer, inner: span.start}, self._lines)

    def _shape(self, size: Index) -> TileShape:
        plan = self._plan
        return TileShape(self._k, {plan.lanes: size}, plan.lanes, self._width, plan.dtype)

    def _load(self, view: View, size: Index) -> Value:
        vector = self._shape(size).load(view).joined()
        if vector.type.lanes == self._breadth:
            return vector
        return vector.shuffle([lane % vector.type.lanes for lane in range(self._breadth)])

    def _prefetch_next_group(self, where: Mapping[str, Index | Span]) -> None:
        """Hardware neither foresees a jump between lines, nor fetches during the later passes."""
        for view in self._upcoming:
            for ahead in range(0, self._breadth, CACHE_LINE // view.dtype.itemsize):
                self._k.prefetch(view.at(**where).at(**{self._plan.lanes: ahead}))

    def _across_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        if not self._is_one_line:
            return value.cast("fptrunc", self._type.element)
        single = value.folded(combine).cast("fptrunc", self._type.element)
        return single.shuffle([0] * self._breadth)


class Position:
    """One step of a pass. Called with a tensor's name, it gives that tensor's elements here."""

    def __init__(self, group: Group, where: Mapping[str, Index | Span], size: Index) -> None:
        self._group, self.where, self._size = group, where, size
        self._elements: Elements = cache(self._load)

    def __call__(self, name: str) -> Value:
        return self._elements(name)

    def store(self, name: str, value: Value) -> None:
        self._group._shape(self._size).split(value).store(self._view(name))

    def masked(self, value: Value, neutral: float) -> Value:
        """With `neutral` in the lanes that lie past the end of the line."""
        group = self._group
        if not group._is_one_line or self._size == group._breadth:
            return value
        if value.type.is_float:
            # Without the fence, LLVM may clear a division's operands instead, and so divide 0 by 0.
            value = value.intrinsic("arithmetic.fence")
        return value.where(access.lane_mask(group._k, self._size, group._breadth), neutral)

    def _view(self, name: str) -> View:
        return self._group._plan.tensors[name].at(**self.where)

    def _load(self, name: str) -> Value:
        return self._group._load(self._view(name), self._size)


def _larger(a: Value, b: Value) -> Value:
    return a.where(a > b, b)
