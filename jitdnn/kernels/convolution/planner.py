"""Where a convolution's plan starts: it regroups the channels, and picks the cheapest method."""

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.errors import UnimplementedError
from jitdnn.kernels import costs
from jitdnn.kernels.convolution.direct_planner import plan_direct
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.weight_gradient_planner import plan_weight_gradient
from jitdnn.kernels.convolution.winograd.planner import plan_winograd
from jitdnn.kernels.convolution.winograd.tiles import obstacle as winograd_obstacle
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.schedule import Schedule

_LARGE_IMAGE = 128
# With more outputs than fill so many half vectors, one half-empty vector counts for little.
_MOST_HALF_VECTORS = 3


def plan_convolution(schedule: Schedule, layer: Layer, algorithm: str, is_gradient: bool) -> None:
    """Computes the layer's dst or, if `is_gradient`, the gradients of its weights and bias.

    Here its src, dst, bias and epilogue still have all the channels as one axis, "channel".
    """
    dst, then, groups = layer.dst, layer.then, layer.groups
    with ExitStack() as copies:
        dense: dict[Buffer, View] = {}

        def regular(view: View, channels: str = "") -> View:
            if view.buffer not in dense:
                dense[view.buffer] = copies.enter_context(_regular(schedule, view, groups))
                if view is dst and then.reads(dst) and dense[view.buffer] is not dst:
                    schedule.copy(dst, dense[view.buffer])
            return _grouped(dense[view.buffer], groups, channels)

        grouped = Layer(
            layer.windows,
            regular(layer.src, "input"),
            regular(layer.weights),
            regular(dst, "output"),
            layer.bias and regular(layer.bias, "output"),
            then.viewed(lambda view: _over_all_pixels(regular(view, "output"), dst)),
            layer.zero_point and layer.zero_point.viewed(lambda view: regular(view, "output")),
        )
        with _best_width(schedule, grouped, algorithm):
            _plan_best_method(schedule, grouped, algorithm, is_gradient)
    # Every method reads and writes the data once. It counts when the threads are decided.
    size = sum(schedule.elements(view) * view.dtype.itemsize for view in (layer.src, dst))
    schedule.cycles += costs.copy_cycles(schedule.target, size // 2)


def _best_width(schedule: Schedule, layer: Layer, algorithm: str) -> AbstractContextManager[None]:
    """Half vectors, if they cost half as much, suit outputs that leave a whole one half empty."""
    half = schedule.target.at_half_width
    if half is None or {layer.src.dtype, layer.weights.dtype} != {layer.sum_type}:
        return nullcontext()
    lanes = half.lanes(layer.sum_type)
    count = math.ceil(layer.outputs / lanes)
    if count % 2 == 0 or count > _MOST_HALF_VECTORS or layer.outputs <= lanes / 2:
        return nullcontext()
    # With channels first a direct sum has pixels along its vectors, and fills whole ones.
    may_transform = layer.groups > 1 and algorithm != "direct" and not winograd_obstacle(layer)
    lies_along = may_transform or layer.dst["output"].step == 1
    widths = ["half", "whole"] if lies_along else ["whole", "half"]
    is_half = schedule.choose.among("vectors", widths, "those are the widths") == "half"
    return schedule.retargeted(half) if is_half else nullcontext()


def _plan_best_method(schedule: Schedule, layer: Layer, algorithm: str, is_gradient: bool) -> None:
    if not schedule.elements(layer.src) or not schedule.elements(layer.dst):
        if is_gradient:
            schedule.copy(None, layer.weights)
            schedule.sum(layer.dst, layer.bias)
        else:
            schedule.fill(layer.dst, layer.then)
        return
    obstacle = winograd_obstacle(layer)
    if obstacle and algorithm == "winograd":
        raise UnimplementedError(
            f"Winograd's algorithm does not apply, as {obstacle}; use convolution_auto"
        )
    planners = {"direct": plan_weight_gradient if is_gradient else _plan_direct_data}
    if not obstacle:
        planners["winograd"] = partial(plan_winograd, is_gradient=is_gradient)
    trials = {name: schedule.trial() for name in planners if algorithm in (name, "auto")}
    for name, trial in trials.items():
        if schedule.kept_order.get("method", name) == name:
            planners[name](trial, layer)
        else:
            trial.cycles = math.inf  # It cannot be chosen, but the plan still names it.
    # Forcing a field that only one method has chooses that method.
    trials = {n: t for n, t in trials.items() if t.choose.unused() in ([], ["method"])} or trials
    constraint = obstacle if algorithm == "auto" else "the caller's algorithm says so"
    constraint = constraint or "the other fields belong to it"
    schedule.adopt(schedule.cheapest("method", trials, constraint, order_of=str))


def _plan_direct_data(schedule: Schedule, layer: Layer) -> None:
    if not _plan_pointwise(schedule, layer):
        plan_direct(schedule, layer)


def _over_all_pixels(operand: View, dst: View) -> View:
    """With all of dst's batch and spatial axes or none, so that they flatten alike."""
    pixels = {name: size for name, size in dst.sizes.items() if name != "channel"}
    if not pixels.keys() & operand.axes.keys():
        return operand
    return operand.with_axes(
        **{n: Axis(size, 0) for n, size in pixels.items() if n not in operand.axes}
    )


def _regular(schedule: Schedule, view: View, groups: int) -> AbstractContextManager[View]:
    """Takes a tensor through a dense copy if windows or groups would cut across its blocks."""
    size = schedule.value(view["channel"].size)
    block = math.prod(size for size, _ in view["channel"].blocks)
    blocked = {name for name, axis in view.axes.items() if axis.blocks}
    splits_blocks = groups not in (1, size) and size // groups % block
    if not splits_blocks and blocked <= {"channel", "group", "input", "output"}:
        return nullcontext(view)
    sizes = dict(sorted(view.sizes.items(), key=lambda item: item[0] == "channel"))
    return schedule.staged(view, scratch(f"dense_{view.buffer.name}", view.dtype, sizes))


def _grouped(view: View, groups: int, name: str) -> View:
    """With its channels as groups, and the channels of one group under `name`."""
    if "channel" not in view.axes:
        return view
    axes = dict(view.axes)
    channels = axes.pop("channel")
    if groups == channels.size:
        return replace(view, axes=axes | {"group": channels, name: Axis(1, 0)})
    size = channels.size // groups
    group = Axis(groups, channels.offset(size) if groups > 1 else 0)
    return replace(
        view, axes=axes | {"group": group, name: replace(channels, size=size).simplified()}
    )


def _plan_pointwise(schedule: Schedule, layer: Layer) -> bool:
    """Plans a 1x1 layer with channels first as a matrix product for each image, if that pays."""
    spatial = [w.name for w in layer.windows]
    src, dst = (view.at(group=0).merged("pixel", spatial) for view in (layer.src, layer.dst))
    if layer.groups > 1 or any(
        w.taps != 1 or w.stride != 1 or w.padding or w.inputs != w.outputs for w in layer.windows
    ):
        return False
    if not src or not dst or src["pixel"] != dst["pixel"] or src["pixel"].step != 1:
        return False
    # Small images do better in tiles that run on from one image into the next.
    is_small = schedule.value(src["pixel"].size) < _LARGE_IMAGE and src["batch"].size != 1
    if schedule.settle("is_small", is_small):
        return False
    weights = layer.weights.at(group=0, **dict.fromkeys(layer.taps, 0))
    operands = [view.at(group=0).merged("pixel", spatial) for view in layer.then.operands]
    if None in operands:
        return False
    then = Epilogue(layer.then.formula, tuple(filter(None, operands)))
    zero = layer.zero_point and layer.zero_point.at(group=0)
    plan_product(schedule, src, weights, dst, then, axes=("pixel", "output", "input"), zeros=[zero])
    return True
