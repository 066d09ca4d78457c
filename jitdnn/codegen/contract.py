"""The one register tile that multiplies and sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

from jitdnn.codegen.conversion import finishing_type
from jitdnn.codegen.elements import Element, is_word, operand_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, magnitude, minimum, product, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.codegen.tile import Tile, TileShape, TileVariable
from jitdnn.codegen.tiling import Span, Tiles, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import Axis, View

_CHAINS = 4


def contract(
    k: KernelBuilder,
    factors: Sequence[View],
    over: Sequence[str],
    lanes: str,
    dtype: Element,
    unroll: int = 1,
    prefetch: Sequence[View | None] = (),
) -> Tile:
    """Sums one view, or the product of two, over the axes `over`, which become loops in that order.

    Every other axis is unrolled into registers. If `lanes` is one of those, this is an outer
    product; if it is the last of `over`, a set of dot products. Each pass through the innermost
    loop, which takes `unroll` steps, also asks for the line at its position in each of `prefetch`.
    """
    sizes = {name: size for view in factors for name, size in view.sizes.items()}
    width = k.target.lanes(dtype)
    is_dot = lanes in over
    kept = {name: size for name, size in sizes.items() if name not in over}

    def registers_along(name: str) -> int:
        return -(-upper_bound(kept[name]) // (width if name == lanes else 1))

    # With the longest axis outermost, only the operands of the shorter ones stay in registers.
    kept = {name: kept[name] for name in sorted(kept, key=registers_along, reverse=True)}
    shape = TileShape(k, kept | {lanes: width} if is_dot else kept, lanes, width, dtype)
    # Too few sums cannot hide the latency of an addition, so the steps take turns at several sets.
    is_starved = len(shape.positions) <= 2 and (is_dot or len(factors) == 1)
    chains = [TileVariable(shape.zeros()) for _ in range(_CHAINS if is_starved else 1)]
    unroll = len(chains) if is_starved or is_dot else unroll

    types = [operand_type(view.dtype) if is_word(view.dtype) else dtype for view in factors]
    add_term = _instruction(k.target, types)
    steps = _steps(k, {name: sizes[name] for name in over}, lanes, width, unroll)
    for traced, where in enumerate(steps):
        step, span = shape, where.get(lanes)
        if isinstance(span, Span):
            step = replace(shape, sizes=kept | {lanes: span.size})
        operands = [
            replace(step, dtype=type).vectors(view.at(**where), zero_tail=step != shape)
            for view, type in zip(factors, types, strict=True)
        ]
        sums = chains[traced % len(chains)].registers
        for register, *vectors in zip(sums, *operands, strict=True):
            register.set(add_term(register.get(), *vectors))
        for view in filter(None, prefetch if traced == 0 else ()):
            k.prefetch(view.at(**where))

    each_chain = zip(*(chain.get().vectors.values() for chain in chains), strict=True)
    totals = (reduce(add, vectors) for vectors in each_chain)
    if is_dot:
        return TileShape(k, kept | {lanes: 1}, lanes, 1, dtype).tile(
            total.folded(add) for total in totals
        )
    return shape.tile(totals)


def fewest_loops(views: Sequence[View], over: Sequence[str]) -> tuple[list[View], list[str]]:
    """Merges the last of the summed axes, for as long as all the views' layouts allow."""
    views, over = list(views), list(over)
    while len(over) > 1:
        merged = [view.merged(over[-1], over[-2:]) for view in views]
        if None in merged:
            break
        views = [view for view in merged if view]
        del over[-2]
    return views, over


def accumulate(
    tile: Tile, total: View, continues: Index, is_last: Index = False, then: Epilogue | None = None
) -> None:
    """Stores one part of a long sum, added to `total` if it `continues` earlier parts.

    The last part passes through the epilogue. Summing each part from zero keeps the whole accurate.
    """
    k, sums, dtype = tile.shape.k, TileVariable(tile), tile.shape.dtype
    if continues != 0:
        with k.when(continues):
            sums.set(tile.map(add, total))
    if not can_accumulate(dtype, total, then):
        # The planner has made sure that this is the only part.
        (then or Epilogue())(sums.get().converted(finishing_type(dtype, total.dtype))).store(total)
        return
    if then:
        with k.when(is_last):
            sums.set(then(sums.get()))
    sums.get().store(total)


def can_accumulate(sums: Element, total: View, then: Epilogue | None) -> bool:
    """Whether `total` can hold the parts of a sum without rounding them."""
    return total.dtype is sums and (not then or finishing_type(sums, sums) is sums)


def share_of_panel(panel: View, along: str, rows: Span, cut: Tiles, unroll: int) -> View | None:
    """What the tile at `rows` should prefetch of the next tile of columns, if that is one panel.

    The tiles of `cut` that use one panel fetch the next between them, so memory keeps busy.
    """
    width = panel[along].stride
    columns = [name for name in panel.axes if magnitude(panel[name].step) < magnitude(width)]
    if not isinstance(width, int) or width != product(panel[name].size for name in columns):
        return None
    pace = minimum(ceil_div(width, cut.count), CACHE_LINE // panel.dtype.itemsize // unroll)
    start = panel.at(**dict.fromkeys(columns, 0))
    offset = start.offset + ceil_div(rows.start, cut.size) * pace * panel[along].size
    return View(panel.buffer, {**start.axes, along: Axis(panel[along].size, pace)}, offset)


def _instruction(target: Target, types: list[Element]) -> Callable[..., Value]:
    """What adds one term, from vectors of these types, to a total."""
    for dot in target.dots:
        if types == [dot.left, dot.right]:
            return dot
        if types == [dot.right, dot.left]:
            return lambda total, a, b, dot=dot: dot(total, b, a)
    return Value.add_product if types[1:] else add


def _steps(
    k: KernelBuilder, sizes: Mapping[str, Index], lanes: str, width: int, unroll: int
) -> Iterator[dict[str, Index | Span]]:
    innermost = ([name for name, size in sizes.items() if size != 1] or list(sizes))[-1]
    innermost = lanes if lanes in sizes else innermost
    size = sizes[innermost]
    for outer in k.nest({name: size for name, size in sizes.items() if name != innermost}):
        if innermost == lanes:
            places: Iterator[Index | Span] = k.tiles(lanes, tiles(size, width), unroll)
        else:
            # A remainder would be as much code as the rest of so short a loop.
            places = k.range(innermost, size, 3 if size == 3 and unroll > 1 else unroll)
        for place in places:
            yield {**outer, innermost: place}
