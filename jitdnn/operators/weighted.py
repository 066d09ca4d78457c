"""What the inner product and the convolutions share across their three directions."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.zero_points import ZeroPoint
from jitdnn.operators.operator import Descs, Names, Operator, Pass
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


class WordLayouts(NamedTuple):
    """How `any` makes way for words. Stored tensors depend on it, so each version keeps its own."""

    shortest_run: int
    puts_few_channels_last: bool


WORD_LAYOUTS = WordLayouts(2, puts_few_channels_last=True)
VERSION_1_WORD_LAYOUTS = WordLayouts(8, puts_few_channels_last=False)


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

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return self.layouts_for(tensors, target, WORD_LAYOUTS)

    def layouts_for(self, tensors: Descs, target: Target, words: WordLayouts) -> Descs:
        raise NotImplementedError

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        self.plan(schedule, tensors)
