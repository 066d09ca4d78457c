"""The one register tile that multiplies and sums."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import add

from jitdnn.codegen.index import Index, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import Tile, TileShape, TileVariable
from jitdnn.codegen.tiling import Span, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type


def contract(
    k: KernelBuilder,
    factors: Sequence[View],
    over: Sequence[str],
    lanes: str,
    dtype: data_type,
    unroll: int = 1,
    prefetch: View | None = None,
) -> Tile:
    """Sums one view, or the product of two, over the axes `over`, which become loops in that order.

    Every other axis is unrolled into registers. If `lanes` is one of those, this is an outer
    product; if it is the last of `over`, a set of dot products. Each pass through the innermost
    loop, which takes `unroll` steps, also asks for the line at its position in `prefetch`.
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
    sums = TileVariable(shape.zeros())

    for traced, where in enumerate(
        _steps(k, {name: sizes[name] for name in over}, lanes, width, unroll)
    ):
        step, span = shape, where.get(lanes)
        if isinstance(span, Span):
            step = replace(shape, sizes=kept | {lanes: span.size})
        zero_tail = is_dot and step != shape
        operands = [step.vectors(view.at(**where), zero_tail) for view in factors]
        for register, *vectors in zip(sums.registers, *operands, strict=True):
            total = register.get()
            register.set(total.add_product(*vectors) if vectors[1:] else total + vectors[0])
        if prefetch and traced == 0:
            k.prefetch(prefetch.at(**where))

    if not is_dot:
        return sums.get()
    scalars = TileShape(k, kept | {lanes: 1}, lanes, 1, dtype)
    return scalars.tile(map(_sum_of_lanes, sums.get().vectors.values()))


def accumulate(
    tile: Tile, total: View, continues: Index, is_last: Index, addends: Sequence[View] = ()
) -> None:
    """Stores one part of a long sum, added to `total` if it `continues` earlier parts.

    The last part adds the `addends` too. Summing each part from zero keeps the whole accurate.
    """
    k, sums = tile.shape.k, TileVariable(tile)
    with k.when(continues):
        sums.set(tile.map(add, total))
    for addend in addends:
        with k.when(is_last):
            sums.set(sums.get().map(add, addend))
    sums.get().store(total)


def _steps(
    k: KernelBuilder, sizes: dict[str, Index], lanes: str, width: int, unroll: int
) -> Iterator[dict[str, Index | Span]]:
    if not sizes:
        yield {}
        return
    (name, size), *inner = sizes.items()
    if name == lanes:
        places: Iterator[Index | Span] = k.tiles(name, tiles(size, width))
    else:
        places = k.range(name, size, 1 if inner else unroll)
    for place in places:
        for rest in _steps(k, dict(inner), lanes, width, unroll):
            yield {name: place, **rest}


def _sum_of_lanes(vector: Value) -> Value:
    while half := vector.type.lanes // 2:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector
