"""How an axis is cut into tiles and blocks, and the loops that walk through them."""

import numpy as np
import pytest

from jitdnn.codegen.index import symbol
from jitdnn.codegen.tile import TileShape
from jitdnn.codegen.tiling import can_cover, even_size, even_tiles, loop_count, tiles
from jitdnn.core.data_types import data_type
from tests.codegen.harness import run, view_of


def spans(blocks):
    return [(blocks[number].start, blocks[number].size) for number in range(blocks.count)]


def test_tiles_end_with_one_remainder_and_even_tiles_share_it():
    assert spans(tiles(13, 4).in_runs(1)) == [(0, 4), (4, 4), (8, 4), (12, 1)]
    assert spans(even_tiles(13, 4).in_runs(1)) == [(0, 4), (4, 3), (7, 3), (10, 3)]


def test_even_size_is_the_smallest_that_needs_no_more_tiles():
    assert [even_size(extent, 6) for extent in (1, 6, 7, 13, 18)] == [1, 6, 4, 5, 6]
    assert can_cover(7, 4)
    assert not can_cover(7, 6)  # Two tiles of 5 are already too many.


def test_blocks_have_a_given_count_or_a_given_length():
    cut = tiles(26, 4)
    assert spans(cut.in_blocks(3)) == [(0, 8), (8, 8), (16, 10)]
    assert spans(cut.in_runs(3)) == [(0, 12), (12, 12), (24, 2)]
    assert cut.in_blocks(3).longest == cut.in_runs(3).longest == 12


def test_a_block_has_tiles_of_its_own():
    last = tiles(26, 4).in_blocks(3)[2]
    assert (last.tiles.count, last.tiles.full_count) == (3, 2)
    assert (last.rounded_up().start, last.rounded_up().size) == (16, 12)
    assert loop_count({"row": 5, "column": last.tiles}) == 15


@pytest.mark.parametrize(
    ("cut", "n", "expected"),
    [
        (tiles(14, 4), 14, [4] * 12 + [2] * 2),
        (tiles(symbol("n"), 4), 14, [4] * 12 + [2] * 2),
        (tiles(symbol("n"), 4), 12, [4] * 12),
        (tiles(symbol("n"), 4), 3, [3] * 3),
        (tiles(symbol("n"), 4), 0, []),
        (even_tiles(symbol("n"), 4), 14, [4] * 8 + [3] * 6),
        (even_tiles(symbol("n"), 4, is_covered=False), 14, [4] * 8 + [3] * 6),
        (even_tiles(symbol("n"), 4, is_covered=False), 5, [4] * 4 + [1]),
        (even_tiles(symbol("n"), 4, is_covered=False), 2, [1] * 2),
        (tiles(symbol("n"), 4, grain=2), 15, [4] * 12 + [2] * 2 + [1]),
        (tiles(symbol("n"), 4, grain=2), 8, [4] * 8),
    ],
)
def test_a_phase_over_blocks_visits_each_element_once(cut, n, expected):
    sizes = np.zeros(16, np.float32)
    view = view_of("sizes", sizes, "i")

    def emit(k):
        """Adds to each element the size of the tile that it is in."""
        for task in k.parallel("count", i=cut.in_runs(2)):
            for span in k.tiles("i", task["i"].tiles):
                part = view.at(**task).at(i=span)
                size = k.integer(span.size).cast("sitofp", "float").broadcast(4)
                tile = TileShape(k, part.sizes, "i", 4, data_type.f32).load(part)
                tile.map(size.__add__).store(part)

    run(emit, n=n, sizes=sizes)
    assert list(sizes) == expected + [0] * (16 - n)
