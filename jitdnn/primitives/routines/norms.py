"""Normalization over any axes, with a weight and a bias that are separate and optional."""

from __future__ import annotations

from typing import NamedTuple

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.view import scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels.steps import Sum
from jitdnn.primitives.layouts import any_axes
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.lrn import Response, plan_response
from jitdnn.primitives.normalization.plan import Planner

_RUN_TIME = ["batch"]


class Axes(NamedTuple):
    """Of a tensor of some rank: the dims that the statistics have, and those of the weight."""

    rank: int
    statistics: tuple[int, ...]
    weight: tuple[int, ...]


def normalize(
    lowering: Lowering, axes: Axes, epsilon: float, is_given: bool, is_backward: bool
) -> None:
    """`is_given` says that the statistics are constants, and not those of the data."""
    names = any_axes(axes.rank)
    kept, weighted = ([names[dim] for dim in dims] for dims in (axes.statistics, axes.weight))
    # Two such axes could merge in the partial sums, which would then not fit the weight's gradient.
    assert len(set(weighted) - set(kept)) <= 1
    planner = Planner(lowering, axes.rank, kept != weighted, epsilon)
    planner.kept, planner.over = kept, [name for name in names if name not in kept]
    planner.others = [name for name in names if name not in weighted]
    for role, name, own_axes in (
        ("mean", "means", kept),
        ("variance", "variances", kept),
        ("gamma", "weight", weighted),
        ("beta", "bias", weighted),
        ("diff_gamma", "diff_weight", weighted),
        ("diff_beta", "diff_bias", weighted),
    ):
        if view := lowering.optional_view(name, own_axes, _RUN_TIME):
            planner.views[role] = view
    if is_backward:
        planner.backward(is_given)
    else:
        planner.forward(is_training=True, global_stats=is_given, relu=False)


def update_running(lowering: Lowering) -> None:
    """Moves the running statistics towards the mean of the rows of the measured ones.

    `shares` has the weight of the old value, then those of a mean and of a variance.
    """
    shares = lowering.view("shares", ["which"])
    for number, name in enumerate(("mean", "variance"), 1):
        running = lowering.view(f"running_{name}", ["channel"])
        rows = lowering.view(f"{name}s", ["batch", "channel"], _RUN_TIME)
        total = scratch(f"{name}_total", data_type.f64, running.sizes)
        lowering.add(Sum(rows, total), lowering.elements(rows))
        operands = running, shares.at(which=0), total, shares.at(which=number)
        lowering.apply(
            lambda old, stays, new, enters: old * stays + new * enters, running, *operands
        )


def local_response(
    lowering: Lowering, rank: int, size: int, alpha: float, beta: float, k: float
) -> None:
    """Unlike DNNL's, a window of even size is whole, with its extra channel before the centre."""
    axes = ["batch", "channel", *any_axes(rank)[2:]]
    x, result = (lowering.view(name, axes, _RUN_TIME) for name in ("source", "result"))
    dy, reach = lowering.optional_view("gradient", axes, _RUN_TIME), (size // 2, (size - 1) // 2)
    response = Response(k, alpha / size, beta)
    plan_response(lowering, response, {"channel": reach}, x, dy, result, Epilogue())
