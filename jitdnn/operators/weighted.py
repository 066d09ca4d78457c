"""What the inner product and the convolutions share across their three directions."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jitdnn.codegen.view import View
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.zero_points import ZeroPoint
from jitdnn.operators.operator import Names, Operator, Pass
from jitdnn.operators.tensors import Tensors


class Roles(NamedTuple):
    """What one direction calls the layer's four tensors."""

    src: str
    weights: str
    bias: str
    dst: str


FORWARD = Roles("src", "weights", "bias", "dst")
BACKWARD_DATA = Roles("diff_src", "weights", "bias", "diff_dst")
BACKWARD_WEIGHTS = Roles("src", "diff_weights", "diff_bias", "diff_dst")


def roles_of(tensors: Container[str]) -> Roles:
    if "dst" in tensors:
        return FORWARD
    return BACKWARD_DATA if "diff_src" in tensors else BACKWARD_WEIGHTS


def zero_point_of(tensors: Tensors, src: View, outputs: str = "") -> ZeroPoint | None:
    """The source's. In a graph it is an input, and so are the sums along the axis `outputs`."""
    if "src_zero" not in tensors:
        values = tensors.zero_points(src)
        return ZeroPoint(values) if values else None
    return ZeroPoint(
        tensors.operand("src_zero", ["one"]), tensors.optional("weight_sums", [outputs])
    )


@dataclass(frozen=True)
class Weighted(Operator):
    """Its three directions are one product with the roles exchanged, so `plan` serves them all."""

    flushes_subnormals = takes_epilogue = True
    inputs: ClassVar[Names] = "src", "weights", "bias"
    passes = (
        Pass(("diff_dst", "weights"), ("diff_src",)),
        Pass(("src", "diff_dst"), ("diff_weights",), ("diff_bias",), "backward_weights"),
    )

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        self.plan(schedule, tensors)
