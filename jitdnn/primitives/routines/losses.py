"""Cross entropy. A target is only compared with class numbers, so it never forms an address."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.functions import exp_of_nonpositive, log
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.reduction import Group, Position, Reduction
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.primitives.layouts import any_axes
from jitdnn.primitives.lowering import Lowering

IGNORED = -1


@dataclass(frozen=True)
class _CrossEntropy:
    """The loss at each position and its target's weight; or, given `result`, the gradient."""

    reduction: Reduction
    # The probability that the target has alone, and that which every class gets.
    own: float
    spread: float

    def emit(self, k: KernelBuilder) -> None:
        for group in self.reduction.groups(k, "cross_entropy"):
            emit = self._gradient if "result" in group else self._loss
            emit(group, group.maximum("logits"), group["target"])

    def _loss(self, group: Group, top: Value, target: Value) -> None:
        def terms(at: Position) -> list[Value]:
            gap, weight, is_target = at("logits") - top, at("weight"), at("classes").equals(target)
            picked = exp_of_nonpositive(gap), weight.where(is_target, 0), gap.where(is_target, 0)
            return [*picked, weight, weight * gap] if self.spread else [*picked]

        total, share, gap, *everyone = group.sums(terms, 5 if self.spread else 3)
        shift = log(total)
        loss = (shift - gap) * share * self.own
        if everyone:
            loss += (everyone[0] * shift - everyone[1]) * self.spread
        group["losses"], group["shares"] = loss.where(target > IGNORED, 0), share

    def _gradient(self, group: Group, top: Value, target: Value) -> None:
        def wanted(at: Position) -> Value:
            weight = at("weight")
            return weight * weight.like(self.own + self.spread).where(
                at("classes").equals(target), self.spread
            )

        def power(at: Position) -> Value:
            return exp_of_nonpositive(at("logits") - top)

        keeps = self.reduction.holds_exactly("result")

        def terms(at: Position) -> list[Value]:
            value = power(at)
            if keeps:
                at.store("result", value)
            return [value, wanted(at)]

        total, mass = group.sums(terms, 2)
        scale, slope = mass / total, group["gradient"] / group["divisor"]
        for at in group.positions():
            change = ((at("result") if keeps else power(at)) * scale - wanted(at)) * slope
            at.store("result", change.where(target > IGNORED, 0))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Find the cross entropy or its gradient {self.reduction}."


@dataclass(frozen=True)
class _Total:
    reduction: Reduction
    is_mean: bool

    def emit(self, k: KernelBuilder) -> None:
        for group in self.reduction.groups(k, "total"):
            loss, share = group.sums(lambda at: [at("losses"), at("shares")], 2)
            group["divisor"] = divisor = share if self.is_mean else share.like(1)
            group["loss"] = loss / divisor

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Sum the losses {self.reduction}."


def cross_entropy(lowering: Lowering, rank: int, reduction: str, smoothing: float) -> None:
    """Also sets `divisor`, which is the targets' total weight for a mean, and otherwise 1."""
    views = _inputs(lowering, rank)
    target, dtype = views["target"], compute_type(views["logits"].dtype)
    loss, divisor = _per_loss(lowering, "loss", target, reduction), _scalar(lowering, "divisor")
    if reduction == "none" or not lowering.elements(target):
        lowering.apply(lambda: 1.0, divisor)
    if not lowering.elements(target):
        lowering.apply(lambda: math.nan if reduction == "mean" else 0.0, loss)
        return
    each = {name: scratch(name, dtype, target.sizes) for name in ("losses", "shares")}
    _add_step(lowering, views | each | ({"losses": loss} if reduction == "none" else {}), smoothing)
    if reduction != "none":
        whole = Reduction.of(each | {"loss": loss, "divisor": divisor}, list(target.axes))
        lowering.add(_Total(whole, reduction == "mean"), lowering.elements(target) / 4)


def cross_entropy_backward(lowering: Lowering, rank: int, reduction: str, smoothing: float) -> None:
    views = _inputs(lowering, rank)
    views["result"] = lowering.view("result", any_axes(rank), ["batch"])
    views["gradient"] = _per_loss(lowering, "gradient", views["target"], reduction)
    if lowering.elements(views["result"]):
        _add_step(lowering, views | {"divisor": _scalar(lowering, "divisor")}, smoothing)


def _inputs(lowering: Lowering, rank: int) -> dict[str, View]:
    batch, classes, *rest = axes = any_axes(rank)
    logits = lowering.view("logits", axes, [batch])
    numbers = np.arange(lowering.value(logits[classes].size))
    return {
        "logits": logits,
        "target": lowering.view("target", [batch, *rest], [batch]),
        "classes": lowering.constant("classes", numbers, data_type.s32, [classes]),
        "weight": lowering.optional_view("weight", [classes])
        or lowering.constant("weight", [1], compute_type(logits.dtype), [classes]),
    }


def _scalar(lowering: Lowering, name: str) -> View:
    return lowering.operand(name, ["only"])


def _per_loss(lowering: Lowering, name: str, target: View, reduction: str) -> View:
    if reduction == "none":
        return lowering.view(name, list(target.axes), ["batch"])
    return _scalar(lowering, name)


def _add_step(lowering: Lowering, views: Mapping[str, View], smoothing: float) -> None:
    logits = views["logits"]
    classes = list(logits.axes)[1]
    spread = smoothing / max(1, lowering.value(logits[classes].size))
    step = _CrossEntropy(Reduction.of(views, [classes]), 1 - smoothing, spread)
    lowering.add(step, 2 * lowering.elements(logits))
