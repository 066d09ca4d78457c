"""Softmax and its logarithm."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from jitdnn.codegen.target import Target
from jitdnn.core import traced_reductions as along
from jitdnn.core.traced_math import exp, exp_of_nonpositive, log1p, where
from jitdnn.core.tracing import Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import alike, any_axes
from jitdnn.operators.operator import Apply, Backward, Descs, Operator, Pass, Shapes, Values
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import BYTES, check_float_types


@dataclass(frozen=True)
class Softmax(Operator):
    axis: int
    is_log: bool = False

    takes_epilogue = True
    in_place = (("src", "dst"),)
    passes = (Pass(("dst", "diff_dst"), ("diff_src",)),)

    @property
    def kind(self) -> str:
        return "logsoftmax" if self.is_log else "softmax"

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        check_float_types(tensors, () if "diff_src" in tensors else BYTES)
        return alike(tensors)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        inputs, results = tensors.views(["src"], axes), tensors.views(["dst"], axes)
        then = tensors.epilogue(results["dst"]).after_multiplying(tensors.common_scale("src"))
        plan_rows(schedule, self._forward, inputs, results, then)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        inputs = tensors.views(["src", "dst", "diff_dst"], axes)
        plan_rows(schedule, self._backward, inputs, tensors.views(["diff_src"], axes))

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return dict.fromkeys(shapes, any_axes(len(shapes["src"])))

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        if tensors["dst"].dtype.itemsize >= 4:
            return super().gradient(apply, tensors, wanted)
        # The gradient would magnify the rounding of a narrow result, so that is computed again.
        from_source = Pass(("src", "diff_dst"), ("diff_src",))
        return apply(Backward(self, from_source), tensors, from_source.writes)

    def _forward(self, src: Traced) -> dict[str, Traced]:
        gap = src - along.max(src, self._row)
        powers = exp_of_nonpositive(gap)
        if not self.is_log:
            return {"dst": powers * (1 / along.sum(powers, self._row))}
        # Summed with the largest term, which is 1, a near certainty's few digits would be lost.
        ties = along.sum(where(gap == 0, 1, 0), self._row)
        return {"dst": gap - log1p(along.sum(where(gap == 0, 0, powers), self._row) + (ties - 1))}

    def _backward(self, diff_dst: Traced, **saved: Traced) -> dict[str, Traced]:
        dst = (saved if "dst" in saved else self._forward(saved["src"]))["dst"]
        if self.is_log:
            return {"diff_src": diff_dst - exp(dst) * along.sum(diff_dst, self._row)}
        return {"diff_src": dst * (diff_dst - along.sum(diff_dst * dst, self._row))}

    @property
    def _row(self) -> list[str]:
        return any_axes(self.axis + 1)[-1:]


@dataclass(frozen=True)
class MaskedSoftmax(Softmax):
    """As in attention, a row that is all minus infinity gives zeros, and not NaN."""

    def _forward(self, src: Traced) -> dict[str, Traced]:
        largest = along.max(src, self._row)
        powers = exp_of_nonpositive(src - where(largest == -math.inf, 0, largest))
        total = along.sum(powers, self._row)
        return {"dst": powers * where(total == 0, 0, 1 / total)}
