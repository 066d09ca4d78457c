"""Chooses the register tile of a matrix product, and what to pack, by estimating each way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitdnn.codegen.elements import sum_type
from jitdnn.codegen.index import Index, evaluate
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.codegen.view import View
from jitdnn.kernels import costs
from jitdnn.kernels.register_tiles import covering_rows, most_rows, panel_vectors, tile_widths
from jitdnn.kernels.schedule import Schedule, class_mean

# K blocks are long enough to make a tile's start and end cheap, and short enough to stay in L1.
_DEPTH, _DOT_DEPTH = 512, 2048
# The K block for a scattered factor that is not packed: as many rows as the hardware prefetches.
_STREAMED_DEPTH = 16
# A scattered factor is packed if more register tiles than this use each of its elements.
_SOME_REUSE = 4
# With little reuse, packing b is much of the work. Short K blocks make it read longer rows.
_LITTLE_REUSE, _SHORT_DEPTH = 12, 64
# If both factors are scattered, shorter K blocks are wider. Their rows are read in longer runs,
# which use more of L2's sets, and the other factor streams past fewer of them.
_WIDE_DEPTH = 256
# With much reuse b is packed even if it is not scattered, so that its vectors are aligned.
_MUCH_REUSE = 64
# Tiles with more rows than this must also beat those with this many.
_TALL = 12
# Rows that lie a run-time distance apart each need an address register.
_MOST_ADDRESSES = 8
# Addresses this far apart share a set of the L1 cache, which holds this many of them.
_SET_PERIOD, _L1_WAYS = 4096, 8


@dataclass(frozen=True)
class Form:
    """One way to compute a[m, k] * b[k, n]. If `transposed`, b and a have changed places."""

    cycles: float
    transposed: bool
    # The axis along the vectors: n for outer products, k for dot products.
    vector_axis: str
    rows: int
    columns: int
    # The length of a K block.
    depth: int
    packs_a: bool = False
    packs_b: bool = False
    # The width of the tiles that cover a run-time remainder of the columns; 0 for one full tile.
    grain: int = 0
    # Whether b is quantized, and is decoded in registers.
    decodes_b: bool = False

    @property
    def name(self) -> str:
        kind = "transposed" if self.transposed else "decoding" if self.decodes_b else "outer"
        return f"{'dot' if self.vector_axis == 'k' else kind}_{self.rows}x{self.columns}"

    @property
    def streams(self) -> bool:
        """Whether it reads a scattered factor in place, a few long rows of it at a time."""
        return self.depth == _STREAMED_DEPTH


def named_forms(schedule: Schedule, a: View, b: View, result: View) -> dict[str, Form]:
    forms = [
        *_outer_products(schedule, a, b, result, is_transposed=False),
        *_outer_products(schedule, transposed(b), transposed(a), transposed(result), True),
        *_dot_products(schedule, a, b),
    ]
    return {form.name: form for form in forms}


def best_form(schedule: Schedule, a: View, b: View, result: View, adds_to_result: bool) -> Form:
    named = named_forms(schedule, a, b, result)

    def order_of(name: str) -> object:
        # The old result comes first or last in a sum, as the way that the result lies allows.
        return named[name].vector_axis, adds_to_result and named[name].transposed

    constraint = "a tile must fit the registers and the layouts"
    form = schedule.cheapest("form", named, constraint, order_of)
    return replace(form, depth=schedule.depth(schedule.settle("depth", form.depth)))


def transposed(view: View) -> View:
    return view.renamed(m="n", n="m")


def _outer_products(
    schedule: Schedule, a: View, b: View, result: View, is_transposed: bool
) -> Iterator[Form]:
    """The forms in which each step along K multiplies single elements of a by vectors of b."""
    target, lanes = schedule.target, schedule.target.lanes(sum_type(a.dtype))
    m, n, k = (schedule.value(size) for size in (a["m"].size, b["n"].size, a["k"].size))
    block = b["n"].blocks[-1][0] if b["n"].blocks else 0
    scattered_a, scattered_b = _is_scattered(schedule, a), _is_scattered(schedule, b)

    kept_depth = schedule.kept_order.get("depth")

    def repays_packing(reuse: int) -> bool:
        """For a scattered factor. Reading it in place goes with short K blocks, and only those."""
        return reuse > _SOME_REUSE if kept_depth is None else kept_depth != _STREAMED_DEPTH

    def sharers(factor: View) -> int:
        """How many of the matrices in a batch have it in common, so that one copy serves all."""
        others = (size for name, size in result.sizes.items() if name not in (*factor.axes, *"mn"))
        return max(1, math.prod(map(schedule.value, others)))

    for rows, vectors in _tile_shapes(schedule, a, b, lanes, is_transposed):
        columns = vectors * lanes
        row_tiles, column_tiles = math.ceil(m / rows), math.ceil(n / columns)
        if vectors > panel_vectors(target) and row_tiles > 1 and column_tiles > 1:
            continue
        fits_blocks = block % lanes == 0 and (block % columns == 0 or columns % block == 0)
        packs_a = (
            bool(a["k"].blocks or a["m"].blocks)
            or (scattered_a and repays_packing(column_tiles))
            or costs.repays_widening(target, a.dtype, column_tiles, is_broadcast=True)
        )
        packs_b = (
            bool(b["k"].blocks)
            or (n > 1 and not (b["n"].step == 1 and fits_blocks))
            or (scattered_b and repays_packing(row_tiles))
            or (n > columns and not block and row_tiles > _MUCH_REUSE)
            or costs.repays_widening(target, b.dtype, row_tiles)
        )

        # A tile of one vector is slow under a mask, which it needs unless both ends are scratch.
        is_masked = not packs_b or result["n"].step == 1
        grain = vectors // 2 if is_masked and vectors % 2 == 0 else 1
        if schedule.least(b["n"].size) > columns - lanes and n <= columns:
            grain = vectors
        step = _step_cycles(schedule, m / row_tiles, b["n"].size, vectors, grain, lanes)
        cycles = row_tiles * k * step + m * n * _move_cycles(target, result, "n", "m", lanes)
        if result["n"].step != 1:  # Sums go to scratch first.
            cycles += costs.MOVE.cycles(target, m * n / lanes)
        if packs_b:
            cycles += k * n * _move_cycles(target, b, "n", "k", lanes) / sharers(b)
        else:
            cycles += k * n / lanes * row_tiles * costs.widening_cycles(target, b.dtype)
        if packs_a:
            cycles += m * k * _move_cycles(target, a, "k", "m", lanes) / sharers(a)
        else:
            cycles += m * k * column_tiles * costs.widening_cycles(target, a.dtype)
        row_bytes = schedule.value(a["m"].step) * a.dtype.itemsize
        if rows > _L1_WAYS and row_bytes % _SET_PERIOD == 0 and not packs_a:
            # The rows all fall in one set of L1, and evict each other at every step.
            cycles += costs.UNALIGNED_LOAD.cycles(target, m * k * column_tiles)
        depth = _DEPTH
        if (scattered_a and not packs_a) or (scattered_b and not packs_b):
            depth = _STREAMED_DEPTH
            # The sums go back to memory after each of these short K blocks.
            cycles += costs.MOVE.cycles(target, k // depth * m * n / lanes)
        elif scattered_a and scattered_b:
            depth = _WIDE_DEPTH
        if scattered_b and packs_b and row_tiles < _LITTLE_REUSE:
            depth = _SHORT_DEPTH
        yield Form(
            cycles, is_transposed, "n", rows, columns, depth, packs_a, packs_b, grain * lanes
        )


def _tile_shapes(
    schedule: Schedule, a: View, b: View, lanes: int, is_transposed: bool
) -> Iterator[tuple[int, int]]:
    """The register tiles worth trying, in rows and vectors."""
    target, rows, columns = schedule.target, a["m"].size, b["n"].size
    # Wider tiles than usual suit few rows, and narrower ones a batch or a length along the vectors.
    widths = {panel_vectors(target), 4, 8}
    has_fixed_rows = isinstance(a["m"].step, int) and isinstance(a["k"].size, int)
    if is_transposed and has_fixed_rows:
        widths |= {1, 2}
    vectors = math.ceil(schedule.value(columns) / lanes)
    for width in sorted({min(width, vectors) for width in widths}):
        if most := most_rows(target, width, a.dtype):
            if not has_fixed_rows:
                most = min(most, _MOST_ADDRESSES)
            counts = schedule.least(rows), schedule.value(rows)
            limits = most, min(most, _TALL), min(most, _L1_WAYS)
            for height in sorted({covering_rows(*counts, h) for h in limits}):
                yield height, width


def _step_cycles(
    schedule: Schedule, rows: float, n: Index, vectors: int, grain: int, lanes: int
) -> float:
    """One step along K for a row of tiles. For a run-time `n`, it is scaled from several."""
    each = []
    for sizes in schedule.samples():
        columns = evaluate(n, sizes)
        widths = tile_widths(columns, vectors, lanes, is_constant=True)
        if not isinstance(n, int):
            full, rest = divmod(math.ceil(columns / lanes), vectors)
            widths = [(full, vectors), (math.ceil(rest / grain), grain)]
        steps = (count * costs.micro_kernel_cycles(schedule.target, rows, w) for count, w in widths)
        each.append(sum(steps) / columns)
    return class_mean(each) * schedule.value(n)


def _dot_products(schedule: Schedule, a: View, b: View) -> Iterator[Form]:
    """The forms with vectors along K, which must be contiguous in both factors."""
    if any(view["k"].step != 1 or view["k"].blocks for view in (a, b)):
        return
    target, lanes = schedule.target, schedule.target.lanes(sum_type(a.dtype))
    m, n, k = (schedule.value(size) for size in (a["m"].size, b["n"].size, a["k"].size))
    for columns in sorted({min(n, 4), min(n, 8)}):
        most = min(most_rows(target, columns, a.dtype), 8)
        rows = covering_rows(schedule.least(a["m"].size), m, most)
        row_tiles, column_tiles = math.ceil(m / rows), math.ceil(n / columns)
        height = m / row_tiles
        step = costs.micro_kernel_cycles(target, height, columns)
        step += costs.UNALIGNED_LOAD.cycles(target, height + columns)
        step += height * costs.widening_cycles(target, a.dtype)
        step += columns * costs.widening_cycles(target, b.dtype)
        cycles = row_tiles * column_tiles * math.ceil(k / lanes) * step
        cycles += costs.LANE_SUM.cycles(target, m * n)
        yield Form(cycles, False, "k", rows, columns, _DOT_DEPTH)


def _move_cycles(target: Target, view: View, along: str, across: str, lanes: int) -> float:
    """For each element that goes to or from vectors `along` one axis of a matrix."""
    if view[along].step == 1:
        return costs.MOVE.cycles(target) / lanes
    if view[across].step == 1:
        return costs.TRANSPOSED_MOVE.cycles(target) / lanes
    return costs.MOVE.cycles(target)


def _is_scattered(schedule: Schedule, view: View) -> bool:
    """Whether each step along K is to a new cache line, and the caches cannot keep those lines."""
    target, itemsize = schedule.target, view.dtype.itemsize
    stride, k = abs(schedule.value(view["k"].step)) * itemsize, schedule.value(view["k"].size)
    if stride <= target.vector_bytes * panel_vectors(target) or k <= _STREAMED_DEPTH:
        return False
    # A stride with a large power of two in it uses few of L1's sets, as if each line were longer.
    line = max(CACHE_LINE, math.gcd(stride, _SET_PERIOD))
    return min(k, _DEPTH) * line > target.l1_bytes or stride * k > target.l2_bytes
