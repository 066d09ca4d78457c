"""Reads or writes a tensor at positions that other tensors hold.

A negative index counts from the end. Every index is clamped after it is loaded, so no value can
lead outside a tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen import access
from jitdnn.codegen.conversion import element_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, clamp, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import finish, sweep
from jitdnn.codegen.tiling import Blocks
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.tasks import in_tasks

# The instructions that find one position.
LOOKUP_STEPS = 32


@dataclass(frozen=True)
class _Gather:
    table: View
    indices: Mapping[str, View]
    result: View
    then: Epilogue
    tasks: Mapping[str, Blocks]
    # The outer axes, which go position by position. What lies inside them is copied whole.
    places: tuple[str, ...]

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("gather", **self.tasks):
            for step in k.nest({axis: task[axis].size for axis in self.places}):
                where = task | {axis: task[axis].start + at for axis, at in step.items()}
                source = self.table.at(**where, **positions(k, self.table, self.indices, where))
                if self.then:
                    finish(k, self.result.at(**where), source, self.then.at(**where))
                else:
                    sweep(k, self.result.at(**where), source)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Copy the parts of {self.table.buffer.name} that the indices name."


def plan_gather(
    schedule: Schedule, table: View, indices: Mapping[str, View], result: View, then: Epilogue
) -> None:
    """`indices` has the positions along some axes of the table, at each position of the result."""
    if not schedule.elements(table):
        schedule.fill(result, then)
    elif elements := schedule.elements(result):
        order = result.by_stride()
        places = order.copy()
        while places and not any(places[-1] in each.axes for each in indices.values()):
            places.pop()
        tasks = in_tasks(schedule, {axis: result[axis].size for axis in order})
        lookups = schedule.value(product(result[axis].size for axis in places)) * len(indices)
        cycles = costs.formula_cycles(schedule.target, elements, 4)
        cycles += costs.formula_cycles(schedule.target, lookups, LOOKUP_STEPS)
        schedule.add(_Gather(table, indices, result, then, tasks, tuple(places)), cycles)


def positions(
    k: KernelBuilder, table: View, indices: Mapping[str, View], where: Mapping[str, Index]
) -> dict[str, Index]:
    found = {}
    for axis, view in indices.items():
        index, length = load_integer(k, view.at(**where)), table[axis].size
        found[axis] = clamp(index + (index < 0) * length, 0, length - 1)
    return found


def load_integer(k: KernelBuilder, cell: View) -> Index:
    return k.index("entry", access.load_broadcast(k, cell, 1, data_type.s64).lane(0))


def store_integer(k: KernelBuilder, cell: View, index: Index) -> None:
    value = k.integer(index).cast("trunc", element_type(cell.dtype))
    access.store(k, cell, "lane", 0, 1, value.broadcast(1))
