"""From the tensors of any of the six primitives to layouts, a `Layer`, and its steps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.errors import UnimplementedError
from jitdnn.kernels.convolution.direct_planner import plan_direct
from jitdnn.kernels.convolution.layer import GROUP_VECTORS, Layer
from jitdnn.kernels.convolution.weight_gradient_planner import plan_weight_gradient
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.convolution.winograd.planner import plan_winograd
from jitdnn.kernels.convolution.winograd.tiles import obstacle as winograd_obstacle
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.register_tiles import panel_vectors
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.words import less_zero_point, terms_per_word
from jitdnn.primitives.layouts import laid_out, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.weighted import BACKWARD_DATA, FORWARD, Roles, plan_bias_gradient

_LARGE_IMAGE = 128
# Channels that fill no more than this share of their vectors are not put in panels.
_POOR_FILL = 0.7


def choose_layouts(
    roles: Roles, tensors: Mapping[str, MemoryDesc], dtype: data_type, target: Target
) -> dict[str, MemoryDesc]:
    """Channels last and weights in panels, if channels fill the vectors; else channels first."""
    weights, rank, lanes = tensors[roles.weights], tensors[roles.src].ndims, target.lanes(dtype)
    *group, outputs, inputs = range(weights.ndims - rank + 2)
    if roles is BACKWARD_DATA:
        outputs, inputs = inputs, outputs
    is_square = bool(group) and weights.dims[0] > 1 and weights.dims[1] == weights.dims[2]
    is_depthwise = is_square and weights.dims[1] == 1
    along = group[0] if is_depthwise else outputs
    vectors = -(-weights.dims[along] // lanes)
    panel = lanes * min(vectors, GROUP_VECTORS if is_depthwise else panel_vectors(target))
    order = [*group, outputs, *range(len(group) + 2, weights.ndims), inputs]

    data, run = tensors[roles.inputs[0]].data_type, weights.dims[inputs]
    terms = run * math.prod(weights.dims[2 - rank :])
    word = (
        terms_per_word(target, data, weights.data_type, run, terms)
        if "weights" in roles.inputs
        else 1
    )
    words = ((inputs, word),) * (word > 1 and run % word == 0)

    chosen = {name: row_major(desc) for name, desc in tensors.items()}
    if weights.dims[along] <= _POOR_FILL * vectors * lanes:
        return chosen | {roles.weights: laid_out(weights, order)}
    chosen[roles.weights] = laid_out(weights, order, ((along, panel), *words))
    for name in roles.src, roles.dst:
        if is_depthwise or (is_square and weights.dims[along] == panel):
            # A tile needs few channels, so memory is read in order only if they form a block.
            chosen[name] = laid_out(tensors[name], range(rank), ((1, panel),))
        else:
            chosen[name] = laid_out(tensors[name], [0, *range(2, rank), 1])
    return chosen


def plan(
    lowering: Lowering,
    roles: Roles,
    windows: Sequence[Window],
    groups: int | None,
    is_deconvolution: bool,
    algorithm: str,
) -> None:
    """`windows` describe the convolution: this one, or the one that a deconvolution reverses."""
    spatial, taps = [w.name for w in windows], [w.tap for w in windows]
    src, dst = (
        lowering.view(name, ["batch", "channel", *spatial], run_time=["batch"])
        for name in (roles.src, roles.dst)
    )
    weights = lowering.view(roles.weights, [*["group"] * bool(groups), "output", "input", *taps])
    src = less_zero_point(lowering, src, lowering.zero_points(src, ["batch"]), "channel")
    weights = less_zero_point(lowering, weights, lowering.zero_points(weights), "input")
    weights = weights if groups else weights.with_axes(group=Axis(1, 0))
    bias, groups = lowering.optional_view(roles.bias, ["channel"]), groups or 1
    is_gather = roles is FORWARD or roles is BACKWARD_DATA
    if not is_gather and is_deconvolution:
        plan_bias_gradient(lowering, dst, bias)
        bias = None
    if roles is BACKWARD_DATA or (not is_gather and is_deconvolution):
        src, dst, weights = dst, src, weights.renamed(input="output", output="input")
    if is_gather and is_deconvolution == (roles is FORWARD):
        windows = [w.transpose() for w in windows]

    then = lowering.epilogue(dst, ["batch"]) if roles is FORWARD else Epilogue()
    if roles is FORWARD:
        then, bias = then.after_adding(bias), None

    with ExitStack() as copies:
        dense: dict[Buffer, View] = {}

        def regular(view: View, channels: str = "") -> View:
            if view.buffer not in dense:
                dense[view.buffer] = copies.enter_context(_regular(lowering, view, groups))
                if view is dst and then.reads(dst) and dense[view.buffer] is not dst:
                    lowering.copy(dst, dense[view.buffer])
            return _grouped(dense[view.buffer], groups, channels)

        layer = Layer(
            tuple(windows),
            regular(src, "input"),
            regular(weights),
            regular(dst, "output"),
            bias and regular(bias, "output"),
            then.viewed(lambda view: _over_all_pixels(regular(view, "output"), dst)),
        )
        _plan_best_method(lowering, layer, algorithm, is_gradient=not is_gather)


def _plan_best_method(lowering: Lowering, layer: Layer, algorithm: str, is_gradient: bool) -> None:
    if not lowering.elements(layer.src) or not lowering.elements(layer.dst):
        if is_gradient:
            lowering.copy(None, layer.weights)
            plan_bias_gradient(lowering, layer.dst, layer.bias)
        else:
            lowering.fill(layer.dst, layer.then)
        return
    obstacle = winograd_obstacle(layer)
    if obstacle and algorithm == "winograd":
        raise UnimplementedError(
            f"{lowering.name}: Winograd's algorithm does not apply, as {obstacle}; "
            "use convolution_auto"
        )
    planners = {"direct": plan_weight_gradient if is_gradient else _plan_direct_data}
    if not obstacle:
        planners["winograd"] = partial(plan_winograd, is_gradient=is_gradient)
    trials = {name: lowering.trial() for name in planners if algorithm in (name, "auto")}
    for name, trial in trials.items():
        planners[name](trial, layer)
    # Forcing a field that only one method has chooses that method.
    trials = {n: t for n, t in trials.items() if t.choose.unused() in ([], ["method"])} or trials
    constraint = obstacle if algorithm == "auto" else "the descriptor's algorithm says so"
    lowering.adopt(
        lowering.cheapest("method", trials, constraint or "the other fields belong to it")
    )


def _plan_direct_data(lowering: Schedule, layer: Layer) -> None:
    if not _plan_pointwise(lowering, layer):
        plan_direct(lowering, layer)


def _over_all_pixels(operand: View, dst: View) -> View:
    """With all of dst's batch and spatial axes or none, so that they flatten alike."""
    pixels = {name: size for name, size in dst.sizes.items() if name != "channel"}
    if not pixels.keys() & operand.axes.keys():
        return operand
    return operand.with_axes(
        **{n: Axis(size, 0) for n, size in pixels.items() if n not in operand.axes}
    )


def _regular(lowering: Lowering, view: View, groups: int) -> AbstractContextManager[View]:
    """Takes a tensor through a dense copy if windows or groups would cut across its blocks."""
    size = lowering.value(view["channel"].size)
    block = math.prod(size for size, _ in view["channel"].blocks)
    blocked = {name for name, axis in view.axes.items() if axis.blocks}
    splits_blocks = groups not in (1, size) and size // groups % block
    if not splits_blocks and blocked <= {"channel", "group", "input", "output"}:
        return nullcontext(view)
    sizes = dict(sorted(view.sizes.items(), key=lambda item: item[0] == "channel"))
    return lowering.staged(view, scratch(f"dense_{view.buffer.name}", view.dtype, sizes))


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


def _plan_pointwise(lowering: Schedule, layer: Layer) -> bool:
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
    if lowering.value(src["pixel"].size) < _LARGE_IMAGE and src["batch"].size != 1:
        return False
    weights = layer.weights.at(group=0, **dict.fromkeys(layer.taps, 0))
    operands = [view.at(group=0).merged("pixel", spatial) for view in layer.then.operands]
    if None in operands:
        return False
    then = Epilogue(layer.then.formula, tuple(filter(None, operands)))
    plan_product(lowering, src, weights, dst, then, axes=("pixel", "output", "input"))
    return True
