"""`Reduction`: several passes over each group of elements."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn.codegen.index import symbol
from jitdnn.codegen.reduction import Reduction
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.view import Axis, View
from tests.codegen.harness import blank, numbers, run, view_of

both_orders = pytest.mark.parametrize("order", "CF")


def sum_rows(source, x, **sizes):
    """Sums `source`, a view of `x`, over all its axes but "row"."""
    total = blank(source["row"].size)
    tensors = {"x": source, "total": view_of("total", total, "row")}
    over = [name for name in source.axes if name != "row"]

    def emit(k):
        for group in Reduction.of(tensors, over).groups(k, "sum"):
            group["total"] = group.sum(lambda at: at("x"))

    run(emit, x=x, total=total, **sizes)
    return total


def test_vectors_lie_along_the_innermost_axis_and_neighbours_merge():
    x = numbers(2, 3, 4, 5)
    plain = Reduction.of({"x": view_of("x", x, "n c h w")}, over=["n", "h", "w"])
    assert (plain.kept, plain.over, plain.lanes) == (("c",), ("n", "w"), "w")
    last = Reduction.of({"x": view_of("x", x, "n h w c")}, over=["n", "h", "w"])
    assert (last.kept, last.over, last.lanes) == (("c",), ("w",), "c")


@both_orders
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (37, 70)])
def test_two_passes_subtract_each_rows_maximum(shape, order):
    x, y = (numbers(*shape) - 10).copy(order), blank(*shape)  # A stray zero would be the maximum.
    tensors = {"x": view_of("x", x, "row column"), "y": view_of("y", y, "row column")}

    def emit(k):
        for group in Reduction.of(tensors, over=["column"]).groups(k, "shift"):
            top = group.maximum(lambda at: at("x"))
            for at in group.positions():
                at.store("y", at("x") - top)

    run(emit, x=x, y=y)
    assert_array_equal(y, x - x.max(axis=1, keepdims=True))


@both_orders
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_one_pass_gives_several_sums(dtype, order):
    x, mean, shifted = numbers(5, 43, dtype=dtype).copy(order), blank(5), blank(5)
    tensors = {
        "x": view_of("x", x, "row column"),
        "mean": view_of("mean", mean, "row"),
        "shifted": view_of("shifted", shifted, "row"),
    }

    def emit(k):
        for group in Reduction.of(tensors, over=["column"]).groups(k, "sums"):
            total, group["shifted"] = group.sums(lambda at: [at("x"), at("x") + 1], count=2)
            group["mean"] = total / group.count

    run(emit, x=x, mean=mean, shifted=shifted)
    assert_allclose(mean, x.mean(axis=1, dtype=float), rtol=1e-6)
    assert_array_equal(shifted, x.sum(axis=1) + 43)  # Lanes past the end would each add 1.


@both_orders
@pytest.mark.parametrize("columns", [0, 1, 45])
def test_the_reduced_size_may_be_a_run_time_value(columns, order):
    x = numbers(3, 50).copy(order)
    source = view_of("x", x, "row column", column=symbol("columns"))
    assert_array_equal(sum_rows(source, x, columns=columns), x[:, :columns].sum(axis=1))


def test_strided_and_blocked_layouts():
    x = numbers(3, 5, 8)
    strided = view_of("x", x[:, ::2, ::3], "h row w")
    assert_array_equal(sum_rows(strided, x), x[:, ::2, ::3].sum(axis=(0, 2)))
    blocked = View(strided.buffer, {"row": Axis(19, 40, blocks=((8, 1),)), "w": Axis(5, 8)})
    assert_array_equal(sum_rows(blocked, x), x.sum(axis=1).ravel()[:19])


def test_a_long_sum_keeps_its_accuracy():
    x = np.full((1, 1 << 20), 0.1, np.float32)
    assert_allclose(sum_rows(view_of("x", x, "row column"), x), x.sum(dtype=float), rtol=1e-6)


def test_a_long_axis_can_be_reduced_in_parts():
    x, total = numbers(2, 20_000), blank(2)
    whole = Reduction.of({"x": view_of("x", x, "row column")}, over=["column"])
    parts, partials = whole.in_parts(whole.compact_length(int), "sum")
    assert partials["sum"]["part"].size > 1

    def emit(k):
        for group in parts.groups(k, "parts"):
            group["sum"] = group.sum(lambda at: at("x"))
        sweep(k, view_of("total", total, "row"), partials["sum"], over=["part"], phase="total")

    run(emit, x=x, total=total)
    assert_array_equal(total, x.sum(axis=1))
