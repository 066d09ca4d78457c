"""Local response normalization."""

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.target import Target
from jitdnn.kernels.local_response import Response, plan_response
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes, image_axes, like, row_major
from jitdnn.operators.operator import Descs, Operator, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import common_float_type


@dataclass(frozen=True)
class LocalResponse(Operator):
    """dst = src * (k + alpha * the mean of src * src over a window) ** -beta."""

    # The mean divides by this, for each axis of the window.
    size: int
    # How far the window reaches before its centre, and after it.
    reach: tuple[int, int]
    alpha: float
    beta: float
    k: float
    # Otherwise the window lies along each spatial axis.
    across_channels: bool = True

    kind = "lrn"

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        common_float_type(tensors)
        return {name: like(md, row_major(tensors["src"])) for name, md in tensors.items()}

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        batch, *others = any_axes(len(shapes["src"]))
        return dict.fromkeys(shapes, (batch, None, *others[1:]))

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        rank = len(tensors.shape("src"))
        axes = image_axes(rank) if rank <= 5 else ["batch", "channel", *any_axes(rank)[2:]]
        src, dy = tensors.view("src", axes), tensors.optional("diff_dst", axes)
        result = tensors.view("diff_src" if dy else "dst", axes)
        windowed = axes[1:2] if self.across_channels else axes[2:]
        response = Response(self.k, self.alpha / self.size ** len(windowed), self.beta)
        reach = dict.fromkeys(windowed, self.reach) or {"channel": (0, 0)}
        plan_response(schedule, response, reach, src, dy, result, tensors.epilogue(result))

    plan_backward = plan
