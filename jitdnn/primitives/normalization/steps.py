"""The mathematics of normalization, on one group of elements at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.functions import maximum, sqrt
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.reduction import Group, Position, Reduction
from jitdnn.codegen.value import Value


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
        mean, variance = _moments(group)
        if "mean" in group:
            group["mean"], group["variance"] = mean, variance
        scale = 1 / sqrt(variance + self.epsilon)
        for at in group.positions():
            y = at("beta").add_product((at("src") - mean) * scale, at("gamma"))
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
class Gradient(_Step):
    """The whole backward pass, but for a scale and shift that vary within a group."""

    epsilon: float
    is_gamma_uniform: bool
    action = "Sum the gradient and compute diff_src"

    def compute(self, group: Group) -> None:
        mean, scale = group["mean"], 1 / sqrt(group["variance"] + self.epsilon)

        def slope(at: Position) -> Value:
            dy = _incoming(group, at)
            return dy if self.is_gamma_uniform else dy * at("gamma")

        def terms(at: Position) -> list[Value]:
            g = slope(at)
            return [g, g * (at("src") - mean)]

        total, moment = group.sums(terms, 2)
        if "diff_gamma" in group:
            group["diff_gamma"], group["diff_beta"] = moment * scale, total
        level, tilt = total / group.count, -(moment * scale * scale / group.count)
        factor = scale * group["gamma"] if self.is_gamma_uniform else scale
        for at in group.positions():
            at.store("diff_src", (slope(at) - level).add_product(at("src") - mean, tilt) * factor)


class SumGradients(_Step):
    action = "Sum the gradients of the scale and shift"

    def compute(self, group: Group) -> None:
        def terms(at: Position) -> list[Value]:
            dy = _incoming(group, at)
            return [dy * ((at("src") - at("mean")) * at("scale")), dy]

        group["gammas"], group["betas"] = group.sums(terms, 2)


class AddParts(_Step):
    action = "Add up the parts"

    def compute(self, group: Group) -> None:
        totals = group.sums(lambda at: [at("gammas"), at("betas")], 2)
        group["diff_gamma"], group["diff_beta"] = totals


def _moments(group: Group) -> tuple[Value, Value]:
    """Two passes, since the mean square less the squared mean would cancel."""
    rough = group.sum(lambda at: at("src")) / group.count

    def terms(at: Position) -> list[Value]:
        gap = at("src") - rough
        return [gap, gap * gap]

    return _corrected(rough, group.count, *group.sums(terms, 2))


def _corrected(rough: Value, count: Value, gaps: Value, squares: Value) -> tuple[Value, Value]:
    """The mean and variance, from sums of the distances to a mean that has rounding errors."""
    error = gaps / count
    return rough + error, maximum(squares / count - error * error, 0)


def _incoming(group: Group, at: Position) -> Value:
    dy = at("diff_dst")
    return dy.where(at("workspace") > 0, 0) if "workspace" in group else dy
