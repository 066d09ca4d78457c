import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitdnn.codegen.index import ceil_div, evaluate, maximum, minimum, symbol, upper_bound
from jitdnn.codegen.tiling import even_size, even_tiles, tiles
from jitdnn.codegen.view import Axis

OPERATIONS = [
    operator.add,
    operator.mul,
    operator.lt,
    operator.ge,
    minimum,
    maximum,
    lambda a, b: a // (b + 1),
    lambda a, b: a % (b + 1),
    lambda a, b: ceil_div(a, b + 1),
]
TREES = st.recursive(
    st.sampled_from(["x", "y", 0, 1, 3, 4, 7, 16]),
    lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=8,
)


def fold(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](fold(tree[1], leaves), fold(tree[2], leaves))
    return leaves.get(tree, tree)


@given(TREES, st.integers(0, 99), st.integers(0, 99))
def test_simplification_keeps_the_value(tree, x, y):
    values = {"x": x, "y": y}
    assert evaluate(fold(tree, {name: symbol(name) for name in values}), values) == fold(
        tree, values
    )


def test_neighbours_in_a_block_are_a_constant_apart():
    axis, start = Axis(100, 4000, ((16, 1),)), 8 * symbol("tile")
    assert axis.offset(start + 7) - axis.offset(start) == 7
    assert (axis.run(start), axis.run(start + 3), axis.run(symbol("any"))) == (8, 5, 1)


def test_a_remainder_has_a_constant_bound():
    assert upper_bound(tiles(4 * symbol("n"), 16).tail) == 16


def test_a_run_time_value_cannot_steer_python():
    with pytest.raises(TypeError, match="only at run time"):
        bool(symbol("n") > 1)


@given(st.integers(1, 300), st.integers(1, 14), st.integers(1, 9), st.booleans(), st.booleans())
def test_blocks_of_tiles_cover_the_extent_once(extent, size, count, is_even, is_symbolic):
    values, length = {"n": extent}, symbol("n") if is_symbolic else extent
    cut = even_tiles(length, even_size(extent, size)) if is_even else tiles(length, size)
    for blocks in cut.in_blocks(minimum(count, cut.count)), cut.in_runs(count):
        covered = 0
        for number in range(evaluate(blocks.count, values)):
            block, here = blocks[symbol("i")], values | {"i": number}
            full, total = (evaluate(n, here) for n in (block.tiles.full_count, block.tiles.count))
            assert evaluate(block.start, here) == covered
            assert 0 <= full <= total
            assert total * cut.size <= evaluate(blocks.longest, here)
            covered += full * cut.size + (total - full) * evaluate(cut.tail, here)
            assert evaluate(block.stop, here) == covered
        assert covered == extent
