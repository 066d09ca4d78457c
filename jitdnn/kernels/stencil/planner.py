"""Cuts a stencil into tiles and tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.elements import Element
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, minimum, product
from jitdnn.codegen.tiling import Blocks, even_size, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.stencil.axis import Divisor, StencilAxis, Tabulate
from jitdnn.kernels.stencil.reads import Reads
from jitdnn.kernels.stencil.step import Combine, Stencil

# A sum of more taps than this is made in f64, to stay accurate.
_LONGEST_F32_SUM = 1024
# The most vectors of channels in a register tile: in place, and when they pass through a patch.
_TILE_VECTORS, _PATCH_VECTORS = 8, 4
# With channels last, a task takes this many of them, to read long runs of memory.
_TASK_CHANNELS = 512
# Images share a vector only if they fill so many lanes, since it takes two transposes.
_FEWEST_LANES = 4


@dataclass(frozen=True)
class _Job:
    combine: Combine
    source: View
    result: View
    reads: Sequence[Reads]
    winners: View | None
    divisors: Sequence[Divisor | None]
    then: Epilogue


def plan(
    schedule: Schedule,
    combine: Combine,
    source: View,
    result: View,
    reads: Sequence[Reads],
    *,
    winners: View | None = None,
    divisors: Sequence[Divisor] | None = None,
    then: Epilogue | None = None,
) -> None:
    """Adds the steps, for a result that is not empty. An average and its gradient need divisors."""
    factors = [None] * len(reads) if divisors is None else [*map(_simplified, divisors)]
    job = _Job(combine, source, result, reads, winners, factors, then or Epilogue())
    dtype = compute_type(*(view.dtype for view in (source, result, *job.then.operands)))
    taps = product(each.most_taps(each.inputs, each.outputs) for each in reads)
    most_taps = product(
        each.most_taps(schedule.value(each.inputs), schedule.least(each.outputs)) for each in reads
    )
    is_exact = combine is Combine.MAX or dtype is data_type.f64
    if is_exact or schedule.value(most_taps) <= _LONGEST_F32_SUM:
        width = _add_steps(schedule, job, dtype)
    elif isinstance(taps, int):
        width = _add_steps(schedule, job, data_type.f64)
    else:
        # The sizes decide, as they do for a specialised kernel, so that the bits are the same.
        with schedule.when(taps > _LONGEST_F32_SUM):
            _add_steps(schedule, job, data_type.f64)
        with schedule.when(taps <= _LONGEST_F32_SUM):
            width = _add_steps(schedule, job, dtype)
    target = schedule.target
    each = costs.STENCIL_TAP.cycles(target, schedule.value(taps)) + costs.MOVE.cycles(target)
    schedule.cycles += schedule.elements(result) / width * each


def _simplified(divisor: Divisor) -> Divisor:
    return divisor if isinstance(divisor, int) else divisor.fixed_count or divisor


def _add_steps(schedule: Schedule, job: _Job, dtype: data_type) -> int:
    """Gives the width of their vectors."""
    target, source, result = schedule.target, job.source, job.result
    channels = schedule.value(result["channel"].size)
    images = _images_in_a_vector(schedule, target.lanes(dtype), source, result)
    width = _width(target.lanes(dtype), images * channels, source, result)
    stage_source, stage_result = (
        images > 1
        or (width > 1 and schedule.elements(view) > 0 and not view["channel"].holds_vectors(width))
        for view in (source, result)
    )
    is_staged = stage_source or stage_result
    # Half of the registers hold results, or results and their winners.
    most = target.registers // (4 if job.winners and job.combine is Combine.MAX else 2)
    most = min(most, _PATCH_VECTORS if is_staged else _TILE_VECTORS)
    cut = tiles(channels, even_size(math.ceil(channels / width), most) * width)
    is_channels_last = not (is_staged or source["channel"].blocks or result["channel"].blocks)
    groups = cut.in_runs(max(1, _TASK_CHANNELS // cut.size) if is_channels_last else 1)
    pixel_bytes = images * min(schedule.value(groups.longest), channels) * dtype.itemsize
    lengths = _task_lengths(schedule, job.reads, target.l2_bytes // 2 // pixel_bytes)

    axes = []
    for own, length, divisor in zip(job.reads, lengths, job.divisors, strict=True):
        # The sides of a square share their tables.
        reads = job.reads[job.reads.index(own)]
        # A transpose is quicker if it knows that rows are whole, as it then takes them as one.
        wants_whole = is_staged and own is not job.reads[0]
        blocks = _blocks(schedule, f"{dtype.name}.{own.name}", reads.outputs, length, wants_whole)
        reach = _reach(schedule, reads, blocks) if stage_source else 0
        weights = shares = None
        if reads.weight_count != 0:
            weights = scratch(f"{reads.name}_weights", dtype, {"label": reads.weight_count})
        if job.combine is Combine.SHARES and isinstance(divisor, Reads):
            shares = scratch(f"{reads.name}_shares", dtype, {"input": reads.inputs})
        axes.append(StencilAxis(own.name, reads, blocks, reach, weights, divisor, shares))

    def patch(name: str, stored: Element, box: dict[str, Index]) -> View:
        space = scratch(name, stored, {**box, "channel": cut.size}, per_worker=True)
        return (
            space.split("channel", {"batch": images, "channel": channels}) if images > 1 else space
        )

    source_patch = result_patch = winners_patch = None
    if stage_source:
        source_patch = patch("source_patch", source.dtype, {a.name: a.reach for a in axes})
    if stage_result:
        # The epilogue comes after this patch, and must see values that are not yet rounded.
        stored = dtype if job.then else result.dtype
        result_patch = patch("result_patch", stored, {a.name: a.blocks.longest for a in axes})
    if job.winners and images > 1:
        is_written = job.combine is Combine.MAX
        box = {a.name: a.blocks.longest if is_written else a.reach for a in axes}
        winners_patch = patch("winners_patch", job.winners.dtype, box)
    if not is_staged and job.combine is Combine.BLEND and not job.then.reads(result):
        result = schedule.streamed_if_large(result)
    if tabulated := tuple(axis for axis in axes if axis.has_tables):
        schedule.add(Tabulate(tabulated), 0)
    step = Stencil(
        job.combine,
        source,
        result,
        job.winners,
        tuple(axes),
        images,
        groups,
        width,
        dtype,
        source_patch,
        result_patch,
        winners_patch,
        job.then,
    )
    schedule.add(step, 0)
    return width


def _images_in_a_vector(schedule: Schedule, lanes: int, *views: View) -> int:
    """Few channels that are transposed anyway share their vectors with those of other images."""
    batch, channels = (schedule.value(views[0][name].size) for name in ("batch", "channel"))
    for view in views:
        is_planar = channels == 1 or (view["channel"].step != 1 and not view["channel"].blocks)
        if not is_planar or view["batch"].blocks or not schedule.elements(view):
            return 1
    images = even_size(batch, max(1, lanes // channels))
    return images if images * channels >= _FEWEST_LANES else 1


def _width(lanes: int, channels: int, *views: View) -> int:
    """The lanes to use: no more than the channels need, or than a block of a layout has."""
    for view in views:
        lanes = view["channel"].vector_width(lanes)
    return min(lanes, 1 << (channels - 1).bit_length())


def _task_lengths(schedule: Schedule, reads: Sequence[Reads], capacity: int) -> list[int]:
    """Halves a task, outermost axis first, until it reads and writes `capacity` pixels at most."""

    def reach(along: Reads, length: int) -> int:
        return schedule.value(minimum(along.reach(length), along.inputs))

    lengths = [schedule.value(each.outputs) for each in reads]
    # Cutting an axis shorter than a window would mostly add overlap.
    for axis, each in enumerate(reads):
        while (
            math.prod(lengths) + math.prod(map(reach, reads, lengths)) > capacity
            and lengths[axis] > 1
            and (reach(each, lengths[axis]) >= 2 * reach(each, 1) or lengths[axis] > 8)
        ):
            lengths[axis] = (lengths[axis] + 1) // 2
    return lengths


def _blocks(
    schedule: Schedule, name: str, outputs: Index, length: int, wants_whole: bool
) -> Blocks:
    """Blocks of at most `length` outputs. Where they are cut makes no difference to the code."""
    if length == schedule.value(outputs) and (wants_whole or isinstance(outputs, int)):
        return tiles(outputs, 1).in_blocks(1)
    count = ceil_div(outputs, schedule.run_time_constant(f"{name}.longest", length))
    return tiles(outputs, 1).in_runs(schedule.define(f"{name}.length", ceil_div(outputs, count)))


def _reach(schedule: Schedule, reads: Reads, blocks: Blocks) -> Index:
    """A task that reads most of an axis copies all of it."""
    reach = reads.reach(blocks.longest)
    if blocks.count == 1 and 4 * schedule.value(reach) >= 3 * schedule.least(reads.inputs):
        return reads.inputs
    return minimum(reach, reads.inputs)
