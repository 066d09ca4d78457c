"""Batch, layer, instance, group and RMS normalization, which differ mainly in their axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.elements import Element
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type
from jitdnn.core.layout import Ints, factors
from jitdnn.core.traced_math import relu, sqrt, where
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels.rows.grouping import MEMBER, Grouping
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes, laid_out, like, row_major
from jitdnn.operators.operator import Descs, Names, Operator, Pass, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import BYTES, check_float_types, common_float_type

STATISTICS = ("mean", "variance")
# The tensors that have the shape of src, as their gradients do.
_DATA = "src", "src_1", "dst", "workspace"
# Times this, no sum of squares overflows, and a variance that was too large does not underflow.
# The other types are too narrow to overflow.
_SHRINK: Mapping[Element, float] = {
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

    DNNL 1 gives the weights and the bias as the two rows of `scale_shift`.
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
    # Whether the mean counts as 0, so that the variance is the mean square. There is no `mean`.
    is_rms: bool = False
    # Whether `src_1` is added, before any ReLU.
    adds: bool = False
    # The names of the weights and the bias, which oneDNN 3 calls scale and shift.
    parameters: tuple[str, str] = "weights", "bias"

    takes_epilogue = True
    in_place = (("src", "dst"),)

    @property
    def statistics(self) -> Names:
        return ("variance",) if self.is_rms else STATISTICS

    @property
    def inputs(self) -> Names:
        given = self.statistics if self.is_given else ()
        return "src", *given, "scale_shift", *self.parameters, *(["src_1"] if self.adds else [])

    @property
    def optional(self) -> Names:
        names = "scale_shift", *self.parameters, *([] if self.relu else ["workspace"])
        # The gradient can measure a mean square again.
        return (*names, "variance") if self.is_rms and not self.is_given else names

    @property
    def saved(self) -> Names:
        return (() if self.is_given else self.statistics) + (("workspace",) if self.relu else ())

    @property
    def passes(self) -> tuple[Pass, ...]:
        weights, _ = self.parameters
        reads = "src", *self.statistics, "diff_dst", "scale_shift", weights, "workspace"
        writes = "diff_src", *(["diff_src_1"] if self.adds else [])
        may_write = tuple(f"diff_{name}" for name in ("scale_shift", *self.parameters))
        return (Pass(reads, writes, may_write, "backward"),)

    def shapes(self, given: Shapes) -> Shapes:
        src = given["src"]
        grouped = (src[0], self.groups) if self.groups else src
        statistics = tuple(grouped[dim] for dim in self.statistics_dims)
        weights = tuple(src[dim] for dim in self.weights_dims)
        return {
            **dict.fromkeys(_DATA, src),
            **dict.fromkeys(STATISTICS, statistics),
            **dict.fromkeys(self.parameters, weights),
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
        numbers = {name: md for name, md in tensors.items() if name != "workspace"}
        check_float_types(numbers, BYTES if "dst" in tensors else ())
        common_float_type({name: md for name, md in numbers.items() if name not in _DATA})
        data = row_major(tensors["src"])
        strides = [abs(factors(data)[dim][0][1]) for dim in self.statistics_dims]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return {
            name: laid_out(md, order) if name in STATISTICS else like(md, data)
            for name, md in tensors.items()
        }

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        self._plan(schedule, tensors, self._forward, ("dst", *self.saved))

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        results = "diff_src", "diff_src_1", "diff_weights", "diff_bias"
        self._plan(schedule, tensors, self._backward, results)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        """All but the channels. The length that a layer norm takes its mean over may vary."""
        data: list[str | None] = [*any_axes(len(shapes["src"]))]
        for dim in self.weights_dims:
            if dim in self.statistics_dims:
                data[dim] = None
        weights = [data[dim] for dim in self.weights_dims]
        return {
            **dict.fromkeys(_DATA, data),
            **dict.fromkeys(STATISTICS, tuple(data[dim] for dim in self.statistics_dims)),
            **dict.fromkeys(self.parameters, weights),
            "scale_shift": [None, *weights],
        }

    def _forward(self, axes: _Axes, shrink: float, src: Traced, **at: Traced) -> dict[str, Number]:
        if self.is_given:
            mean, variance = at.get("mean"), at["variance"]
        elif self.is_rms:
            mean, variance = None, along.mean(src * src, axes.row)
        else:
            mean, variance = along.moments(src, axes.row)
        statistics, gap, scale, _ = self._standardized(axes, shrink, src, mean, variance)
        y = gap * scale
        y = y * at["weights"] if "weights" in at else y
        y = y + at["bias"] if "bias" in at else y
        y = y + at["src_1"] if self.adds else y
        return {"dst": relu(y) if self.relu else y, **statistics, "workspace": y > 0}

    def _backward(self, axes: _Axes, shrink: float, src: Traced, **at: Traced) -> dict[str, Number]:
        dy = where(at["workspace"] > 0, at["diff_dst"], 0) if self.relu else at["diff_dst"]
        variance = at["variance"] if "variance" in at else along.mean(src * src, axes.row)
        _, gap, scale, slope = self._standardized(axes, shrink, src, at.get("mean"), variance)
        # Sums along the axes that both a row and a weight span serve all three gradients.
        shared, rest = axes.row & axes.unweighted, axes.row - axes.unweighted
        total, moment = _sum(dy, shared), _sum(dy * gap, shared) * scale
        g, g_total, g_moment = dy, total, moment
        if "weights" in at and rest:
            g, g_total, g_moment = (each * at["weights"] for each in (dy, total, moment))
        elif "weights" in at:  # They are the same all along a row, and so stay out of its sums.
            slope *= at["weights"]
        if not self.is_given:
            count = along.count(axes.row)
            g = g if self.is_rms else g - _sum(g_total, rest) / count
            g = g - gap * (_sum(g_moment, rest) * scale / count)
        return {
            "diff_src": g * slope,
            "diff_src_1": dy,
            "diff_weights": _sum(moment, axes.unweighted - shared),
            "diff_bias": _sum(total, axes.unweighted - shared),
        }

    def _standardized(
        self, axes: _Axes, shrink: float, src: Traced, mean: Traced | None, variance: Traced
    ) -> tuple[dict[str, Number], Traced, Traced, Traced]:
        """The statistics; a gap and a scale, whose product is the standard score; and the
        derivative of that score at fixed statistics.

        A row whose statistics have overflowed is measured again, shrunk.
        """
        if self.is_given:
            scale = 1 / sqrt(variance + self.epsilon)
            return {}, src if mean is None else src - mean, scale, scale
        overflowed = ~(variance < math.inf)
        small_mean, small_variance = along.moments(src * shrink, axes.row, only_if=overflowed)
        if mean is None:
            small_variance += small_mean * small_mean
        variance = where(overflowed, small_variance * (1 / shrink) * (1 / shrink), variance)
        # If only a sum overflowed, the variance may be small enough for epsilon to matter.
        fits = variance < math.inf
        factor = where(fits, 1, shrink)
        scale = 1 / sqrt(where(fits, variance + self.epsilon, small_variance))
        if mean is None:
            return {"variance": variance}, src * factor, scale, scale * factor
        mean = where(overflowed, small_mean * (1 / shrink), mean)
        gap = src * factor - where(fits, mean, small_mean)
        return {"mean": mean, "variance": variance}, gap, scale, scale * factor

    def _plan(
        self,
        schedule: Schedule,
        tensors: Tensors,
        function: Callable[..., Mapping[str, Number]],
        names: Names,
    ) -> None:
        """Plans `function`, for those of the named results that there are."""
        axes = any_axes(len(tensors.shape("src")))
        kept = [axes[dim] for dim in self.statistics_dims]
        weighted = [axes[dim] for dim in self.weights_dims]
        views = self._views(tensors, axes, weighted)
        then = tensors.epilogue(views["dst"]) if "dst" in views else Epilogue()
        then = then.after_multiplying(tensors.common_scale("src"))
        with ExitStack() as copies:
            if self.groups:
                grouping = Grouping(schedule, views["src"], axes[1], self.groups)
                then = then.viewed(grouping.read)
                for name, view in views.items():
                    is_result = name in names
                    views[name] = (
                        copies.enter_context(grouping.written(view))
                        if is_result
                        else grouping.read(view)
                    )
                weighted.append(MEMBER)
            views |= tensors.views(STATISTICS, kept)
            whole = frozenset(axis for axis, size in views["src"].sizes.items() if size != 1)
            spans = _Axes(whole.difference(kept), whole.difference(weighted))
            results = {name: views.pop(name) for name in names if name in views}
            shrink = _SHRINK.get(views["src"].dtype, 1)
            dtype = compute_type(*(view.dtype for view in (*views.values(), *results.values())))
            plan_rows(schedule, partial(function, spans, shrink), views, results, then, dtype)

    def _views(
        self, tensors: Tensors, axes: Sequence[str], weighted: Sequence[str]
    ) -> dict[str, View]:
        """All but the statistics. However they come, the parameters are `weights` and `bias`."""
        views: dict[str, View] = {}
        for prefix in "", "diff_":
            views |= tensors.views([prefix + name for name in _DATA], axes)
            pair = tensors.optional(f"{prefix}scale_shift", ["row", *weighted])
            for row, role in enumerate(("weights", "bias")):
                own = tensors.optional(prefix + self.parameters[row], weighted)
                if view := pair.at(row=row) if pair else own:
                    views[prefix + role] = view
        return views


def _sum(x: Traced, axes: frozenset[str]) -> Traced:
    return along.sum(x, axes) if axes else x


@dataclass(frozen=True)
class Statistics(Normalization):
    """A norm's mean and variance, without its result."""

    takes_epilogue = False
    inputs, results, saved = ("src",), STATISTICS, ()

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        self._plan(schedule, tensors, self._forward, STATISTICS)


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
