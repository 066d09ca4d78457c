"""Plans a matrix product: its form, its cache blocks and its tasks."""

from __future__ import annotations

from collections.abc import Sequence

from jitdnn.codegen.contract import can_accumulate
from jitdnn.codegen.elements import Element, operand_type, sum_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum, product
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import Blocks, Tiles, even_tiles, tiles
from jitdnn.codegen.view import View, odd_lines, scratch
from jitdnn.kernels.product.form import Form, best_form, transposed
from jitdnn.kernels.product.step import Product
from jitdnn.kernels.register_tiles import unroll_for
from jitdnn.kernels.schedule import SERVER_CORES, WANTED_TASKS, Schedule
from jitdnn.kernels.steps import SUM_CYCLES, Sum
from jitdnn.kernels.words import in_words

# Blocks of k are multiples of this, so that vectors along k stay whole.
_DEPTH_GRAIN = 16
_SHORTEST_PART = 1024
# A block of the result has room for at least this many tiles of the outer factor.
_FEWEST_OUTER_TILES = 4


def plan_product(
    schedule: Schedule,
    a: View,
    b: View,
    result: View,
    then: Epilogue,
    *,
    axes: Sequence[str],
) -> None:
    """Adds the steps for result[m, n] = then(a[m, k] * b[k, n]), where `axes` names m, n and k."""
    names = dict(zip(axes, "mnk", strict=True))
    a, b, result = (view.renamed(**names) for view in (a, b, result))
    then = then.viewed(lambda view: view.renamed(**names))
    if not schedule.elements(a) or not schedule.elements(result):
        schedule.fill(result, then)
        return
    a, b = in_words(schedule, a, b, "k", schedule.value(a["k"].size))
    form = best_form(schedule, a, b, result)
    if form.transposed:
        a, b = transposed(b), transposed(a)
        result, then = transposed(result), then.viewed(transposed)

    cuts = {"m": even_tiles(a["m"].size, form.rows), "n": tiles(b["n"].size, form.columns)}
    batches = product(size for name, size in result.sizes.items() if name not in cuts)
    parts = _parts(schedule, a["k"].size, batches * cuts["m"].count * cuts["n"].count)
    cycles = form.cycles * schedule.value(batches)
    if parts.count == 1:
        schedule.add(_product(schedule, form, a, b, result, then, cuts, parts), cycles)
        return
    sizes = {name: size for name, size in result.sizes.items() if name != "n"}
    sums = scratch(
        "parts", sum_type(a.dtype), {"part": parts.count, **sizes, "n": result["n"].size}
    )
    schedule.add(_product(schedule, form, a, b, sums, Epilogue(), cuts, parts), cycles)
    schedule.add(Sum(sums, result, then), schedule.elements(sums) * SUM_CYCLES)


def _parts(schedule: Schedule, depth: Index, output_tiles: Index) -> Blocks:
    """With fewer tiles than a large server has cores, long sums are split too, by shape alone."""
    count = maximum(minimum(depth // _SHORTEST_PART, SERVER_CORES // output_tiles), 1)
    return tiles(depth, _DEPTH_GRAIN).in_blocks(count if schedule.value(count) > 1 else 1)


def _product(
    schedule: Schedule,
    form: Form,
    a: View,
    b: View,
    result: View,
    then: Epilogue,
    cuts: dict[str, Tiles],
    parts: Blocks,
) -> Product:
    # The smaller factor is packed once for all tasks. The larger is packed a block at a time.
    a_is_smaller = schedule.elements(a) <= schedule.elements(b)
    own_a, own_b = form.packs_a and not a_is_smaller, form.packs_b and a_is_smaller
    if form.packs_a and not own_a:
        schedule.copy(a, a := _packed_rows(a, a.sizes))
    if form.packs_b and not own_b:
        schedule.copy(b, b := _panels(b, b.sizes, form.columns))
    # Sums that are revisited every few terms, or would need a transpose each time, stay in L2.
    is_strided = form.lanes == "n" and result["n"].size != 1 and result["n"].step != 1
    own_result = form.streams or is_strided
    sums = sum_type(a.dtype)
    is_summable = can_accumulate(sums, result, then)
    accumulates = not own_result and is_summable and then == Epilogue().after_adding(result)
    # Partial sums must not be rounded, nor replace an old result that the epilogue reads.
    is_long = schedule.value(a["k"].size) > form.depth
    own_result |= is_long and (not is_summable or (then.reads(result) and not accumulates))

    # A block of the inner factor stays in L2 while the outer one streams past it.
    outer, inner = "nm" if own_a or (a_is_smaller and not own_b) else "mn"
    room = max(schedule.block_room(sums, 1 / 4), form.depth, _FEWEST_OUTER_TILES * cuts[outer].size)
    depth = minimum(a["k"].size, form.depth)
    inner_length = minimum(room // depth, cuts[inner].extent)
    if own_result:
        inner_length = minimum(inner_length, room // (_FEWEST_OUTER_TILES * cuts[outer].size))
    lengths = {
        outer: room // inner_length if own_result else cuts[outer].extent,
        inner: inner_length,
    }
    others = product(size for name, size in result.sizes.items() if name not in cuts)
    tasks = ceil_div(WORKERS if form.streams else WANTED_TASKS, others)
    blocks = _share_out(cuts, lengths, tasks, own_a or own_b)

    m, n = blocks["m"].longest, blocks["n"].longest
    return Product(
        a,
        b,
        result,
        Epilogue() if accumulates else then,
        accumulates,
        form.lanes,
        blocks,
        parts,
        form.depth,
        unroll=unroll_for(schedule.target, a.dtype),
        prefetches=(own_a or own_b) and schedule.prefetches(schedule.overflows_l2(a, b)),
        packed_a=_packed_rows(a, {"m": m, "k": depth}, True) if own_a else None,
        packed_b=_panels(b, {"n": n, "k": depth}, form.columns, True) if own_b else None,
        packed_result=_panels(result, {"n": n, "m": m}, form.columns, True, sums)
        if own_result
        else None,
    )


def _share_out(
    cuts: dict[str, Tiles], lengths: dict[str, Index], tasks: Index, inner_first: bool
) -> dict[str, Blocks]:
    """Blocks of at most `lengths`, cut further along one axis and then the other to give `tasks`.

    Cutting the axis of a factor that each task packs for itself does not repeat the packing.
    """
    first, second = reversed(lengths) if inner_first else lengths
    fewest = {
        name: ceil_div(cut.count, maximum(ceil_div(lengths[name], cut.size), 1))
        for name, cut in cuts.items()
    }
    even = ceil_div(maximum(ceil_div(tasks, fewest[second]), fewest[first]), WORKERS) * WORKERS
    counts = {first: minimum(even, cuts[first].count)}
    counts[second] = clamp(ceil_div(tasks, counts[first]), fewest[second], cuts[second].count)
    return {name: cuts[name].in_blocks(counts[name]) for name in lengths}


def _panels(
    view: View,
    sizes: dict[str, Index],
    width: int,
    per_worker: bool = False,
    dtype: Element | None = None,
) -> View:
    """Space in which each tile's columns form one contiguous panel."""
    order = sorted(sizes, key=lambda name: (name in ("m", "n", "k"), name != "n"))
    ordered = {name: sizes[name] for name in order}
    return scratch(
        f"packed_{view.buffer.name}",
        dtype or operand_type(view.dtype),
        ordered,
        ("n", width),
        per_worker,
    )


def _packed_rows(view: View, sizes: dict[str, Index], per_worker: bool = False) -> View:
    """Space for rows that are contiguous, and in different cache sets."""
    pitch = odd_lines(sizes["k"], operand_type(view.dtype))
    padded = {name: size for name, size in sizes.items() if name != "k"} | {"k": pitch}
    space = scratch(
        f"packed_{view.buffer.name}", operand_type(view.dtype), padded, per_worker=per_worker
    )
    return space.resized(sizes)
