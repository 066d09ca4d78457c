"""Which register tiles fit a target, and what they cost. Planners compare these estimates."""

from jitdnn.codegen.elements import Element, Word, is_word, operand_type, widening_cost
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View

# Two multiply-adds a cycle, each of which takes four: true of most cores.
_PORTS, _LATENCY = 2, 4
# Loads seldom reach their two a cycle.
_LOADS = 1.6
# More rows than this would need more address registers than x86 has.
_MOST_ROWS = 14
# What a load costs in addition when its vector may straddle two cache lines.
UNALIGNED_LOAD_CYCLES = 1 / 4


def panel_vectors(target: Target) -> int:
    """The width in vectors of the usual tile, which six rows then bring to 3/4 of the registers."""
    return target.registers // 8


def panel_width(target: Target, dtype: Element) -> int:
    return panel_vectors(target) * target.lanes(dtype)


def unroll_for(target: Target, factor: Element) -> int:
    """Steps per pass of a reduction loop, so that its own instructions count for little."""
    # With separate multiplies or a wider tile, LLVM mixes the steps and runs out of registers.
    if not target.fused_multiply_add or panel_vectors(target) > 2:
        return 1
    return 2 if is_word(factor) else 4


def repays_widening(factor: View, uses: int) -> bool:
    """Whether a packed copy in the operand type beats widening the factor at each use."""
    return widening_cost(factor.dtype) * uses > (24 if is_word(factor.dtype) else 12)


def most_rows(target: Target, vectors: int, factor: Element | None = None) -> int:
    """How many rows of sums fit beside their operands; 0 if none does."""
    free = target.registers - (not target.fused_multiply_add) - 1
    if factor and operand_type(factor) is Word.s16x2 and not target.dots[-1].intrinsic:
        free -= vectors + 4  # Each operand is taken apart into two registers.
    # Either a row of vectors stays in registers while the rows pass by, or the other way round.
    return min(_MOST_ROWS, max((free - vectors) // vectors, free // (vectors + 1), 0))


def step_cycles(rows: float, vectors: float) -> float:
    """One step along the reduction. Loads count a little even when the ports hide them."""
    loads = rows + vectors
    return max(rows * vectors / _PORTS, loads / _LOADS, _LATENCY) + loads / 32


def move_cycles(view: View, along: str, across: str, lanes: int) -> float:
    """The cost of one element to or from registers: in a vector, through a transpose, or alone."""
    if view[along].step == 1:
        return 2 / lanes
    return 5 / lanes if view[across].step == 1 else 2
