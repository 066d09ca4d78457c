"""Running sums along an axis. Each line is summed by one task, in order."""

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.conversion import accumulator_type
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import TileShape, TileVariable
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.codegen.view import View
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.tasks import TASK_ELEMENTS, in_tasks

_VECTORS = 8
# A task's lines cover a few cache lines, if they lie side by side.
_LEAST_WIDTH = 64


@dataclass(frozen=True)
class _Scan:
    terms: View
    result: View
    axis: str
    tasks: Mapping[str, Blocks]
    # The axis along which lines lie side by side, if there is one.
    lanes: str | None

    def emit(self, k: KernelBuilder) -> None:
        dtype = accumulator_type(self.result.dtype)
        lanes, width = (self.lanes, k.target.lanes(dtype)) if self.lanes else ("element", 1)
        for task in k.parallel("scan", **self.tasks):
            terms, result = self.terms.at(**task), self.result.at(**task)
            cut = tiles(result[lanes].size, _VECTORS * width, width)
            for where in k.nest({axis: block.size for axis, block in task.items()} | {lanes: cut}):
                shape = TileShape(k, {lanes: where[lanes].size}, lanes, width, dtype)
                total = TileVariable(shape.zeros())
                for step in k.range(self.axis, result[self.axis].size):
                    at = where | {self.axis: step}
                    total.set(total.get().map(lambda a, b: a + b, terms.at(**at)))
                    total.get().store(result.at(**at))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Sum {self.terms.buffer.name} along {self.axis}, and store each partial sum."


def plan_scan(schedule: Schedule, terms: View, result: View, axis: str) -> None:
    if elements := schedule.elements(result):
        order = result.by_stride()
        lanes = order[-1] if order and order[-1] != axis else None
        room = max(TASK_ELEMENTS // schedule.value(result[axis].size), _LEAST_WIDTH if lanes else 1)
        tasks = in_tasks(
            schedule, {each: result[each].size for each in order if each != axis}, room
        )
        cycles = costs.formula_cycles(schedule.target, elements, 8 if lanes else 32)
        schedule.add(_Scan(terms, result, axis, tasks, lanes), cycles)
