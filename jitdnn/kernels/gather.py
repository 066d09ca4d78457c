"""Gathers rows of a table by their indices, and sums rows back into a table.

Every index is clamped after it is loaded, so no value can lead outside a tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen import access
from jitdnn.codegen.index import Index, clamp, maximum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tile import TileShape, TileVariable
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule

_TASK_ELEMENTS = 1 << 13
_SUM_VECTORS = 8


@dataclass(frozen=True)
class _Gather:
    table: View
    indices: View
    result: View
    rows: Blocks

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("gather", rows=self.rows):
            for step in k.range("row", task["rows"].size):
                place = task["rows"].start + step
                row = _look_up(k, self.indices.at(place=place), self.table["row"].size - 1)
                sweep(k, self.result.at(place=place), self.table.at(row=row))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return "Copy the rows of the table that the indices name."


@dataclass(frozen=True)
class _SegmentSum:
    """Row r sums the terms whose places `order` lists from `edges[r]` to `edges[r + 1]`."""

    terms: View
    order: View
    edges: View
    result: View
    rows: Blocks
    is_mean: bool

    def emit(self, k: KernelBuilder) -> None:
        width, places = k.target.lanes(data_type.f64), self.order["place"].size
        columns = tiles(self.result["column"].size, _SUM_VECTORS * width)
        for task in k.parallel("segment_sum", rows=self.rows):
            for step in k.range("row", task["rows"].size):
                row = task["rows"].start + step
                first, end = (_look_up(k, self.edges.at(edge=row + n), places) for n in range(2))
                for span in k.tiles("column", columns):
                    shape = TileShape(k, {"column": span.size}, "column", width, data_type.f64)
                    total = TileVariable(shape.zeros())
                    for number in k.range("term", end - first):
                        place = _look_up(k, self.order.at(place=first + number), places - 1)
                        term = self.terms.at(place=place, column=span)
                        total.set(total.get().map(lambda a, b: a + b, term))
                    tile = total.get()
                    if self.is_mean:
                        count = k.integer(maximum(end - first, 1)).cast("sitofp", "double")
                        tile = shape.tile(v / count.broadcast(width) for v in tile.vectors.values())
                    tile.store(self.result.at(row=row, column=span))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return "Sum the gradients of each row of the table in the order of their places, in f64."


def plan_gather(schedule: Schedule, table: View, indices: View, result: View) -> None:
    """result[place, column] = table[indices[place], column]."""
    if schedule.elements(result) and schedule.elements(table):
        step = _Gather(table, indices, result, _tasks(schedule, result, "place"))
        schedule.add(step, costs.formula_cycles(schedule.target, schedule.elements(result), 4))


def plan_segment_sum(
    schedule: Schedule, terms: View, order: View, edges: View, result: View, is_mean: bool
) -> None:
    if not schedule.elements(terms):
        schedule.copy(None, result)
    elif elements := schedule.elements(result):
        step = _SegmentSum(terms, order, edges, result, _tasks(schedule, result, "row"), is_mean)
        elements += schedule.elements(terms)
        schedule.add(step, costs.formula_cycles(schedule.target, elements, 4))


def _tasks(schedule: Schedule, result: View, axis: str) -> Blocks:
    length = max(1, _TASK_ELEMENTS // schedule.value(result["column"].size))
    return tiles(result[axis].size, 1).in_runs(length)


def _look_up(k: KernelBuilder, cell: View, most: Index) -> Index:
    entry = access.load_broadcast(k, cell, 1, cell.dtype).lane(0)
    return clamp(k.index("entry", entry.cast("sext", "i64")), 0, most)
