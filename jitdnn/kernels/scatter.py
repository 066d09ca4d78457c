"""Adds terms to a tensor, or puts them there, at positions that other tensors hold.

A place is one position of the indices, and its term is all that lies along the other axes, the
columns. The terms of a target are summed by one task, in the order of their places, so the bits do
not depend on the threads. Nor do they depend on which of two ways is taken:

- One task links the places that have the same target into a list, and all share out the lists.
- Many short terms go one by one to a wide copy of the result. Tasks share out only the axes that
  the result has in common with the terms.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from jitdnn.codegen.conversion import accumulator_type
from jitdnn.codegen.formula import compute
from jitdnn.codegen.index import Index, clamp, minimum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tile import TileShape, TileVariable
from jitdnn.codegen.tiling import Blocks, Tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.core.tracing import Formula, apply
from jitdnn.kernels import costs
from jitdnn.kernels.gather import LOOKUP_STEPS, load_integer, positions, store_integer
from jitdnn.kernels.schedule import SERVER_CORES, Schedule
from jitdnn.kernels.tasks import TASK_ELEMENTS, in_tasks

_SUM_VECTORS = 8
# Terms go one by one if each has at most this many elements, and the result at most so many times
# as many as they have together.
_SHORT_TERM, _DENSE = 8, 8
_END = -1
# How a term that goes by itself joins its target. All but the first always go that way.
_JOINS = {
    name: Formula.of(partial(apply, name), 2) for name in ("add", "multiply", "maximum", "minimum")
}
# A place's record: the number of its target, the offsets of that and of its term, the next place.
_KEY, _TARGET, _TERM, _NEXT = range(4)


@dataclass(frozen=True)
class _Lists:
    """The scratch in which places are linked."""

    records: View
    # The first place for each target. Only the entries of targets in use are ever touched.
    heads: View
    # How many targets are in use, and then the number of each.
    used: View

    def field(self, place: Index, number: int) -> View:
        return self.records.at(place=place, field=number)

    def head(self, key: Index) -> View:
        return View(self.heads.buffer, {}, key)


@dataclass(frozen=True)
class _Link:
    terms: View
    indices: Mapping[str, View]
    result: View
    places: Mapping[str, Index]
    lists: _Lists
    last_first: bool
    skipped: int | None

    def emit(self, k: KernelBuilder) -> None:
        for _ in k.parallel("link"):
            self._note_places(k)
            self._link_places(k)

    def _note_places(self, k: KernelBuilder) -> None:
        lists, numbers = self.lists, scratch("numbers", data_type.s64, self.places)
        for where in k.nest(self.places):
            place = numbers.at(**where).offset
            target = where | positions(k, self.result, self.indices, where)
            key = lists.heads.at(**target).offset
            store_integer(k, lists.field(place, _KEY), key)
            store_integer(k, lists.field(place, _TARGET), self.result.at(**target).offset)
            store_integer(k, lists.field(place, _TERM), self.terms.at(**where).offset)
            store_integer(k, lists.head(key), _END)

    def _link_places(self, k: KernelBuilder) -> None:
        """Each goes to the front of its list."""
        lists, total, skipped = self.lists, product(self.places.values()), self.skipped
        count = k.variable(k.integer(0), "count")
        for step in k.range("place", total):
            place = step if self.last_first else total - 1 - step
            key = load_integer(k, lists.field(place, _KEY))
            with k.when(1 if skipped is None else (key < skipped) + (key > skipped)):
                following, known = load_integer(k, lists.head(key)), k.index("known", count.get())
                store_integer(k, lists.field(place, _NEXT), following)
                store_integer(k, lists.head(key), place)
                # The entry stays only if its list is new. A branch here would be hard to predict.
                store_integer(k, lists.used.at(entry=known + 1), key)
                count.set(k.integer(known + (following < 0)))
        store_integer(k, lists.used.at(entry=0), k.index("known", count.get()))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return "Link the places whose indices are equal into lists."


@dataclass(frozen=True)
class _Combine:
    terms: View
    result: View
    lists: _Lists
    parts: Index
    columns: Mapping[str, Blocks]
    method: str
    # Whether the result holds anything but zeros beforehand.
    has_base: bool

    def emit(self, k: KernelBuilder) -> None:
        lists = self.lists
        for task in k.parallel("scatter", part=self.parts, **self.columns):
            count, part = load_integer(k, lists.used.at(entry=0)), task.pop("part")
            first, end = ((part + n) * count // self.parts for n in range(2))
            for step in k.range("list", end - first):
                key = load_integer(k, lists.used.at(entry=first + step + 1))
                head = load_integer(k, lists.head(key))
                result = self._moved(k, self.result, head, _TARGET).at(**task)
                if self.method == "set":
                    sweep(k, result, self._moved(k, self.terms, head, _TERM).at(**task))
                else:
                    self._sum(k, result, head, task)

    def _sum(self, k: KernelBuilder, result: View, head: Index, task: Mapping[str, Index]) -> None:
        dtype = accumulator_type(result.dtype)
        lanes, width = (*task,)[-1] if task else "element", k.target.lanes(dtype) if task else 1
        cut = tiles(result[lanes].size, _SUM_VECTORS * width, width)
        loops: dict[str, Index | Tiles] = {**result.sizes, lanes: cut}
        for where in k.nest(loops):
            shape = TileShape(k, {lanes: where[lanes].size}, lanes, width, dtype)
            total = TileVariable(shape.load(result.at(**where)) if self.has_base else shape.zeros())
            count = k.variable(k.integer(0), "count")
            for place in self._walk(k, head):
                term = self._moved(k, self.terms, place, _TERM).at(**task).at(**where)
                total.set(total.get().map(lambda a, b: a + b, term))
                count.set(count.get() + 1)
            tile = total.get()
            if self.method == "mean":
                divisor = count.get().cast("sitofp", "double").broadcast(width)
                tile = shape.tile(vector / divisor for vector in tile.vectors.values())
            tile.store(result.at(**where))

    def _walk(self, k: KernelBuilder, head: Index) -> Iterator[Index]:
        current = k.variable(k.integer(head), "place")
        with k.forever("term") as leave_if:
            place = k.index("place", current.get())
            yield place
            current.set(k.integer(load_integer(k, self.lists.field(place, _NEXT))))
            leave_if(current.get() < 0)

    def _moved(self, k: KernelBuilder, view: View, place: Index, field: int) -> View:
        """The view's columns, at the offset that a place's record holds."""
        offset = load_integer(k, self.lists.field(place, field))
        return replace(view, axes={axis: view[axis] for axis in self.columns}, offset=offset)

    def describe(self, sizes: Mapping[str, int]) -> str:
        if self.method == "set":
            return f"Copy the last term of each list to {self.result.buffer.name}."
        return f"Sum the terms of each list into {self.result.buffer.name}, in their order."


@dataclass(frozen=True)
class _OneByOne:
    terms: View
    indices: Mapping[str, View]
    result: View
    tasks: Mapping[str, Blocks]
    # None if a term replaces its target.
    join: Formula | None

    def emit(self, k: KernelBuilder) -> None:
        places = [axis for axis in self.terms.axes if axis not in self.tasks or self._varies(axis)]
        for task in k.parallel("scatter", **self.tasks):
            terms, result = self.terms.at(**task), self.result.at(**task)
            indices = {axis: view.at(**task) for axis, view in self.indices.items()}
            for where in k.nest({axis: terms[axis].size for axis in places}):
                target = result.at(**where, **positions(k, result, indices, where))
                if self.join:
                    join = partial(compute, self.join)
                    sweep(k, target, target, terms.at(**where), function=join, dtype=target.dtype)
                else:
                    sweep(k, target, terms.at(**where))

    def _varies(self, axis: str) -> bool:
        return any(axis in view.axes for view in self.indices.values())

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Take the terms to their places in {self.result.buffer.name}, one by one."


def plan_scatter(
    schedule: Schedule,
    base: View | None,
    indices: Mapping[str, View],
    terms: View,
    result: View,
    method: str,
    skipped: int | None = None,
) -> None:
    """The reverse of `plan_gather`. With no base, it starts from zeros.

    The method is "set", "mean" or one of `_JOINS`. The target numbered `skipped` gets no terms.
    """
    if not (schedule.elements(terms) and schedule.elements(result)):
        schedule.copy(base, result)
        return
    indexed = {axis for view in indices.values() for axis in view.axes}
    columns = {a: result[a].size for a in result.by_stride() if a not in indexed.union(indices)}
    is_short = schedule.value(product(columns.values())) <= _SHORT_TERM
    is_dense = schedule.elements(result) <= _DENSE * schedule.elements(terms)
    is_quicker = (
        is_short and skipped is None and (method == "set" or (method == "add" and is_dense))
    )
    if is_quicker or method not in ("add", "mean", "set"):
        _plan_one_by_one(schedule, base, indices, terms, result, _JOINS.get(method))
        return
    schedule.copy(base, result)
    places = {axis: size for axis, size in terms.sizes.items() if axis not in columns}
    targets = {axis: size for axis, size in result.sizes.items() if axis not in columns}
    count, width = product(places.values()), product(columns.values())
    link = data_type.s32 if schedule.value(count) < 2**31 else data_type.s64
    lists = _Lists(
        scratch("records", data_type.s64, {"place": count, "field": _NEXT + 1}),
        scratch("heads", link, targets),
        scratch("used", data_type.s64, {"entry": count + 1}),
    )
    lookups = costs.formula_cycles(schedule.target, schedule.value(count), 2 * LOOKUP_STEPS)
    schedule.add(_Link(terms, indices, result, places, lists, method == "set", skipped), lookups)
    parts = clamp(count * minimum(width, TASK_ELEMENTS) // TASK_ELEMENTS, 1, 4 * SERVER_CORES)
    tasks = in_tasks(schedule, columns)
    schedule.add(
        _Combine(terms, result, lists, parts, tasks, method, base is not None),
        lookups + costs.sum_cycles(schedule.target, schedule.elements(terms)),
    )


def _plan_one_by_one(
    schedule: Schedule,
    base: View | None,
    indices: Mapping[str, View],
    terms: View,
    result: View,
    join: Formula | None,
) -> None:
    sums, wide, order = result, accumulator_type(result.dtype), result.by_stride()
    if join and wide is not result.dtype:
        sums = scratch("sums", wide, {axis: result[axis].size for axis in order})
    if base and sums is not result:
        schedule.map(lambda value: value, sums, base, dtype=wide)
    else:
        schedule.copy(base, sums)
    shared = {axis: result[axis].size for axis in order if axis not in indices}
    each = schedule.elements(terms) // schedule.value(product(shared.values()))
    tasks = in_tasks(schedule, shared, max(TASK_ELEMENTS // each, _SHORT_TERM))
    cycles = costs.formula_cycles(schedule.target, schedule.elements(terms), LOOKUP_STEPS)
    schedule.add(_OneByOne(terms, indices, sums, tasks, join), cycles)
    if sums is not result:
        schedule.map(lambda value: value, result, sums, dtype=wide)
