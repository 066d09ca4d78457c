"""Chooses the register tile of a matrix product, and what to pack, by estimating each way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from jitdnn.codegen.tiling import even_size
from jitdnn.codegen.view import View
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.product.step import E
from jitdnn.primitives.register_tiles import most_rows, panel_vectors, step_cycles


@dataclass(frozen=True)
class Form:
    """One way to compute a[m, k] * b[k, n]. If `transposed`, b and a have changed places."""

    cycles: float
    transposed: bool
    lanes: str
    rows: int
    columns: int
    packs_a: bool = False
    packs_b: bool = False


def transposed(view: View) -> View:
    return view.renamed(m="n", n="m")


def forms(lowering: Lowering, a: View, b: View, result: View) -> Iterator[Form]:
    yield from _outer_products(lowering, a, b, result, False)
    yield from _outer_products(lowering, *map(transposed, (b, a, result)), True)
    yield from _dot_products(lowering, a, b)


def _outer_products(
    lowering: Lowering, a: View, b: View, result: View, is_transposed: bool
) -> Iterator[Form]:
    target, lanes = lowering.target, lowering.target.lanes(result.dtype)
    m, n, depth = (lowering.value(size) for size in (a["m"].size, b["n"].size, a["k"].size))
    block = b["n"].blocks[-1][0] if b["n"].blocks else 0

    def is_scattered(view: View) -> bool:
        """Whether steps along k leave cache lines half used, and more of them than L1 keeps."""
        step = abs(lowering.value(view["k"].step)) * view.dtype.itemsize
        return step > target.vector_bytes * panel_vectors(target) and step * depth > target.l1_bytes

    for vectors in range(1, min(-(-n // lanes), 2 * panel_vectors(target) + 4) + 1):
        width = vectors * lanes
        if not most_rows(target, vectors):
            continue
        rows = even_size(m, most_rows(target, vectors))
        row_tiles, column_tiles = -(-m // rows), -(-n // width)
        fits_blocks = block % lanes == 0 and (block % width == 0 or width % block == 0)
        packs_b = n > 1 and (
            b["n"].step != 1 or not fits_blocks or (is_scattered(b) and row_tiles > E("RT", 2))
        )
        packs_a = bool(a["k"].blocks or a["m"].blocks) or (
            is_scattered(a) and column_tiles > E("CT", 4)
        )
        full, rest = divmod(n, width)
        # A run-time remainder is not known to be short, so it costs a whole tile.
        last = -(-rest // lanes) if isinstance(b["n"].size, int) or not rest else vectors
        height = m / row_tiles
        steps = full * step_cycles(height, vectors) + (step_cycles(height, last) if last else 0)
        cycles = row_tiles * depth * steps + m * n * _move_cycles(result, "n", "m", lanes)
        cycles += packs_b * n * depth * _move_cycles(b, "n", "k", lanes)
        cycles += packs_a * m * depth * _move_cycles(a, "k", "m", lanes)
        yield Form(cycles, is_transposed, "n", rows, width, packs_a, packs_b)


def _dot_products(lowering: Lowering, a: View, b: View) -> Iterator[Form]:
    if any(view["k"].step != 1 or view["k"].blocks for view in (a, b)):
        return
    target, lanes = lowering.target, lowering.target.lanes(a.dtype)
    m, n, depth = (lowering.value(size) for size in (a["m"].size, b["n"].size, a["k"].size))
    for columns in range(1, min(n, 8) + 1):
        if not most_rows(target, columns):
            continue
        rows = even_size(m, min(most_rows(target, columns), 8))
        row_tiles, column_tiles = -(-m // rows), -(-n // columns)
        height = m / row_tiles
        # Every operand is a whole vector from wherever it lies, which costs about two loads.
        step = step_cycles(height, columns) + (height + columns) / 4
        cycles = row_tiles * column_tiles * -(-depth // lanes) * step + 4 * m * n
        yield Form(cycles, False, "k", rows, columns)


def _move_cycles(view: View, along: str, across: str, lanes: int) -> float:
    """The cost of one element to or from registers: in a vector, through a transpose, or alone."""
    if view[along].step == 1:
        return 2 / lanes
    return 5 / lanes if view[across].step == 1 else 2
