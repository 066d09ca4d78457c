"""Cuts a stencil into tiles and tasks, and turns what each output reads into tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.elements import Element
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.tiling import even_size, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.stencil.step import Combine, Stencil, StencilAxis

# A sum of more taps than this is made in f64, to stay accurate.
_LONGEST_F32_SUM = 1024
# The most vectors of channels in a register tile: in place, and when they pass through a patch.
_TILE_VECTORS, _PATCH_VECTORS = 8, 4
# With channels last, a task takes this many of them, to read long runs of memory.
_TASK_CHANNELS = 512


@dataclass(frozen=True)
class Reads:
    """Along one axis, output o reads input `first[o] + tap * step` for each tap below `count[o]`.

    That tap has the label `label[o] + tap * label_step`, which indexes `weights` if there are any.
    """

    first: NDArray[Any]
    count: NDArray[Any]
    label: NDArray[Any]
    step: int = 1
    label_step: int = 1
    weights: NDArray[Any] | None = None

    def patches(self, length: int) -> tuple[NDArray[Any], int]:
        """For blocks of `length` outputs: where each one's inputs start, and the longest reach."""
        edges, reads = np.arange(0, len(self.first), length), self.count > 0
        stops = np.where(reads, self.first + (self.count - 1) * self.step + 1, 0)
        end = stops.max()
        starts = np.minimum.reduceat(np.where(reads, self.first, end), edges)
        longest = max(1, int((np.maximum.reduceat(stops, edges) - starts).max()))
        return np.minimum(starts, max(end - longest, 0)), longest


def adjoint(reads: Reads, inputs: int) -> Reads:
    """For a gradient: the outputs that read each input, which must be neighbours."""
    numbers = np.arange(inputs)
    first = np.searchsorted(reads.first + reads.count, numbers, "right")
    count = np.searchsorted(reads.first, numbers, "right") - first
    # Each pair of an input and an output that reads it gets a label, in the order of the inputs.
    label, weights = count.cumsum() - count, None
    if reads.weights is not None:
        readers = np.arange(count.sum()) + (first - label).repeat(count)
        weights = reads.weights[reads.label[readers] + numbers.repeat(count) - reads.first[readers]]
    return Reads(first, count, label, weights=weights)


def plan(
    schedule: Schedule,
    combine: Combine,
    source: View,
    result: View,
    reads: Sequence[Reads],
    *,
    winners: View | None = None,
    divisor: int | None = None,
    then: Epilogue | None = None,
) -> None:
    """Adds the step, for a result that is not empty."""
    target, then = schedule.target, then or Epilogue()
    names, channels = list(result.axes)[2:], schedule.value(result["channel"].size)
    taps = math.prod(int(each.count.max()) for each in reads)
    dtype = compute_type(*(view.dtype for view in (source, result, *then.operands)))
    if combine is not Combine.MAX and taps > _LONGEST_F32_SUM:
        dtype = data_type.f64

    width = _width(target.lanes(dtype), channels, source, result)
    stage_source, stage_result = (
        width > 1 and schedule.elements(view) > 0 and not view["channel"].holds_vectors(width)
        for view in (source, result)
    )
    is_staged = stage_source or stage_result
    # Half of the registers hold results, or results and their winners.
    most = target.registers // (4 if winners and combine is Combine.MAX else 2)
    most = min(most, _PATCH_VECTORS if is_staged else _TILE_VECTORS)
    cut = tiles(channels, even_size(math.ceil(channels / width), most) * width)
    is_channels_last = not (is_staged or source["channel"].blocks or result["channel"].blocks)
    groups = cut.in_runs(max(1, _TASK_CHANNELS // cut.size) if is_channels_last else 1)
    pixel_bytes = min(schedule.value(groups.longest), channels) * dtype.itemsize
    lengths = _task_lengths(reads, target.l2_bytes // 2 // pixel_bytes)

    def patch(name: str, stored: Element, sizes: Sequence[int]) -> View:
        box = dict(zip(names, sizes, strict=True))
        return scratch(name, stored, {**box, "channel": cut.size}, per_worker=True)

    axes = tuple(_axis(schedule, dtype, *each) for each in zip(names, reads, lengths, strict=True))
    reach = _reach(reads, lengths)
    step = Stencil(
        combine,
        source,
        result,
        winners,
        axes,
        groups,
        width,
        dtype,
        patch("source_patch", source.dtype, reach) if stage_source else None,
        # The epilogue comes after this patch, and must see values that are not yet rounded.
        patch("result_patch", dtype if then else result.dtype, lengths) if stage_result else None,
        divisor,
        then,
    )
    each = costs.STENCIL_TAP.cycles(target, taps) + costs.MOVE.cycles(target)
    schedule.add(step, schedule.elements(result) / width * each)


def _width(lanes: int, channels: int, *views: View) -> int:
    """The lanes to use: no more than the channels need, or than a block of a layout has."""
    for view in views:
        lanes = view["channel"].vector_width(lanes)
    return min(lanes, 1 << (channels - 1).bit_length())


def _reach(reads: Sequence[Reads], lengths: Sequence[int]) -> list[int]:
    return [each.patches(length)[1] for each, length in zip(reads, lengths, strict=True)]


def _task_lengths(reads: Sequence[Reads], capacity: int) -> list[int]:
    """Halves a task, outermost axis first, until it reads and writes `capacity` pixels at most."""
    lengths = [len(each.first) for each in reads]
    # Cutting an axis shorter than a window would mostly add overlap.
    for axis, each in enumerate(reads):
        while (
            math.prod(lengths) + math.prod(_reach(reads, lengths)) > capacity
            and lengths[axis] > 1
            and (each.patches(lengths[axis])[1] >= 2 * each.patches(1)[1] or lengths[axis] > 8)
        ):
            lengths[axis] = (lengths[axis] + 1) // 2
    return lengths


def _axis(
    schedule: Schedule, dtype: data_type, name: str, reads: Reads, length: int
) -> StencilAxis:
    outputs, most = len(reads.first), int(reads.count.max())
    starts = reads.patches(length)[0].repeat(length)[:outputs]
    rows = np.stack([reads.first, reads.count, reads.label, starts], axis=1)
    table = schedule.table(f"{name}_reads", rows, data_type.s32, ["output", "column"])
    weights = None
    if reads.weights is not None and reads.weights.size:
        weights = schedule.table(f"{name}_weights", reads.weights, dtype, ["label"])
    count = most if reads.count.min() == most else None
    blocks = tiles(outputs, 1).in_runs(length)
    return StencilAxis(name, blocks, table, reads.step, reads.label_step, weights, count)
