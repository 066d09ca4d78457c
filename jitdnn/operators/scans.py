"""Operators that walk along an axis: running sums, and the position of an extreme."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from jitdnn.codegen.target import Target
from jitdnn.codegen.view import coordinate, scalar
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type
from jitdnn.core.traced_math import where
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.scan import plan_scan
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.operator import AnyShape, Apply, Descs, Shapes, Values
from jitdnn.operators.tensors import Tensors


@dataclass(frozen=True)
class CumulativeSum(AnyShape):
    axis: int

    kind = name = "cumsum"
    direction = "undef"

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        src, dst = tensors.operand("src", axes), tensors.operand("dst", axes)
        plan_scan(schedule, src, dst, axes[self.axis])

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        sums = apply(self, {"src": np.flip(tensors["diff_dst"], self.axis)})["dst"]
        return {"diff_src": np.flip(sums, self.axis)}


@dataclass(frozen=True)
class ArgExtreme(AnyShape):
    """The first position of the largest or smallest element along an axis, or of a NaN.

    It leaves a dim of 1. dst has the type that it computes in, which must hold every position.
    """

    axis: int
    is_largest: bool
    arithmetic: data_type

    direction = "undef"

    @property
    def kind(self) -> str:
        return "argmax" if self.is_largest else "argmin"

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": tuple(1 if dim == self.axis else n for dim, n in enumerate(given["src"]))}

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return self.arithmetic

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        src, axis = tensors.view("src", axes), axes[self.axis]

        def first(src: Traced, position: Traced, length: Traced) -> dict[str, Number]:
            extreme = (along.maximum if self.is_largest else along.minimum)(src, [axis])
            is_found = (src == extreme) | (src != src)
            return {"dst": along.minimum(where(is_found, position, length), [axis])}

        size = src[axis].size
        inputs = {"src": src, "position": coordinate(axis, size), "length": scalar(size)}
        plan_rows(schedule, first, inputs, tensors.views(["dst"], axes), dtype=self.arithmetic)
