"""Plans a matrix product: its form, its cache blocks and its tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from jitdnn.codegen.contract import can_accumulate
from jitdnn.codegen.elements import Element, operand_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum, product
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import Blocks, Tiles, even_tiles, loop_count, tiles
from jitdnn.codegen.view import View, odd_lines, scratch
from jitdnn.kernels import costs
from jitdnn.kernels.product.form import Form, best_form, named_forms, transposed
from jitdnn.kernels.product.quantized import Scaling
from jitdnn.kernels.product.step import Product, type_of_sums
from jitdnn.kernels.register_tiles import unroll_for
from jitdnn.kernels.schedule import SERVER_CORES, WANTED_TASKS, Schedule
from jitdnn.kernels.steps import Sum
from jitdnn.kernels.words import in_words
from jitdnn.kernels.zero_points import ZeroPoint

# Parts of K are multiples of this, so that vectors along K stay whole.
_PART_GRAIN = 16
# A shorter part of K would not repay storing and adding up its sums.
_SHORTEST_PART = 1024
# A packed block of the result holds at least this many register tiles along the outer axis.
_FEWEST_OUTER_TILES = 4
# With K blocks of this length, reading the factors counts for more than writing the result.
_LONG_SUM = 64
# A tile that asks for more cache lines than this in one pass waits for them.
_MOST_LINES_AHEAD = 2


def plan_product(
    schedule: Schedule,
    a: View,
    b: View,
    result: View,
    then: Epilogue,
    *,
    axes: Sequence[str],
    zeros: Sequence[ZeroPoint | None] = (),
) -> None:
    """Adds the steps for result[m, n] = then(a[m, k] * b[k, n]), where `axes` names m, n and k.

    `zeros` has the zero points of a and of b, if they have any.
    """
    names = dict(zip(axes, "mnk", strict=True))
    a, b, result = (view.renamed(**names) for view in (a, b, result))
    then = then.viewed(lambda view: view.renamed(**names))
    if not schedule.elements(a) or not schedule.elements(result):
        schedule.fill(result, then)
        return
    a, b = in_words(schedule, a, b, "k", schedule.value(a["k"].size), any(zeros))
    named = [each.viewed(lambda view: view.renamed(**names)) for each in zeros if each]
    summed = tuple(each.with_sums(schedule, b, ["k"]) for each in named)
    form = best_form(schedule, a, b, result, then == Epilogue().after_adding(result))
    if form.transposed:
        a, b = transposed(b), transposed(a)
        result, then = transposed(result), then.viewed(transposed)
        summed = tuple(each.viewed(transposed) for each in summed)
    plan_form(schedule, form, a, b, result, then, zeros=summed)


def is_product_forced(
    schedule: Schedule, a: View, b: View, result: View, *, axes: Sequence[str]
) -> bool:
    """Whether the plan names one of the forms that `plan_product` has for these views."""
    if (forced := schedule.choose.forced("form")) is None:
        return False
    names, trial = dict(zip(axes, "mnk", strict=True)), schedule.trial()
    a, b, result = (view.renamed(**names) for view in (a, b, result))
    a, b = in_words(trial, a, b, "k", trial.value(a["k"].size))
    return forced in named_forms(trial, a, b, result)


def plan_form(
    schedule: Schedule,
    form: Form,
    a: View,
    b: View,
    result: View,
    then: Epilogue,
    scaling: Scaling | None = None,
    zeros: tuple[ZeroPoint, ...] = (),
) -> None:
    """The same in a given form. With a `scaling`, b is quantized."""
    tiling = {
        "m": even_tiles(a["m"].size, form.rows),
        "n": tiles(b["n"].size, form.columns, form.grain),
    }
    batches = product(size for name, size in result.sizes.items() if name not in ("m", "n"))
    along_k = tiles(a["k"].size, scaling.run if scaling else _PART_GRAIN)
    count = _count_parts(schedule, along_k, batches * loop_count(tiling))
    parts = along_k.in_blocks(1 if count is None else count)
    cycles = form.cycles * schedule.value(batches)
    if count is None:
        step = _product(schedule, form, a, b, result, then, tiling, parts, scaling)
        schedule.add(replace(step, zero_points=zeros), cycles)
        return
    sizes = {"part": parts.count, **_innermost(result.sizes, "n")}
    sums = scratch("parts", type_of_sums(a, scaling), sizes)
    step = _product(schedule, form, a, b, sums, Epilogue(), tiling, parts, scaling)
    schedule.add(replace(step, zero_points=zeros), cycles)
    cycles = costs.sum_cycles(schedule.target, schedule.elements(sums))
    schedule.add(Sum(sums, result, then, in_order=True), cycles)


def _count_parts(schedule: Schedule, k: Tiles, result_tiles: Index) -> Index | None:
    """K is cut into parts for separate tasks if the result has too few tiles for a large server.

    The thread count plays no part in this, so that it cannot change the order of summation.
    """
    most = k.extent // max(_SHORTEST_PART, k.size)
    count = maximum(minimum(most, SERVER_CORES // result_tiles), 1)
    return schedule.settle("parts", count if schedule.value(count) > 1 else None)


def _product(
    schedule: Schedule,
    form: Form,
    a: View,
    b: View,
    result: View,
    then: Epilogue,
    tiling: dict[str, Tiles],
    parts: Blocks,
    scaling: Scaling | None,
) -> Product:
    # The smaller factor is packed whole, beforehand. Tasks pack the larger a block at a time.
    a_is_smaller = schedule.elements(a) <= schedule.elements(b)
    task_packs_a = form.packs_a and not a_is_smaller and not schedule.packs_once(a)
    task_packs_b = form.packs_b and a_is_smaller and not schedule.packs_once(b)
    if scaling:  # Weights that were decoded whole would take the memory that quantizing saved.
        task_packs_b = form.packs_b
    if form.packs_a and not task_packs_a:
        a = _packed(schedule, a, _rows(a, a.sizes))
    if form.packs_b and not task_packs_b:
        b = _packed(schedule, b, _panels(b, b.sizes, form.columns, operand_type(b.dtype)))

    # A task keeps its sums in scratch if it returns to them often, or would have to transpose them.
    is_strided = form.vector_axis == "n" and result["n"].size != 1 and result["n"].step != 1
    packs_result = form.streams or is_strided
    sums = type_of_sums(a, scaling)
    is_summable = can_accumulate(sums, result, then)
    accumulates = not packs_result and is_summable and then == Epilogue().after_adding(result)
    # Partial sums must not be rounded, nor replace an old result that the epilogue reads.
    if has_k_blocks := schedule.value(a["k"].size) > form.depth:
        packs_result |= not is_summable or (then.reads(result) and not accumulates)

    # A block of the inner axis's factor stays in L2 while the other factor streams past it.
    # Panels stream best, since they are read in order. But then the result is written by columns.
    b_streams_well = (
        bool(b["n"].blocks) and min(schedule.value(a["k"].size), form.depth) >= _LONG_SUM
    )
    a_stays = task_packs_a or (not task_packs_b and (a_is_smaller or b_streams_well))
    outer, inner = ("n", "m") if a_stays else ("m", "n")
    shortest_outer = _FEWEST_OUTER_TILES * tiling[outer].size
    capacity = max(schedule.block_room(sums, 1 / 4), form.depth, shortest_outer)
    depth = minimum(a["k"].size, form.depth)
    lengths = {outer: tiling[outer].extent}
    lengths[inner] = minimum(capacity // depth, tiling[inner].extent)
    if packs_result:
        lengths[inner] = minimum(lengths[inner], capacity // shortest_outer)
        lengths[outer] = capacity // lengths[inner]
    others = product(size for name, size in result.sizes.items() if name not in ("m", "n"))
    tasks = ceil_div(WORKERS if form.streams else WANTED_TASKS, others)
    # Cutting the axis of a factor that tasks pack does not make them repeat the packing.
    task_packs = task_packs_a or task_packs_b
    blocks = _blocks(tiling, lengths, tasks, (inner, outer) if task_packs else (outer, inner))

    m, n = blocks["m"].longest, blocks["n"].longest
    packed_a = packed_b = packed_result = None
    if task_packs_a:
        packed_a = _rows(a, {"m": m, "k": depth}, per_worker=True)
    if task_packs_b:
        dtype = sums if scaling else operand_type(b.dtype)
        packed_b = _panels(b, {"n": n, "k": depth}, form.columns, dtype, per_worker=True)
    if packs_result:
        packed_result = _panels(result, {"n": n, "m": m}, form.columns, sums, per_worker=True)
    unroll = unroll_for(schedule.target, a.dtype)
    lines = unroll * form.columns * b.dtype.itemsize / CACHE_LINE
    share = math.ceil(lines / schedule.typical(tiling["m"].count))
    return Product(
        a,
        b,
        result,
        Epilogue() if accumulates else then,
        accumulates,
        form.vector_axis,
        blocks,
        parts,
        form.depth,
        has_k_blocks,
        unroll,
        min(share, _MOST_LINES_AHEAD),
        task_packs and schedule.prefetches(schedule.overflows_l2(a, b)),
        packed_a,
        packed_b,
        packed_result,
        scaling,
    )


def _blocks(
    axes: dict[str, Tiles], lengths: dict[str, Index], tasks: Index, order: tuple[str, str]
) -> dict[str, Blocks]:
    """Blocks of at most `lengths`, cut further along each axis in `order` to give `tasks`."""
    first, second = order
    fewest = {
        name: ceil_div(axis.count, maximum(ceil_div(lengths[name], axis.size), 1))
        for name, axis in axes.items()
    }
    wanted = maximum(ceil_div(tasks, fewest[second]), fewest[first])
    counts = {first: minimum(ceil_div(wanted, WORKERS) * WORKERS, axes[first].count)}
    counts[second] = clamp(ceil_div(tasks, counts[first]), fewest[second], axes[second].count)
    return {name: axes[name].in_blocks(counts[name]) for name in lengths}


def _packed(schedule: Schedule, factor: View, space: View) -> View:
    schedule.pack(factor, space)
    return space


def _panels(
    view: View, sizes: dict[str, Index], width: int, dtype: Element, per_worker: bool = False
) -> View:
    """Scratch in which the `width` columns of each register tile form one contiguous panel."""
    ordered = _innermost(sizes, "n", "m", "k")
    return scratch(f"packed_{view.buffer.name}", dtype, ordered, ("n", width), per_worker)


def _rows(view: View, sizes: dict[str, Index], per_worker: bool = False) -> View:
    """Scratch for rows that are contiguous along K, and padded to fall in different cache sets."""
    dtype = operand_type(view.dtype)
    padded = _innermost(sizes, "k") | {"k": odd_lines(sizes["k"], dtype)}
    return scratch(f"packed_{view.buffer.name}", dtype, padded, None, per_worker).resized(sizes)


def _innermost(sizes: dict[str, Index], *names: str) -> dict[str, Index]:
    """The same sizes, with those of `names` moved to the end."""
    others = {name: size for name, size in sizes.items() if name not in names}
    return others | {name: sizes[name] for name in names if name in sizes}
