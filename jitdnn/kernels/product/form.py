"""Chooses the register tile of a matrix product, and what to pack, by estimating each way."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitdnn.codegen.elements import sum_type, widening_cost
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import even_size
from jitdnn.codegen.view import View
from jitdnn.kernels.register_tiles import (
    most_rows,
    move_cycles,
    panel_vectors,
    repays_widening,
    step_cycles,
)
from jitdnn.kernels.schedule import Schedule

# Long enough to make a tile's start and end cheap, and short enough for L1 to keep its rows.
_DEPTH, _DOT_DEPTH = 512, 2048
# As many rows as the hardware can prefetch side by side.
_STREAMS = 16
# A copy of a scattered factor pays only if it serves more tiles than this.
_REUSE_OF_A, _REUSE_OF_B = 4, 4
# Any factor that serves more tiles than this is copied, so that no vector straddles two lines.
_MUCH_REUSE = 64
# A scattered one that serves fewer than this is copied a few long lines at a time.
_LITTLE_REUSE, _SHALLOW = 12, 64
# Widening single elements in each tile costs this many times what widening vectors does.
_BROADCAST_WIDENING = 16
# Tiles of 12 rows cover every count above 121, so new batch sizes need no new kernel. Tiles of 14
# do so only above 169, so they must be clearly faster to be chosen.
_STEADY_ROWS, _UNSTEADY_MARGIN = 12, 1.05
# Addresses this far apart share a set of the L1 cache.
_SET_PERIOD = 4096


@dataclass(frozen=True)
class Form:
    """One way to compute a[m, k] * b[k, n]. If `transposed`, b and a have changed places."""

    cycles: float
    transposed: bool
    lanes: str
    rows: int
    columns: int
    depth: int
    packs_a: bool = False
    packs_b: bool = False

    @property
    def name(self) -> str:
        kind = "dot" if self.lanes == "k" else "transposed" if self.transposed else "outer"
        return f"{kind}_{self.rows}x{self.columns}"

    @property
    def streams(self) -> bool:
        """Whether it reads a scattered factor in place, a few long lines of it at a time."""
        return self.depth == _STREAMS


def best_form(schedule: Schedule, a: View, b: View, result: View) -> Form:
    forms = [
        *_outer_products(schedule, a, b, result, is_transposed=False),
        *_outer_products(schedule, transposed(b), transposed(a), transposed(result), True),
        *_dot_products(schedule, a, b),
    ]
    named = {form.name: form for form in forms}
    form = schedule.cheapest("form", named, "a tile must fit the registers and the layouts")
    return replace(form, depth=schedule.depth(form.depth))


def transposed(view: View) -> View:
    return view.renamed(m="n", n="m")


def _outer_products(
    schedule: Schedule, a: View, b: View, result: View, is_transposed: bool
) -> Iterator[Form]:
    target, lanes = schedule.target, schedule.target.lanes(sum_type(a.dtype))
    m, n, depth = (schedule.value(size) for size in (a["m"].size, b["n"].size, a["k"].size))
    block, usual = b["n"].blocks[-1][0] if b["n"].blocks else 0, panel_vectors(target)
    scattered_a, scattered_b = _is_scattered(schedule, a), _is_scattered(schedule, b)

    # Narrower tiles are for few columns, and wider ones for few rows.
    widths = {min(vectors, -(-n // lanes)) for vectors in (usual, 4, 8)}
    if not isinstance(b["n"].size, int):
        widths |= {1, 2}
    shapes = [
        (rows, vectors)
        for vectors in sorted(widths)
        for rows in _heights(m, most_rows(target, vectors, a.dtype))
    ]
    for rows, vectors in shapes:
        width = vectors * lanes
        row_tiles, column_tiles = -(-m // rows), -(-n // width)
        if vectors > usual and row_tiles > 1 and column_tiles > 1:
            continue
        fits_blocks = block % lanes == 0 and (block % width == 0 or width % block == 0)
        packs_b = (n > 1 and (b["n"].step != 1 or not fits_blocks)) or bool(b["k"].blocks)
        packs_b |= scattered_b and row_tiles > _REUSE_OF_B
        packs_b |= n > width and not block and row_tiles > _MUCH_REUSE
        packs_a = bool(a["k"].blocks or a["m"].blocks) or (
            scattered_a and column_tiles > _REUSE_OF_A
        )

        packs_a |= repays_widening(a, column_tiles * _BROADCAST_WIDENING)
        packs_b |= repays_widening(b, row_tiles)
        widening: float = (not packs_a) * widening_cost(a.dtype) * m * column_tiles
        widening += (not packs_b) * widening_cost(b.dtype) * n / lanes * row_tiles

        full, rest = divmod(n, width)
        # A run-time remainder is not known to be short, so it costs a whole tile.
        last = -(-rest // lanes) if isinstance(b["n"].size, int) else vectors * bool(rest)
        height = m / row_tiles
        steps = full * step_cycles(height, vectors) + bool(last) * step_cycles(height, last)
        cycles = row_tiles * depth * steps + m * n * move_cycles(result, "n", "m", lanes)
        cycles += packs_b * n * depth * move_cycles(b, "n", "k", lanes)
        cycles += packs_a * m * depth * move_cycles(a, "k", "m", lanes)
        cycles += widening * depth / 4
        streams = (scattered_a and not packs_a) or (scattered_b and not packs_b)
        if streams:
            cycles += depth // _STREAMS * m * n * 2 / lanes
        run = _STREAMS if streams else _DEPTH
        if scattered_b and packs_b and row_tiles < _LITTLE_REUSE:
            run = _SHALLOW
        if rows > _STEADY_ROWS and not isinstance(a["m"].size, int) and row_tiles > 1:
            cycles *= _UNSTEADY_MARGIN
        yield Form(cycles, is_transposed, "n", rows, width, run, packs_a, packs_b)


def _heights(rows: int, most: int) -> list[int]:
    """The tallest tile that covers the rows evenly, and a steadier one if that is very tall."""
    if not most:
        return []
    return sorted({even_size(rows, most), even_size(rows, min(most, _STEADY_ROWS))})


def _dot_products(schedule: Schedule, a: View, b: View) -> Iterator[Form]:
    if any(view["k"].step != 1 or view["k"].blocks for view in (a, b)):
        return
    target, lanes = schedule.target, schedule.target.lanes(sum_type(a.dtype))
    m, n, depth = (schedule.value(size) for size in (a["m"].size, b["n"].size, a["k"].size))
    for columns in sorted({min(n, 4), min(n, 8)}):
        rows = even_size(m, min(most_rows(target, columns, a.dtype), 8))
        row_tiles, column_tiles = -(-m // rows), -(-n // columns)
        height = m / row_tiles
        # Every operand is a whole vector from wherever it lies, which costs about two loads.
        step = step_cycles(height, columns) + (height + columns) / 4
        step += (height * widening_cost(a.dtype) + columns * widening_cost(b.dtype)) / 4
        cycles = row_tiles * column_tiles * -(-depth // lanes) * step + 4 * m * n
        yield Form(cycles, False, "k", rows, columns, _DOT_DEPTH)


def _is_scattered(schedule: Schedule, view: View) -> bool:
    """Whether each step along k is to a new line, and the caches cannot keep those lines."""
    target, itemsize = schedule.target, view.dtype.itemsize
    step, depth = abs(schedule.value(view["k"].step)) * itemsize, schedule.value(view["k"].size)
    if step <= target.vector_bytes * panel_vectors(target) or depth <= _STREAMS:
        return False
    crowding = max(CACHE_LINE, math.gcd(step, _SET_PERIOD))
    return min(depth, _DEPTH) * crowding > target.l1_bytes or step * depth > target.l2_bytes
