"""The micro-kernel: the loop that multiplies and sums into a register tile, for every product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import cast

from jitdnn.codegen.bit_fields import BitFields
from jitdnn.codegen.conversion import finishing_type
from jitdnn.codegen.elements import Element, is_word, operand_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, magnitude, minimum, product, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.codegen.tile import INTERLEAVED, Tile, TileShape, TileVariable
from jitdnn.codegen.tiling import Span, Tiles, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import Axis, View


def contract(
    k: KernelBuilder,
    factors: Sequence[View],
    over: Sequence[str],
    lanes: str,
    dtype: Element,
    unroll: int = 1,
    prefetch: Sequence[View | None] = (),
    in_order: bool = False,
    fields: BitFields | None = None,
) -> Tile:
    """Sums one view, or the product of two, over the axes `over`, which become loops in that order.

    Every other axis is unrolled into registers. If `lanes` is one of those, this is an outer
    product; if it is the last of `over`, a set of dot products. The innermost loop is unrolled
    `unroll` times, and each pass prefetches one cache line from each view in `prefetch`.
    With `in_order`, the size of the tile has no say in the order in which terms are added.
    With `fields`, the last factor's words are taken apart along the last of `over`, unrolled whole.
    """
    sizes = {name: size for view in factors for name, size in view.sizes.items()}
    width = k.target.lanes(dtype)
    is_dot = lanes in over
    kept = longest_first({name: sizes[name] for name in sizes if name not in over}, lanes, width)
    shape = TileShape(k, kept | {lanes: width} if is_dot else kept, lanes, width, dtype)
    # One or two accumulators would wait on their own additions, so several copies take turns.
    is_small = len(shape.positions) <= 2 and (is_dot or len(factors) == 1) and not in_order
    copies = [TileVariable(shape.zeros()) for _ in range(INTERLEAVED if is_small else 1)]
    unroll = len(copies) if is_small or is_dot else unroll

    types = [operand_type(view.dtype) if is_word(view.dtype) else dtype for view in factors]
    add_term = fields.add_term if fields else _instruction(k.target, types)
    loops = _summing_loops(k, {name: sizes[name] for name in over}, lanes, width, unroll)
    for body_number, (where, turn) in enumerate(loops):
        loaded, span = shape, where.get(lanes)
        if isinstance(span, Span):
            loaded = replace(shape, sizes=kept | {lanes: span.size})
        operands = [
            replace(loaded, dtype=type).vectors(view.at(**where), zero_tail=loaded != shape)
            for view, type in zip(factors, types, strict=True)
        ]
        if fields:
            operands[-1] = fields.operands(operands[-1], cast(int, where[over[-1]]))
        sums = copies[turn % len(copies)].registers
        for register, *vectors in zip(sums, *operands, strict=True):
            register.set(add_term(register.get(), *vectors))
        # LLVM would load a word again after a prefetch, and take it apart again.
        if body_number == (fields.count - 1 if fields else 0):
            for view in filter(None, prefetch):
                k.prefetch(view.at(**where))

    partial_sums = [copy.get().vectors.values() for copy in copies]
    totals = (reduce(add, vectors) for vectors in zip(*partial_sums, strict=True))
    if is_dot:
        scalars = TileShape(k, kept | {lanes: 1}, lanes, 1, dtype)
        return scalars.tile(total.folded(add) for total in totals)
    return shape.tile(totals)


def longest_first(sizes: Mapping[str, Index], lanes: str, width: int) -> dict[str, Index]:
    """A register tile's axes. Only the operands of the inner ones must stay in registers."""

    def registers_along(name: str) -> int:
        return len(range(0, upper_bound(sizes[name]), width if name == lanes else 1))

    return {name: sizes[name] for name in sorted(sizes, key=registers_along, reverse=True)}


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
    """Stores the sums of one K block in `total`, or adds them to it if `continues` holds.

    After the last block it applies the epilogue. Each block starts from zero, for accuracy.
    """
    k, sums, dtype = tile.shape.k, TileVariable(tile), tile.shape.dtype
    if continues != 0:
        with k.when(continues):
            sums.set(tile.map(add, total))
    if not can_accumulate(dtype, total, then):
        # Planners give such a `total` only one K block.
        (then or Epilogue())(sums.get().converted(finishing_type(dtype, total.dtype))).store(total)
        return
    if then:
        with k.when(is_last):
            sums.set(then(sums.get()))
    sums.get().store(total)


def can_accumulate(sums: Element, total: View, then: Epilogue | None) -> bool:
    """Whether `total` can hold partial sums between K blocks without rounding them."""
    return total.dtype is sums and (not then or finishing_type(sums, sums) is sums)


def share_of_panel(
    panel: View, along: str, rows: Span, cut: Tiles, unroll: int, lines: int = 1
) -> View | None:
    """The part of the next `panel` that the tile at `rows` should prefetch, if the panel is dense.

    All the row tiles in `cut` multiply one panel, and meanwhile each fetches its share of the next.
    """
    width = panel[along].stride
    columns = [name for name in panel.axes if magnitude(panel[name].step) < magnitude(width)]
    if not isinstance(width, int) or width != product(panel[name].size for name in columns):
        return None
    # A tile prefetches `pace` elements for each step along the panel, and at most `lines` a pass.
    pace = minimum(ceil_div(width, cut.count), lines * CACHE_LINE // panel.dtype.itemsize // unroll)
    start = panel.at(**dict.fromkeys(columns, 0))
    offset = start.offset + ceil_div(rows.start, cut.size) * pace * panel[along].size
    return View(panel.buffer, {**start.axes, along: Axis(panel[along].size, pace)}, offset)


def _instruction(target: Target, types: list[Element]) -> Callable[..., Value]:
    """The function `(total, *operands) -> total` that adds one term, given the operands' types."""
    for dot in target.dots:
        if types == [dot.left, dot.right]:
            return dot
        if types == [dot.right, dot.left]:
            return lambda total, a, b, dot=dot: dot(total, b, a)
    return Value.add_product if len(types) == 2 else add


def _summing_loops(
    k: KernelBuilder, sizes: Mapping[str, Index], lanes: str, width: int, unroll: int
) -> Iterator[tuple[dict[str, Index | Span], int]]:
    """Gives each body's place, and its turn in an unrolled pass. What is left over has turn 0."""
    looped = [name for name, size in sizes.items() if size != 1] or list(sizes)
    innermost = lanes if lanes in sizes else looped[-1]
    size = sizes[innermost]
    for outer in k.nest({name: size for name, size in sizes.items() if name != innermost}):
        if innermost == lanes:
            steps = size // width
            places: Iterator[Index | Span] = k.tiles(lanes, tiles(size, width), unroll)
        else:
            steps = size
            # A loop of 3 is unrolled whole, which takes no more code than 2 and a remainder.
            places = k.range(innermost, size, 3 if size == 3 and unroll > 1 else unroll)
        turns = 0 if steps // unroll == 0 else unroll
        for number, place in enumerate(places):
            yield {**outer, innermost: place}, number if number < turns else 0
