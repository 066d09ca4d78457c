"""The stateless passes of pooling and interpolation.

Each fills the arrays that it is given, which have a batch axis and a channel axis. A backward pass
takes the gradient of the output as `source`, and gives that of the input as `result`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitdnn.core.layout import Ints
from jitdnn.kernels.stencil.window import Window
from jitdnn.ops._arguments import Array
from jitdnn.ops._routines import run
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.routines import images
from jitdnn.primitives.weighted import spatial_axes


class Windows(NamedTuple):
    """A value of each for every spatial axis. Dilation counts from 1."""

    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints

    def counts(self, sizes: Sequence[int], ceil_mode: bool) -> Ints:
        """The output's spatial sizes. No window starts in the right padding."""
        counts = []
        for size, kernel, stride, padding, dilation in zip(sizes, *self, strict=True):
            spare = size + 2 * padding - dilation * (kernel - 1) - 1
            count = (spare + (stride - 1) * ceil_mode) // stride + 1
            counts.append(count - (ceil_mode and (count - 1) * stride >= size + padding))
        return tuple(counts)

    def along_axes(self, inputs: Ints, outputs: Ints) -> list[Window]:
        places = [math.prod(self.kernel[axis + 1 :]) for axis in range(len(inputs))]
        fields = inputs, outputs, self.kernel, self.stride, self.dilation, self.padding, places
        return [Window(*axis) for axis in zip(spatial_axes(2 + len(inputs)), *fields, strict=True)]


def empty_winners(shape: Ints, kernel: Ints) -> Array:
    """Room for the number of each window's best tap. Channels last is the quickest layout."""
    dtype = np.uint8 if math.prod(kernel) < 256 else np.int32
    order = 0, len(shape) - 1, *range(1, len(shape) - 1)
    return np.empty((shape[0], *shape[2:], shape[1]), dtype).transpose(order)


def max_pool_pass(
    source: Array, result: Array, winners: Array | None, windows: Windows, is_backward: bool = False
) -> None:
    """Forward fills `winners`, if there are any, and backward reads them."""
    inputs: dict[str, Array | None] = {"source": source}
    outputs: dict[str, Array | None] = {"result": result}
    (inputs if is_backward else outputs)["winners"] = winners
    run(_max_pool, (windows, *_problem(source, result, is_backward)), inputs, outputs)


def avg_pool_pass(
    source: Array,
    result: Array,
    windows: Windows,
    counts_padding: bool,
    divisor: int | None,
    is_backward: bool = False,
) -> None:
    settings = windows, counts_padding, divisor, *_problem(source, result, is_backward)
    run(_avg_pool, settings, {"source": source}, {"result": result})


def adaptive_avg_pool_pass(source: Array, result: Array, is_backward: bool = False) -> None:
    settings = _problem(source, result, is_backward)
    run(_adaptive_avg_pool, settings, {"source": source}, {"result": result})


def interpolate_pass(
    source: Array,
    result: Array,
    mode: str,
    steps: tuple[float, ...],
    aligns_corners: bool,
    is_backward: bool = False,
) -> None:
    """`steps` are the distances between outputs, measured in inputs."""
    settings = mode, steps, aligns_corners, *_problem(source, result, is_backward)
    run(_interpolate, settings, {"source": source}, {"result": result})


def _problem(source: Array, result: Array, is_backward: bool) -> tuple[Ints, Ints, bool]:
    x, y = (result, source) if is_backward else (source, result)
    return x.shape[2:], y.shape[2:], is_backward


def _max_pool(
    lowering: Lowering, windows: Windows, inputs: Ints, outputs: Ints, is_backward: bool
) -> None:
    images.max_pool(lowering, windows.along_axes(inputs, outputs), is_backward)


def _avg_pool(
    lowering: Lowering,
    windows: Windows,
    counts_padding: bool,
    divisor: int | None,
    inputs: Ints,
    outputs: Ints,
    is_backward: bool,
) -> None:
    axes = [images.Boxes.of_window(w, counts_padding) for w in windows.along_axes(inputs, outputs)]
    if divisor is not None:
        axes = [
            images.Boxes(boxes.reads, np.full_like(boxes.divisors, 1 if axis else divisor))
            for axis, boxes in enumerate(axes)
        ]
    images.average(lowering, axes, is_backward)


def _adaptive_avg_pool(lowering: Lowering, inputs: Ints, outputs: Ints, is_backward: bool) -> None:
    images.average(lowering, list(map(images.Boxes.adaptive, inputs, outputs)), is_backward)


def _interpolate(
    lowering: Lowering,
    mode: str,
    steps: tuple[float, ...],
    aligns_corners: bool,
    inputs: Ints,
    outputs: Ints,
    is_backward: bool,
) -> None:
    axes = zip(inputs, outputs, steps, strict=True)
    if mode.startswith("nearest"):
        reads = [images.nearest(*axis, 0.5 * (mode == "nearest-exact")) for axis in axes]
    else:
        reads = [images.linear(*axis, aligns_corners) for axis in axes]
    images.resample(lowering, reads, is_backward)
