"""Which register tiles fit a target. A register tile is the block of sums kept in registers."""

import math

from jitdnn.codegen.elements import Element, Word, is_word, operand_type
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import can_cover, even_size

# More rows than this would need more address registers than x86 has.
_MOST_ROWS = 14


def panel_vectors(target: Target) -> int:
    """The width in vectors of the usual tile. With six rows it fills 3/4 of the registers."""
    return target.registers // 8


def panel_width(target: Target, dtype: Element) -> int:
    return panel_vectors(target) * target.lanes(dtype)


def unroll_for(target: Target, factor: Element) -> int:
    """How far to unroll the micro-kernel, so that its loop's own instructions count for little."""
    # With separate multiplies or a wider tile, LLVM mixes the steps and runs out of registers.
    if not target.fused_multiply_add or panel_vectors(target) > 2:
        return 1
    return 2 if is_word(factor) else 4


def most_rows(target: Target, vectors: int, factor: Element | None = None) -> int:
    """How many rows of sums, `vectors` wide, fit beside their operands; 0 if none does."""
    free = target.registers - (1 if target.fused_multiply_add else 2)
    if factor and operand_type(factor) is Word.s16x2 and not target.dots[-1].intrinsic:
        free -= vectors + 4  # Each operand is taken apart into two registers.
    # Either a row of vectors stays in registers while the rows pass by, or the other way round.
    return min(_MOST_ROWS, max((free - vectors) // vectors, free // (vectors + 1), 0))


def covering_rows(fewest: int, count: int, most: int) -> int:
    """The height of even tiles, up to `most`, for every number of rows from `fewest` to `count`."""
    if fewest == count:
        return even_size(count, most)
    counts = range(fewest, min(count, most * most) + 1)  # Beyond that, any height will do.
    heights = range(min(most, count), 0, -1)
    return next(height for height in heights if all(can_cover(n, height) for n in counts))


def tile_heights(count: int, rows: int) -> list[tuple[int, float]]:
    """The even tiles for `count` rows, and any single rows, as pairs of a count and a height."""
    if can_cover(count, rows):
        number = math.ceil(count / rows)
        return [(number, count / number)]
    return [(count // rows, rows), (count % rows, 1)]


def tile_widths(size: int, vectors: int, lanes: int, is_constant: bool) -> list[tuple[int, int]]:
    """The tiles that cover `size` columns, as pairs of a count and a width in vectors."""
    full, rest = divmod(size, vectors * lanes)
    if not rest:
        return [(full, vectors)]
    # A run-time remainder is not known to be short, so it takes a whole tile.
    return [(full, vectors), (1, math.ceil(rest / lanes) if is_constant else vectors)]
