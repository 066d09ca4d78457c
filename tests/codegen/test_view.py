"""Views are plain data, so these tests compare their offsets with NumPy's and compile nothing."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitdnn import OutOfMemoryError
from jitdnn.codegen.index import evaluate, symbol
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, odd_lines, scratch
from jitdnn.core.data_types import data_type
from tests.codegen.harness import view_of

F32 = data_type.f32
# Each element holds its own offset.
CUBE = np.arange(3 * 4 * 5, dtype=np.float32).reshape(3, 4, 5)
X = view_of("x", CUBE, "c h w")
# Like nChw8c: 19 channels in blocks of 8, over 5 pixels.
BLOCKED = scratch("blocked", F32, {"c": 19, "pixel": 5}, block=("c", 8))
BLOCKED_OFFSETS = np.arange(120).reshape(3, 5, 8).transpose(0, 2, 1).reshape(24, 5)[:19]


def offsets(view, axes):
    """Where each element lies in the buffer."""
    names = axes.split()
    shape = [view[name].size for name in names]
    positions = itertools.product(*map(range, shape))
    found = [view.at(**dict(zip(names, each, strict=True))).offset for each in positions]
    return np.reshape(found, shape)


def test_a_position_drops_its_axis_and_a_span_narrows_it():
    part = X.at(c=2, w=Span(1, 3))
    assert part.sizes == {"h": 4, "w": 3}
    assert_array_equal(offsets(part, "h w"), CUBE[2, :, 1:4])
    assert_array_equal(offsets(X.resized({"h": 2}), "c h w"), CUBE[:, :2])


def test_a_view_broadcasts_along_an_axis_that_it_lacks():
    assert X.at(batch=7) == X.at(batch=Span(2, 3)) == X
    assert X["batch"].is_constant


def test_positions_may_be_run_time_values():
    offset = BLOCKED.at(c=symbol("i"), pixel=3).offset
    assert [evaluate(offset, {"i": i}) for i in range(19)] == list(BLOCKED_OFFSETS[:, 3])


def test_a_span_may_begin_inside_a_block():
    assert_array_equal(offsets(BLOCKED, "c pixel"), BLOCKED_OFFSETS)
    part = BLOCKED.at(c=Span(5, 12)).at(c=Span(1, 9))
    assert_array_equal(offsets(part, "c pixel"), BLOCKED_OFFSETS[6:15])
    assert part["c"].run(0) == 2


def test_stepped_is_a_slice_with_a_step():
    assert_array_equal(offsets(X.stepped("w", 1, 2, 3), "c h w"), CUBE[..., 1::3])
    assert_array_equal(offsets(X.stepped("w", 4, 5, -1), "c h w"), CUBE[..., ::-1])


def test_only_axes_that_are_adjacent_in_memory_merge():
    assert X.merged("pixel", ["h", "w"])["pixel"] == Axis(20, 1)
    assert X.merged("pixel", ["w", "h"]) is None
    assert X.resized({"w": 3}).merged("pixel", ["h", "w"]) is None
    assert X.resized({"h": 1, "w": 3}).merged("pixel", ["h", "w"])["pixel"] == Axis(3, 1)


def test_any_axes_can_be_flattened():
    flat = X.resized({"w": 3}).flattened("pixel", ["h", "w"])
    assert flat["pixel"].blocks == ((3, 1),)
    assert_array_equal(offsets(flat, "c pixel"), CUBE[..., :3].reshape(3, 12))


def test_by_stride_goes_from_the_outermost_axis_to_the_innermost():
    assert view_of("x", CUBE.T, "w h c").by_stride() == ["c", "h", "w"]
    assert BLOCKED.by_stride() == ["pixel", "c"]
    assert X.resized({"h": 1}).with_axes(batch=Axis(9, 0)).by_stride() == ["c", "w"]
    assert X.with_axes(w=Axis(5, symbol("stride"))).by_stride() == ["w", "c", "h"]


def test_a_vector_must_fit_a_block():
    channels = BLOCKED["c"]
    assert [channels.holds_vectors(width) for width in (4, 8, 16)] == [True, True, False]
    assert channels.vector_width(16) == 8
    assert not BLOCKED["pixel"].holds_vectors(4)


def test_blocks_that_change_nothing_are_simplified_away():
    assert Axis(19, 8, ((8, 1),)).simplified() == Axis(19, 1)
    assert Axis(6, 40, ((8, 1),)).simplified() == Axis(6, 1)
    assert BLOCKED["c"].simplified() == BLOCKED["c"]


def test_scratch_is_padded_to_whole_blocks_and_has_a_limit():
    assert BLOCKED.buffer.length == 24 * 5
    with pytest.raises(OutOfMemoryError, match="scratch for huge"):
        scratch("huge", F32, {"row": 1 << 30, "column": 1 << 30})


def test_odd_lines_rounds_up_to_an_odd_number_of_cache_lines():
    assert [odd_lines(length, F32) for length in (1, 16, 17, 48, 1024)] == [16, 16, 48, 48, 1040]
