"""Pooling and interpolation with PyTorch's windows, as tables for the stencil step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jitdnn.codegen.view import View
from jitdnn.kernels.stencil.planner import Reads, adjoint, plan
from jitdnn.kernels.stencil.step import Combine
from jitdnn.kernels.stencil.window import Window
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.stencil.descriptors import image
from jitdnn.primitives.weighted import spatial_axes


@dataclass(frozen=True)
class Boxes:
    """Along one axis, the inputs that each output sums, and what it divides by."""

    reads: Reads
    divisors: np.ndarray[tuple[int], np.dtype[np.int64]]

    @staticmethod
    def of_window(window: Window, counts_padding: bool) -> Boxes:
        """What a window overhangs beyond the padding never counts."""
        reads, starts = window.forward(), np.arange(window.outputs) * window.stride
        padded = np.minimum(window.taps, window.inputs + 2 * window.padding - starts)
        return Boxes(reads, padded if counts_padding else reads.count)

    @staticmethod
    def adaptive(inputs: int, outputs: int) -> Boxes:
        numbers = np.arange(outputs)
        first = numbers * inputs // outputs
        count = -(-(numbers + 1) * inputs // outputs) - first
        return Boxes(Reads(first, count, numbers), count)


def max_pool(lowering: Lowering, windows: Sequence[Window], is_backward: bool) -> None:
    source, result = _images(lowering, len(windows))
    winners = lowering.optional_view("winners", list(source.axes), ["batch"])
    if lowering.elements(result):
        reads = [each.backward() if is_backward else each.forward() for each in windows]
        combine = Combine.SUM if is_backward else Combine.MAX
        plan(lowering, combine, source, result, reads, winners=winners)


def average(lowering: Lowering, axes: Sequence[Boxes], is_backward: bool) -> None:
    source, result = _images(lowering, len(axes))
    if not lowering.elements(result):
        return
    reads = [each.reads for each in axes]
    if is_backward:
        readers = map(adjoint, reads, _sizes(lowering, result))
        reads = [
            replace(each, label=each.first, weights=1 / boxes.divisors)
            for each, boxes in zip(readers, axes, strict=True)
        ]
        plan(lowering, Combine.SUM, source, result, reads)
    elif all(np.array_equal(each.divisors, each.reads.count) for each in axes):
        plan(lowering, Combine.MEAN, source, result, reads)
    elif not any(np.ptp(each.divisors) for each in axes):
        divisor = math.prod(int(each.divisors[0]) for each in axes)
        plan(lowering, Combine.MEAN, source, result, reads, divisor=divisor)
    else:
        reads = [
            Reads(each.first, each.count, np.arange(len(each.first)), 1, 0, 1 / boxes.divisors)
            for each, boxes in zip(reads, axes, strict=True)
        ]
        plan(lowering, Combine.SUM, source, result, reads)


def resample(lowering: Lowering, reads: Sequence[Reads], is_backward: bool) -> None:
    source, result = _images(lowering, len(reads))
    if lowering.elements(result):
        if is_backward:
            reads = list(map(adjoint, reads, _sizes(lowering, result)))
        plan(lowering, Combine.SUM, source, result, reads)


def nearest(inputs: int, outputs: int, step: float, offset: float) -> Reads:
    """PyTorch finds the places in f32, which decides the ties."""
    numbers = np.arange(outputs)
    places = ((numbers + offset) * np.float32(step)).astype(np.float32)
    return Reads(np.minimum(places.astype(int), inputs - 1), np.ones_like(numbers), numbers)


def linear(inputs: int, outputs: int, step: float, aligns_corners: bool) -> Reads:
    """An input of weight 0 is not read, so that its infinity makes no NaN."""
    numbers = np.arange(outputs)
    if aligns_corners or inputs == outputs:
        places = numbers * (inputs - 1) / max(outputs - 1, 1)
    else:
        places = np.clip((numbers + 0.5) * step - 0.5, 0, inputs - 1)
    first = places.astype(int)
    rest = places - first
    return Reads(first, 1 + (rest > 0), 2 * numbers, weights=np.stack([1 - rest, rest], 1).ravel())


def _images(lowering: Lowering, spatial_rank: int) -> tuple[View, View]:
    return image(lowering, "source", 2 + spatial_rank), image(lowering, "result", 2 + spatial_rank)


def _sizes(lowering: Lowering, view: View) -> list[int]:
    return [lowering.value(view[name].size) for name in spatial_axes(len(view.axes))]
