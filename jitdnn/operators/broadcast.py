"""The gradient of broadcasting."""

from dataclasses import dataclass

from jitdnn.core import traced_reductions as along
from jitdnn.core.layout import Ints
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.operator import Operator, Shapes
from jitdnn.operators.tensors import Tensors


@dataclass(frozen=True)
class SumTo(Operator):
    """Sums src along the axes where `shape` has 1."""

    shape: Ints

    kind = "reduction"

    def shapes(self, given: Shapes) -> Shapes:
        pairs = zip(self.shape, given["src"], strict=True)
        return {
            "src": tuple(whole if size == 1 else size for size, whole in pairs),
            "dst": self.shape,
        }

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(self.shape))
        summed = [axis for axis, size in zip(axes, self.shape, strict=True) if size == 1]
        inputs, results = tensors.views(["src"], axes), tensors.views(["dst"], axes)
        plan_rows(schedule, lambda src: {"dst": along.sum(src, summed)}, inputs, results)
