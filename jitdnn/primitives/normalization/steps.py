"""The mathematics of normalization, on one group of elements at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jitdnn.codegen.elements import Element
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.functions import maximum, sqrt
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.reduction import Group, Position, Reduction
from jitdnn.codegen.value import Value
from jitdnn.core.data_types import data_type

# Times this, no sum of squares overflows, and a variance that was too large does not underflow.
_SHRINK: Mapping[Element, float] = {
    data_type.f16: 1,
    data_type.bf16: 2**-85,
    data_type.f32: 2**-85,
    data_type.f64: 2**-682,
}


class Scaling(NamedTuple):
    """An element x is normalized to (x * shrink - centre) * scale.

    Shrink is 1, and the centre is the mean, unless the variance is too large for its type.
    """

    shrink: Value
    centre: Value
    scale: Value

    @staticmethod
    def read(elements: Callable[[str], Value]) -> Scaling:
        return Scaling(*map(elements, Scaling._fields))

    def gap(self, x: Value) -> Value:
        return (-self.centre).add_product(x, self.shrink)


@dataclass(frozen=True)
class _Step:
    reduction: Reduction

    def emit(self, k: KernelBuilder) -> None:
        for group in self.reduction.groups(k, type(self).__name__.lower()):
            self.compute(group)

    def compute(self, group: Group) -> None:
        raise NotImplementedError

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"{self.action} {self.reduction}."

    @property
    def action(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Normalize(_Step):
    """The whole forward pass, which reads each group from memory once."""

    epsilon: float
    relu: bool
    then: Epilogue
    action = "Find the mean and variance, and normalize"

    def compute(self, group: Group) -> None:
        mean, variance, scaling = _rescued(group, *_moments(group), self.epsilon)
        if "mean" in group:
            group["mean"], group["variance"] = mean, variance
        for at in group.positions():
            y = at("beta").add_product(scaling.gap(at("src")) * scaling.scale, at("gamma"))
            if "workspace" in group:
                at.store("workspace", y.like(1).where(y > 0, 0))
            at.finish("dst", maximum(y, 0) if self.relu else y, self.then)


class Measure(_Step):
    action = "Find the mean and variance"

    def compute(self, group: Group) -> None:
        group["means"], group["variances"] = _moments(group)
        group["counts"] = group.count


class Pool(_Step):
    action = "Pool the statistics of the parts"

    def compute(self, group: Group) -> None:
        count, total = group.sums(lambda at: [at("counts"), at("counts") * at("means")], 2)
        rough = total / count

        def terms(at: Position) -> list[Value]:
            gap = at("means") - rough
            return [at("counts") * gap, at("counts") * at("variances").add_product(gap, gap)]

        group["mean"], group["variance"] = _corrected(rough, count, *group.sums(terms, 2))


@dataclass(frozen=True)
class FindScaling(_Step):
    """For later phases. It reads the elements only where the statistics overflowed."""

    epsilon: float
    corrects_statistics: bool
    action = "Find how to scale the elements"

    def compute(self, group: Group) -> None:
        mean, variance, scaling = _rescued(group, group["mean"], group["variance"], self.epsilon)
        if self.corrects_statistics:
            group["mean"], group["variance"] = mean, variance
        group["shrink"], group["centre"], group["scale"] = scaling


@dataclass(frozen=True)
class Gradient(_Step):
    """The whole backward pass, but for a scale and shift that vary within a group."""

    epsilon: float
    is_gamma_uniform: bool
    action = "Sum the gradient and compute diff_src"

    def compute(self, group: Group) -> None:
        if "scale" in group:
            scaling = Scaling.read(group.__getitem__)
        else:
            *_, scaling = _rescued(group, group["mean"], group["variance"], self.epsilon)
        scale = scaling.scale

        def slope(at: Position) -> Value:
            dy = _incoming(group, at)
            return dy if self.is_gamma_uniform else dy * at("gamma")

        def terms(at: Position) -> list[Value]:
            g = slope(at)
            return [g, g * scaling.gap(at("src"))]

        total, moment = group.sums(terms, 2)
        if "diff_gamma" in group:
            group["diff_gamma"], group["diff_beta"] = moment * scale, total
        level, tilt = total / group.count, -(moment * scale * scale / group.count)
        factor = (scale * group["gamma"] if self.is_gamma_uniform else scale) * scaling.shrink
        for at in group.positions():
            gap = scaling.gap(at("src"))
            at.store("diff_src", (slope(at) - level).add_product(gap, tilt) * factor)


class SumGradients(_Step):
    action = "Sum the gradients of the scale and shift"

    def compute(self, group: Group) -> None:
        def terms(at: Position) -> list[Value]:
            dy = _incoming(group, at)
            gap = Scaling.read(at).gap(at("src")) if "shrink" in group else at("src") - at("centre")
            return [dy * (gap * at("scale")), dy]

        group["gammas"], group["betas"] = group.sums(terms, 2)


class AddParts(_Step):
    action = "Add up the parts"

    def compute(self, group: Group) -> None:
        totals = group.sums(lambda at: [at("gammas"), at("betas")], 2)
        group["diff_gamma"], group["diff_beta"] = totals


def _rescued(
    group: Group, mean: Value, variance: Value, epsilon: float
) -> tuple[Value, Value, Scaling]:
    """The statistics and their scaling. Lines that overflowed are measured again, shrunk."""
    k, shrink = mean.k, _SHRINK[group.stored_type]
    usual = mean, variance, mean.like(1), mean, 1 / sqrt(variance + epsilon)
    results = [k.variable(value) for value in usual]
    overflowed = (variance < math.inf).equals(0)
    with k.when(overflowed.any()):
        small_mean, small_variance = _moments(group, lambda at: at("src") * shrink)
        mean = (small_mean / shrink).where(overflowed, mean)
        variance = (small_variance / shrink / shrink).where(overflowed, variance)
        # If only a sum overflowed, the variance may be small enough for epsilon to matter.
        fits = variance < math.inf
        rescued = (
            *(mean, variance, mean.like(1).where(fits, shrink), mean.where(fits, small_mean)),
            1 / sqrt((variance + epsilon).where(fits, small_variance)),
        )
        for result, value in zip(results, rescued, strict=True):
            result.set(value)
    mean, variance, *scaling = (result.get() for result in results)
    return mean, variance, Scaling(*scaling)


def _moments(
    group: Group, element: Callable[[Position], Value] = lambda at: at("src")
) -> tuple[Value, Value]:
    """Two passes, since the mean square less the squared mean would cancel."""
    rough = group.sum(element) / group.count

    def terms(at: Position) -> list[Value]:
        gap = element(at) - rough
        return [gap, gap * gap]

    return _corrected(rough, group.count, *group.sums(terms, 2))


def _corrected(rough: Value, count: Value, gaps: Value, squares: Value) -> tuple[Value, Value]:
    """The mean and variance, from sums of the distances to a mean that has rounding errors."""
    error = gaps / count
    return rough + error, maximum(squares / count - error * error, 0)


def _incoming(group: Group, at: Position) -> Value:
    dy = at("diff_dst")
    return dy.where(at("workspace") > 0, 0) if "workspace" in group else dy
