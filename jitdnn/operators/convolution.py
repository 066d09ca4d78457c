"""Convolution and transposed convolution, which DNNL calls deconvolution."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import Axis, View
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.layout import Ints
from jitdnn.kernels.convolution.layer import GROUP_VECTORS, Layer
from jitdnn.kernels.convolution.planner import plan_convolution
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.register_tiles import panel_vectors
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.words import terms_per_word
from jitdnn.kernels.zero_points import ZeroPoint, keeps_source, less_zero_point
from jitdnn.operators.layouts import (
    channels_last,
    image_axes,
    is_channels_last,
    laid_out,
    row_major,
    spatial_axes,
)
from jitdnn.operators.operator import Descs, Shapes
from jitdnn.operators.size_classes import RELATED, DimNames, image_classes, octave
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import check_product_types
from jitdnn.operators.weighted import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    Weighted,
    WordLayouts,
    roles_of,
    zero_point_of,
)

# Channels that fill no more than this share of their vectors are not put in panels.
_POOR_FILL = 0.7
# A general kernel has scratch for every subgrid, even if an image is shorter than its stride.
_LONGEST_STRIDE = 32
# By the number of spatial axes, how much of the first a task sums for a deconvolution's bias.
_BIAS_RUNS = {1: 512, 2: 16, 3: 2}


@dataclass(frozen=True)
class Convolution(Weighted):
    """Data is (batch, channels, space...), and the weights ([groups,] outputs, inputs, taps...).

    The first four fields have a number for each spatial axis.
    """

    stride: Ints
    # It counts from 1, as in PyTorch.
    dilation: Ints
    # The padding at each end. At the far end it may be negative.
    before: Ints
    after: Ints
    transposed: bool = False
    # "direct", "winograd", or "auto" for the one that is expected to be faster.
    algorithm: str = "auto"

    gradient_takes_epilogue = True

    @property
    def kind(self) -> str:
        return "deconvolution" if self.transposed else "convolution"

    def shapes(self, given: Shapes) -> Shapes:
        src, weights = given["src"], given["weights"]
        axes = len(src) - 2
        if axes != self._axes or len(weights) - axes not in (2, 3) or min(weights) < 1:
            raise InvalidArgumentsError(f"src {src} and weights {weights} do not suit {self}")
        groups = weights[0] if len(weights) > len(src) else 1
        outputs, inputs, sizes = weights[-axes - 2] * groups, weights[-axes - 1] * groups, src[2:]
        return {
            "src": (src[0], inputs, *sizes),
            "bias": (outputs,),
            "dst": (src[0], outputs, *self.result_sizes(sizes, weights[-axes:])),
        }

    @cached_property
    def _axes(self) -> int | None:
        """The number of spatial axes, if the settings make sense."""
        counts = set(map(len, (self.stride, self.dilation, self.before, self.after)))
        if counts not in ({1}, {2}, {3}):
            return None
        is_valid = min(*self.stride, *self.dilation) >= 1 and min(self.before) >= 0
        return counts.pop() if is_valid else None

    def result_sizes(self, sizes: Sequence[Any], kernel: Sequence[Any]) -> list[int]:
        return result_sizes(
            sizes, kernel, self.stride, self.dilation, self.before, self.after, self.transposed
        )

    def from_pytorch(self, weights: Any, groups: int) -> Any:
        """A view of (out, in / groups, taps...) or, if transposed, (in, out / groups, taps...)."""
        if groups == 1:
            return weights.swapaxes(0, 1) if self.transposed else weights
        weights = weights.reshape(groups, -1, *weights.shape[1:])
        return weights.swapaxes(1, 2) if self.transposed else weights

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        if name != "diff_weights":
            return super().result_order(name, shape, strides)
        # They are in C order or channels last as PyTorch sees them, before `from_pytorch`.
        *groups, first, second = range(len(shape) - len(self.stride))
        taps = range(second + 1, len(shape))
        if self.transposed:
            first, second = second, first
        own = [first, second, *taps]
        if is_channels_last(*(tuple(each[dim] for dim in own) for each in (shape, strides))):
            return [*groups, first, *taps, second]
        return [*groups, *own]

    def layouts_for(self, tensors: Descs, target: Target, words: WordLayouts) -> Descs:
        """Channels last and weights in panels if channels fill the vectors; else channels first."""
        roles, lanes = roles_of(tensors), target.lanes(check_product_types(tensors))
        weights, rank = tensors[roles.weights], tensors[roles.src].ndims
        *group, outputs, inputs = range(weights.ndims - rank + 2)
        if roles is BACKWARD_DATA:
            outputs, inputs = inputs, outputs
        is_square = bool(group) and weights.dims[0] > 1 and weights.dims[1] == weights.dims[2]
        is_depthwise = is_square and weights.dims[1] == 1
        along = group[0] if is_depthwise else outputs
        vectors = -(-weights.dims[along] // lanes)
        panel = lanes * min(vectors, GROUP_VECTORS if is_depthwise else panel_vectors(target))
        order = [*group, outputs, *range(len(group) + 2, weights.ndims), inputs]

        chosen = {name: row_major(desc) for name, desc in tensors.items()}
        read, written = (roles.src, roles.dst) if roles is FORWARD else (roles.dst, roles.src)
        word, run = 1, weights.dims[inputs]
        if roles is not BACKWARD_WEIGHTS:
            terms = run * math.prod(weights.dims[2 - rank :])
            types = tensors[read].data_type, weights.data_type
            word = terms_per_word(target, *types, run, terms, words.shortest_run)
        if weights.dims[along] <= _POOR_FILL * vectors * lanes:
            # A word's channels must be neighbours, here and in the next layer.
            if word > 1 and words.puts_few_channels_last:
                for name in [read, written] if group else [read]:
                    chosen[name] = laid_out(tensors[name], channels_last(rank))
            return chosen | {roles.weights: laid_out(weights, order)}
        blocks = [(along, panel)]
        if word > 1 and run % word == 0:
            blocks.append((inputs, word))
        chosen[roles.weights] = laid_out(weights, order, tuple(blocks))
        for name in roles.src, roles.dst:
            if is_depthwise or (is_square and weights.dims[along] == panel):
                # A tile needs few channels, so memory is read in order only if they form a block.
                chosen[name] = laid_out(tensors[name], range(rank), ((1, panel),))
            else:
                chosen[name] = laid_out(tensors[name], channels_last(rank))
        return chosen

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        """Each direction is a convolution, or the gradient of one's weights, on exchanged roles."""
        roles, shapes = roles_of(tensors), {name: tensors.shape(name) for name in FORWARD[:2]}
        rank, windows = len(shapes["src"]), self._windows(shapes | {"dst": tensors.shape("dst")})
        src, dst = (tensors.view(name, image_axes(rank)) for name in (roles.src, roles.dst))
        axes = ["group", "output", "input", *(window.tap for window in windows)]
        weights = tensors.view(roles.weights, axes[-len(shapes["weights"]) :])
        scales = _scales_of_results(tensors, list(src.axes), list(weights.axes))
        weights = less_zero_point(schedule, weights, tensors.zero_points(weights), "input")
        zero = zero_point_of(tensors, src, "channel")
        if zero and not self._keeps_source(schedule, src, weights, zero, windows):
            src, zero = less_zero_point(schedule, src, zero.value, "channel"), None
        if "group" not in weights.axes:
            weights = weights.with_axes(group=Axis(1, 0))
        bias, then = tensors.optional(roles.bias, ["channel"]), Epilogue()

        is_gradient = roles is BACKWARD_WEIGHTS
        if roles is FORWARD:
            then, bias = tensors.scaling(tensors.epilogue(dst).after_adding(bias), *scales), None
        elif roles is BACKWARD_DATA:
            then = tensors.epilogue(src)
        if is_gradient and self.transposed:
            schedule.sum(dst, bias, {"batch": 1, windows[0].name: _BIAS_RUNS[len(windows)]})
            bias = None
        if roles is BACKWARD_DATA or (is_gradient and self.transposed):
            src, dst, weights = dst, src, weights.renamed(input="output", output="input")
        if roles is (FORWARD if self.transposed else BACKWARD_DATA):
            windows = [window.transpose() for window in windows]
        if not is_gradient:
            taps = math.prod(window.taps for window in windows)
            src, weights = tensors.factors(src, weights, dst, ("channel", "input"), taps)
        layer = Layer(tuple(windows), src, weights, dst, bias, then, zero)
        plan_convolution(schedule, layer, self.algorithm, is_gradient)

    def _keeps_source(
        self, schedule: Schedule, src: View, weights: View, zero: ZeroPoint, windows: list[Window]
    ) -> bool:
        """One correction must serve all the outputs of a channel, which subgrids' taps rule out."""
        if self.transposed or zero.value.axes:
            return False
        pads = any(window.reads_padding for window in windows)
        return keeps_source(schedule, src, weights, zero, weights["input"].size, pads)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        axes = spatial_axes(len(shapes["src"]))
        return {"src": ["batch", None, *axes], "dst": ["batch", None, *map(_of_dst, axes)]}

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        ranges = {"batch": octave(sizes["batch"])} if "batch" in sizes else {}
        lengths, dilations = {}, {}
        for axis, (of_dst, dilation) in self._open_axes.items():
            if sizes.get(axis, 0) > dilation and sizes.get(of_dst, 0) > dilation:
                lengths[axis], dilations[axis] = sizes[axis], dilation
        for axis, own in image_classes(lengths, dilations).items():
            if len(own) > 1:
                ranges[axis], ranges[self._open_axes[axis][0]] = own, RELATED
        return ranges

    @cached_property
    def _open_axes(self) -> dict[str, tuple[str, int]]:
        """Those whose length may vary, each with its name in dst and its dilation."""
        axes = zip(spatial_axes(2 + len(self.stride)), self.stride, self.dilation, strict=True)
        return {
            axis: (_of_dst(axis), dilation)
            for axis, stride, dilation in axes
            if stride <= _LONGEST_STRIDE
        }

    def related_sizes(self, shapes: Mapping[str, Sequence[Index]]) -> Mapping[str, Index]:
        sizes, axes = shapes["src"][2:], spatial_axes(len(shapes["src"]))
        results = self.result_sizes(sizes, shapes["weights"][-len(sizes) :])
        return dict(zip(map(_of_dst, axes), results, strict=True))

    def _windows(self, shapes: Mapping[str, Sequence[Any]]) -> list[Window]:
        """Those of this convolution or, if it is transposed, of the one that it reverses."""
        large, small = shapes["src"][2:], shapes["dst"][2:]
        if self.transposed:
            large, small = small, large
        names, kernel = spatial_axes(2 + len(large)), shapes["weights"][-len(large) :]
        axes = zip(
            names, large, small, kernel, self.stride, self.dilation, self.before, strict=True
        )
        return [Window(*axis) for axis in axes]

    @property
    def dnnl_algorithm(self) -> Algorithm:
        family = "convolution" if self.algorithm == "auto" else self.kind
        return Algorithm[f"{family}_{self.algorithm}"]

    @property
    def settings(self) -> str:
        return f"alg:{self.dnnl_algorithm.name}"

    def operations(self, shapes: Shapes) -> int:
        batch, _, *pixels = shapes["src" if self.transposed else "dst"]
        return 2 * batch * math.prod(pixels) * math.prod(shapes["weights"])

    def notation(self, shapes: Shapes) -> str:
        src, weights, dst = shapes["src"], shapes["weights"], shapes["dst"]
        groups = f"g{weights[0]}" if len(weights) > len(src) else ""
        parts = [f"mb{src[0]}", f"{groups}ic{src[1]}oc{dst[1]}"]
        for w, inputs, outputs in zip(self._windows(shapes), src[2:], dst[2:], strict=True):
            sizes = inputs, outputs, w.taps, w.stride, w.dilation - 1, w.padding
            pairs = zip("ioksdp", sizes, strict=True)
            parts.append("".join(f"{key}{w.name[0]}{size}" for key, size in pairs))
        return "_".join(parts)


def _scales_of_results(
    tensors: Tensors, src_axes: Sequence[str], weights_axes: Sequence[str]
) -> tuple[View | None, View | None]:
    """Those of src and of the weights, on dst's axes."""
    of_src = tensors.scales_along("src", src_axes, kept=["batch"])
    of_weights = tensors.scales_along("weights", weights_axes, kept=["group", "output"])
    if of_weights and of_weights.axes:
        of_weights = of_weights.merged("channel", ["group", "output"])
        if of_weights is None or of_weights["channel"].size != tensors.shape("dst")[1]:
            raise UnimplementedError("the scales of weights in groups need the mask 0 or 3")
    return of_src, of_weights


def _of_dst(axis: str) -> str:
    return f"dst.{axis}"


def same_padding(kernel: Sequence[int], dilation: Sequence[int]) -> tuple[Ints, Ints]:
    """The zeros before and after each axis that keep its size. An odd one goes after."""
    totals = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
    return tuple([total // 2 for total in totals]), tuple([total - total // 2 for total in totals])


def result_sizes(sizes: Sequence[int], kernel: Sequence[int], *geometry: Any) -> list[int]:
    """`geometry` is the first five fields of a `Convolution`. PyTorch's may be symbols."""
    stride, dilation, before, after, transposed = geometry
    results = []
    for axis, size in enumerate(sizes):
        span, padding = (kernel[axis] - 1) * dilation[axis] + 1, before[axis] + after[axis]
        if transposed:
            results.append((size - 1) * stride[axis] + span - padding)
        else:
            results.append((size + padding - span) // stride[axis] + 1)
    return results
