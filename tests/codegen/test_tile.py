"""Loading a Tile from any view, and storing it to any other."""

from dataclasses import replace
from operator import add

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitdnn.codegen.index import minimum, symbol
from jitdnn.codegen.tile import TileShape, TileVariable
from jitdnn.codegen.view import Axis
from jitdnn.core.data_types import data_type
from tests.check import guarded_bytes
from tests.codegen.harness import TARGET, blank, numbers, run, view_of

F32, BF16 = data_type.f32, data_type.bf16.numpy_dtype


def load(k, view):
    return TileShape(k, view.sizes, lanes="column", width=8, dtype=F32).load(view)


def copy(x, y, target=TARGET):
    source, result = view_of("x", x, "row column"), view_of("y", y, "row column")
    run(lambda k: load(k, source).store(result), target, x=x, y=y)


def before_a_guard_page(array):
    """A copy, such that reading past its end crashes."""
    guarded = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded


@pytest.mark.parametrize("mask_registers", [False, True])
@pytest.mark.parametrize("columns", [1, 3, 4, 8, 13])
def test_a_partial_vector_touches_only_its_own_elements(columns, mask_registers):
    x, y = before_a_guard_page(numbers(2, columns)), blank(2, 16)
    copy(x, y[:, :columns], replace(TARGET, mask_registers=mask_registers))
    assert_array_equal(y[:, :columns], x)
    assert (y[:, columns:] == 99).all()


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 8), (3, 11), (3, 16)])
def test_sizes_may_be_run_time_values_with_a_bound(rows, columns):
    x, y = before_a_guard_page(numbers(rows, columns)), blank(3, 16)
    sizes = {"row": minimum(symbol("rows"), 3), "column": minimum(symbol("columns"), 16)}
    source = view_of("x", x, "row column").resized(sizes)
    result = view_of("y", y, "row column")
    run(lambda k: load(k, source).store(result), rows=rows, columns=columns, x=x, y=y)
    expected = blank(3, 16)
    expected[:rows, :columns] = x
    assert_array_equal(y, expected)


@pytest.mark.parametrize("step", [2, 3, -1])
def test_strided_elements_are_gathered_and_scattered(step):
    x, y = before_a_guard_page(numbers(2, 31))[:, ::step], blank(2, 31)
    copy(x, y[:, ::step])
    assert_array_equal(y[:, ::step], x)
    assert (y == 99).sum() == y.size - x.size


@pytest.mark.parametrize(("x_order", "y_order"), ["FC", "CF"])
def test_a_view_that_is_contiguous_across_the_lanes_is_transposed(x_order, y_order):
    x, y = numbers(5, 11).copy(x_order), blank(5, 11).copy(y_order)
    copy(x, y)
    assert_array_equal(y, x)


@pytest.mark.parametrize("block", [4, 8])
def test_vectors_may_fit_a_layouts_blocks_or_span_them(block):
    x, y = numbers(16 // block, 3, block), blank(3, 13)
    blocked = {"row": Axis(3, block), "column": Axis(13, 3 * block, blocks=((block, 1),))}
    source = replace(view_of("x", x, "outer row inner"), axes=blocked)
    run(lambda k: load(k, source).store(view_of("y", y, "row column")), x=x, y=y)
    assert_array_equal(y, x.transpose(1, 0, 2).reshape(3, 16)[:, :13])


def test_map_broadcasts_its_views():
    x, scale, bias, y = numbers(3, 11), numbers(3), numbers(11), blank(3, 11)

    def emit(k):
        operands = view_of("scale", scale, "row"), view_of("bias", bias, "column")
        tile = load(k, view_of("x", x, "row column")).map(lambda x, a, b: x * a + b, *operands)
        tile.store(view_of("y", y, "row column"))

    run(emit, x=x, scale=scale, bias=bias, y=y)
    assert_array_equal(y, x * scale[:, None] + bias)


def test_a_tile_variable_carries_a_tile_through_a_loop():
    x, y = numbers(5, 2, 11), blank(2, 11)
    source, result = view_of("x", x, "term row column"), view_of("y", y, "row column")

    def emit(k):
        total = TileVariable(TileShape(k, result.sizes, "column", 8, F32).zeros())
        for term in k.range("term", symbol("terms")):
            total.set(total.get().map(add, source.at(term=term)))
        total.get().store(result)

    run(emit, terms=4, x=x, y=y)
    assert_array_equal(y, x[:4].sum(axis=0))


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.int8, np.uint8])
def test_loads_widen_exactly(dtype):
    x = np.random.default_rng(0).integers(0, 256, (4, 22), np.uint8).view(dtype)
    y = blank(*x.shape)
    copy(x, y)
    assert_array_equal(y, x.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_stores_round_floats_to_nearest_even(dtype):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8]
    x = np.array([[*ties, 0.1, -3e-7, 65520, -np.inf, np.nan]], np.float32)
    y = blank(*x.shape, dtype=dtype)
    copy(x, y)
    with np.errstate(over="ignore"):
        assert_array_equal(y.astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (np.int8, [0, 2, -2, 127, -128, 0]),
        (np.uint8, [0, 2, 0, 255, 0, 0]),
        (np.int32, [0, 2, -2, 2**31 - 1, -(2**31), 0]),
    ],
)
def test_stores_round_and_saturate_integers(dtype, expected):
    x, y = np.array([[0.5, 1.5, -2.5, 1e10, -np.inf, np.nan]], np.float32), blank(1, 6, dtype=dtype)
    copy(x, y)
    assert list(y[0]) == expected
