"""Cross entropy. A target is only compared with class numbers, so it never forms an address."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View, coordinate
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type
from jitdnn.core.traced_math import exp_of_nonpositive, log, where
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.operator import Descs, Names, Operator, Pass, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors

# The target of a position that does not count. So is any lower number.
IGNORED = -1
_CLASS = ["class"]
_STATISTICS = "maximum", "total"
# Class numbers are compared as floats, and f32 holds no more of them exactly.
_MOST_CLASSES_IN_F32 = 2**24


@dataclass(frozen=True)
class CrossEntropy(Operator):
    """src has logits (batch, classes, ...), `target` class numbers, and `weights` (classes,).

    A reduced loss has the shape (1,). A mean divides by the targets' total weight, `divisor`.
    For each position, the gradient also gets the `maximum` of the logits, and the `total` of their
    exponentials after that is subtracted.
    """

    # "mean", "sum" or "none".
    reduction: str
    # The share of the target's probability that is spread over all classes.
    smoothing: float

    kind = "cross_entropy"
    inputs = "src", "target", "weights"
    optional = "weights", "divisor"
    passes = (Pass((*inputs, *_STATISTICS, "divisor", "diff_dst"), ("diff_src",)),)

    @property
    def saved(self) -> Names:
        return (*_STATISTICS, "divisor") if self.reduction == "mean" else _STATISTICS

    def shapes(self, given: Shapes) -> Shapes:
        batch, classes, *space = given["src"]
        dst = (batch, *space) if self.reduction == "none" else (1,)
        positions = dict.fromkeys(("target", *_STATISTICS), (batch, *space))
        return {**positions, "weights": (classes,), "dst": dst, "divisor": (1,)}

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return types["src"] if name == "dst" else compute_type(types["src"])

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        views = self._views(tensors)
        results = {name: views.pop(name) for name in self.results + self.saved if name in views}
        forward = partial(self._forward, self._spread(tensors), list(views["target"].axes))
        plan_rows(schedule, forward, views, results, dtype=_arithmetic(views["src"]))

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        views = self._views(tensors)
        results = {"diff_src": views.pop("diff_src")}
        backward = partial(self._backward, self._spread(tensors))
        plan_rows(schedule, backward, views, results, dtype=_arithmetic(views["src"]))

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        batch, _, *space = any_axes(len(shapes["src"]))
        losses = [batch, *space] if self.reduction == "none" else [None]
        positions = dict.fromkeys(("target", *_STATISTICS), (batch, *space))
        return {"src": [batch, None, *space], **positions, "dst": losses}

    def _forward(
        self, spread: float, positions: list[str], src: Traced, target: Traced, **at: Traced
    ) -> dict[str, Number]:
        maximum, is_target = along.max(src, _CLASS), at["classes"] == target
        gap = src - maximum
        total = along.sum(exp_of_nonpositive(gap), _CLASS)
        log_total, share = log(total), where(target > IGNORED, 1, 0)
        if "weights" in at:
            share = along.sum(where(is_target, at["weights"], 0), _CLASS)
        loss = (log_total - along.sum(where(is_target, gap, 0), _CLASS)) * share
        if spread:
            weights = at.get("weights", 1)
            everyone = log_total * along.sum(weights, _CLASS) - along.sum(weights * gap, _CLASS)
            loss = loss * (1 - self.smoothing) + everyone * spread
        loss, divisor = where(target > IGNORED, loss, 0), along.sum(share, positions)
        if self.reduction != "none":
            loss = along.sum(loss, positions)
        loss = loss / divisor if self.reduction == "mean" else loss
        return {"dst": loss, "divisor": divisor, "maximum": maximum, "total": total}

    def _backward(
        self, spread: float, src: Traced, target: Traced, **at: Traced
    ) -> dict[str, Number]:
        power = exp_of_nonpositive(src - at["maximum"])
        wanted = where(at["classes"] == target, 1 - self.smoothing + spread, spread)
        wanted = wanted * at["weights"] if "weights" in at else wanted
        scale = (along.sum(wanted, _CLASS) if "weights" in at else 1) / at["total"]
        slope = at["diff_dst"] / at.get("divisor", 1)
        return {"diff_src": where(target > IGNORED, (power * scale - wanted) * slope, 0)}

    def _spread(self, tensors: Tensors) -> float:
        return self.smoothing / max(1, cast(int, tensors.shape("src")[1]))

    def _views(self, tensors: Tensors) -> dict[str, View]:
        shape = tensors.shape("src")
        batch, _, *space = any_axes(len(shape))
        losses = [batch, *space] if self.reduction == "none" else ["only"]
        return {
            **tensors.views(("src", "diff_src"), [batch, *_CLASS, *space]),
            **tensors.views(("dst", "diff_dst"), losses),
            **tensors.views(["target", *_STATISTICS], [batch, *space]),
            **tensors.views(["weights"], _CLASS),
            **tensors.views(["divisor"], ["only"]),
            "classes": coordinate(_CLASS[0], shape[1]),
        }


def _arithmetic(logits: View) -> data_type:
    is_long = cast(int, logits[_CLASS[0]].size) > _MOST_CLASSES_IN_F32
    return data_type.f64 if is_long else compute_type(logits.dtype)
