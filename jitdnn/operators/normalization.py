"""Batch, layer, instance and group normalization, which differ only in their axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.elements import Element
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type
from jitdnn.core.layout import Ints, factors
from jitdnn.core.traced_math import relu, sqrt, where
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes, laid_out, like, row_major
from jitdnn.operators.operator import Descs, Names, Operator, Pass, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import common_float_type

STATISTICS = ("mean", "variance")
# Times this, no sum of squares overflows, and a variance that was too large does not underflow.
_SHRINK: Mapping[Element, float] = {
    data_type.f16: 1,
    data_type.bf16: 2**-85,
    data_type.f32: 2**-85,
    data_type.f64: 2**-682,
}


class _Axes(NamedTuple):
    # What a mean is over, and what the gradient of the weights is summed over.
    row: frozenset[str]
    unweighted: frozenset[str]


@dataclass(frozen=True)
class Normalization(Operator):
    """dst = weights * (src - mean) / sqrt(variance + epsilon) + bias, with the biased variance.

    DNNL gives the weights and the bias as the two rows of `scale_shift`.
    """

    # The dims of src that the statistics have, and those that the weights have.
    statistics_dims: Ints
    weights_dims: Ints
    epsilon: float
    # Whether the statistics are inputs, and not those of src.
    is_given: bool = False
    # Whether a ReLU follows. The workspace then tells the gradient where it was positive.
    relu: bool = False
    # If not 0, dim 1 of the statistics counts so many groups of channels.
    groups: int = 0
    kind: str = "normalization"

    takes_epilogue = True
    in_place = (("src", "dst"),)
    passes = (
        Pass(
            ("src", *STATISTICS, "diff_dst", "scale_shift", "weights", "workspace"),
            ("diff_src",),
            ("diff_scale_shift", "diff_weights", "diff_bias"),
            "backward",
        ),
    )

    @property
    def inputs(self) -> Names:
        return "src", *(STATISTICS if self.is_given else ()), "scale_shift", "weights", "bias"

    @property
    def optional(self) -> Names:
        parameters = "scale_shift", "weights", "bias"
        return parameters if self.relu else (*parameters, "workspace")

    @property
    def saved(self) -> Names:
        return (() if self.is_given else STATISTICS) + (("workspace",) if self.relu else ())

    def shapes(self, given: Shapes) -> Shapes:
        src = given["src"]
        grouped = (src[0], self.groups) if self.groups else src
        statistics = tuple(grouped[dim] for dim in self.statistics_dims)
        weights = tuple(src[dim] for dim in self.weights_dims)
        return {
            **dict.fromkeys(("dst", "workspace"), src),
            **dict.fromkeys(STATISTICS, statistics),
            **dict.fromkeys(("weights", "bias"), weights),
            "scale_shift": (2, *weights),
        }

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        if name == "dst":
            return types["src"]
        return data_type.u8 if name == "workspace" else compute_type(types["src"])

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        is_data = name in ("dst", "diff_src")
        return super().result_order(name, shape, strides) if is_data else None

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        common_float_type({name: md for name, md in tensors.items() if name != "workspace"})
        data = row_major(tensors["src"])
        strides = [abs(factors(data)[dim][0][1]) for dim in self.statistics_dims]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return {
            name: laid_out(md, order) if name in STATISTICS else like(md, data)
            for name, md in tensors.items()
        }

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        views, axes = self._views(tensors)
        results = {name: views.pop(name) for name in ("dst", *self.saved) if name in views}
        forward = partial(self._forward, axes, _SHRINK[views["src"].dtype])
        plan_rows(schedule, forward, views, results, tensors.epilogue(results["dst"]))

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        views, axes = self._views(tensors)
        names: Names = "diff_src", "diff_weights", "diff_bias"
        results = {name: views.pop(name) for name in names if name in views}
        plan_rows(
            schedule, partial(self._backward, axes, _SHRINK[views["src"].dtype]), views, results
        )

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        """All but the channels. The length that a layer norm takes its mean over may vary."""
        data: list[str | None] = [*any_axes(len(shapes["src"]))]
        for dim in self.weights_dims:
            if dim in self.statistics_dims:
                data[dim] = None
        weights = [data[dim] for dim in self.weights_dims]
        return {
            **dict.fromkeys(("src", "dst", "workspace"), data),
            **dict.fromkeys(STATISTICS, tuple(data[dim] for dim in self.statistics_dims)),
            **dict.fromkeys(("weights", "bias"), weights),
            "scale_shift": [None, *weights],
        }

    def _forward(self, axes: _Axes, shrink: float, src: Traced, **at: Traced) -> dict[str, Number]:
        given = (at["mean"], at["variance"]) if self.is_given else along.moments(src, axes.row)
        mean, variance, gap, scale, _ = self._standardized(axes, shrink, src, *given)
        y = gap * scale
        y = y * at["weights"] if "weights" in at else y
        y = y + at["bias"] if "bias" in at else y
        dst = relu(y) if self.relu else y
        return {"dst": dst, "mean": mean, "variance": variance, "workspace": y > 0}

    def _backward(self, axes: _Axes, shrink: float, src: Traced, **at: Traced) -> dict[str, Number]:
        dy = where(at["workspace"] > 0, at["diff_dst"], 0) if self.relu else at["diff_dst"]
        *_, gap, scale, slope = self._standardized(axes, shrink, src, at["mean"], at["variance"])
        # Weights that are the same all along a row stay out of its sums, which then serve twice.
        is_uniform = axes.row <= axes.unweighted
        g = dy
        if "weights" in at:
            g, slope = (dy, slope * at["weights"]) if is_uniform else (dy * at["weights"], slope)
        total, moment = along.sum(g, axes.row), along.sum(g * gap, axes.row) * scale
        if not self.is_given:
            count = along.count(axes.row)
            g = g - total / count - gap * (moment * scale / count)
        if not is_uniform:
            moment, total = (along.sum(each, axes.unweighted) for each in (dy * (gap * scale), dy))
        elif samples := axes.unweighted - axes.row:
            moment, total = along.sum(moment, samples), along.sum(total, samples)
        return {"diff_src": g * slope, "diff_weights": moment, "diff_bias": total}

    def _standardized(
        self, axes: _Axes, shrink: float, src: Traced, mean: Traced, variance: Traced
    ) -> tuple[Traced, ...]:
        """The mean and the variance; a gap and a scale, whose product is the standard score; and
        the derivative of that score at fixed statistics.

        A row whose statistics have overflowed is measured again, shrunk.
        """
        if self.is_given:
            scale = 1 / sqrt(variance + self.epsilon)
            return mean, variance, src - mean, scale, scale
        overflowed = ~(variance < math.inf)
        small_mean, small_variance = along.moments(src * shrink, axes.row, only_if=overflowed)
        mean = where(overflowed, small_mean * (1 / shrink), mean)
        variance = where(overflowed, small_variance * (1 / shrink) * (1 / shrink), variance)
        # If only a sum overflowed, the variance may be small enough for epsilon to matter.
        fits = variance < math.inf
        factor = where(fits, 1, shrink)
        scale = 1 / sqrt(where(fits, variance + self.epsilon, small_variance))
        return mean, variance, src * factor - where(fits, mean, small_mean), scale, scale * factor

    def _views(self, tensors: Tensors) -> tuple[dict[str, View], _Axes]:
        axes = any_axes(len(tensors.shape("src")))
        kept = [axes[dim] for dim in self.statistics_dims]
        weighted = [axes[dim] for dim in self.weights_dims]
        views = tensors.views(("src", "dst", "diff_dst", "diff_src", "workspace"), axes)
        views |= tensors.views(("weights", "bias", "diff_weights", "diff_bias"), weighted)
        for prefix in "", "diff_":
            if pair := tensors.optional(f"{prefix}scale_shift", ["row", *weighted]):
                views |= {f"{prefix}weights": pair.at(row=0), f"{prefix}bias": pair.at(row=1)}
        if self.groups:
            halves = {axes[1]: self.groups, "member": tensors.shape("src")[1] // self.groups}
            views = {name: view.split(axes[1], halves) for name, view in views.items()}
            weighted.append("member")
        views |= tensors.views(STATISTICS, kept)
        whole = frozenset(views["src"].axes)
        return views, _Axes(whole.difference(kept), whole.difference(weighted))


@dataclass(frozen=True)
class Statistics(Normalization):
    """A norm's mean and variance, without its result."""

    takes_epilogue = False
    inputs, results, saved = ("src",), STATISTICS, ()

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        views, axes = self._views(tensors)
        results = {name: views.pop(name) for name in STATISTICS}
        forward = partial(self._forward, axes, _SHRINK[views["src"].dtype])
        plan_rows(schedule, forward, views, results)


@dataclass(frozen=True)
class RunningStatistics(Operator):
    """Moves running statistics towards the mean of the measured ones, which are (rows, channels).

    `shares` has the weight of an old value, and then those of a measured mean and variance.
    """

    kind = "running_statistics"
    inputs = "running_mean", "running_variance", *STATISTICS, "shares"
    results = "new_mean", "new_variance"

    def shapes(self, given: Shapes) -> Shapes:
        rows, channels = given["mean"]
        each = dict.fromkeys((*self.inputs[:2], *self.results), (channels,))
        return {**each, "variance": (rows, channels), "shares": (3,)}

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return types[name.replace("new", "running")]

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return dict.fromkeys(STATISTICS, ("batch", None))

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        shares = tensors.view("shares", ["which"])
        inputs = tensors.views(STATISTICS, ["batch", "channel"])
        inputs |= tensors.views(self.inputs[:2], ["channel"])
        for number, name in enumerate(("stays", "of_mean", "of_variance")):
            inputs[name] = shares.at(which=number)

        def moved(stays: Traced, **at: Traced) -> dict[str, Number]:
            return {
                f"new_{name}": at[f"running_{name}"] * stays
                + along.sum(at[name], ["batch"]) * at[f"of_{name}"]
                for name in STATISTICS
            }

        results = tensors.views(self.results, ["channel"])
        plan_rows(schedule, moved, inputs, results, dtype=data_type.f64)
