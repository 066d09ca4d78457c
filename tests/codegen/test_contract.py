"""`contract`, the micro-kernel: one register tile of sums of products."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitdnn.codegen.contract import accumulate, contract, fewest_loops
from jitdnn.codegen.dots import Dot
from jitdnn.codegen.elements import Word
from jitdnn.codegen.index import symbol
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tiling import tiles
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.data_types import data_type
from tests.codegen.harness import TARGET, blank, numbers, run, view_of

F32 = data_type.f32


@pytest.mark.parametrize("depth", [0, 1, 4, 7])
def test_outer_products_have_their_lanes_along_a_kept_axis(depth):
    a, b, c = numbers(3, 7), numbers(7, 13), blank(3, 13)
    factors = view_of("a", a, "m k", k=symbol("depth")), view_of("b", b, "k n", k=symbol("depth"))

    def emit(k):
        tile = contract(k, factors, over=["k"], lanes="n", dtype=F32, unroll=4)
        tile.store(view_of("c", c, "m n"))

    run(emit, depth=depth, a=a, b=b, c=c)
    assert_array_equal(c, a[:, :depth] @ b[:depth])


@pytest.mark.parametrize("depth", [3, 8, 45, symbol("depth")], ids=str)
def test_dot_products_have_their_lanes_along_the_summed_axis(depth):
    length = depth if isinstance(depth, int) else 45
    a, b, c = numbers(2, 48), numbers(3, 48), blank(2, 3)
    a[:, length:] = b[:, length:] = np.nan  # Lanes past the end must not reach the sums.
    factors = view_of("a", a, "m k", k=depth), view_of("b", b, "n k", k=depth)

    def emit(k):
        contract(k, factors, over=["k"], lanes="k", dtype=F32).store(view_of("c", c, "m n"))

    run(emit, depth=length, a=a, b=b, c=c)
    assert_array_equal(c, a[:, :length] @ b[:, :length].T)


def test_a_dot_product_ignores_what_follows_it_in_scratch():
    x, total = numbers(16), blank(1)
    copy = scratch("copy", F32, {"k": 16})

    def emit(k):
        sweep(k, copy, view_of("x", x, "k"))
        part = copy.resized({"k": 11})
        contract(k, [part, part], ["k"], "k", F32).store(view_of("total", total, "one"))

    run(emit, x=x, total=total)
    assert total[0] == x[:11] @ x[:11]


@pytest.mark.parametrize("lanes", ["row", "column"])
def test_one_factor_is_simply_summed(lanes):
    x, y = numbers(5, 43), blank(5)
    source, result = view_of("x", x, "row column"), view_of("y", y, "row")
    run(lambda k: contract(k, [source], ["column"], lanes, F32).store(result), x=x, y=y)
    assert_array_equal(y, x.sum(axis=1))


def test_a_convolution_is_a_contraction_over_overlapping_axes():
    x, w, y = numbers(9, 2), numbers(3, 2, 11), blank(4, 11)
    # Tap t of output pixel p reads input pixel 2 * p + t.
    windows = view_of("x", x[::2][:4], "pixel input").with_axes(tap=Axis(3, 2))
    factors, over = fewest_loops([windows, view_of("w", w, "tap input output")], ["tap", "input"])
    assert over == ["input"]  # Taps and inputs are adjacent in both factors.

    def emit(k):
        contract(k, factors, over, "output", F32).store(view_of("y", y, "pixel output"))

    run(emit, x=x, w=w, y=y)
    assert_array_equal(y, sum(x[tap : tap + 7 : 2] @ w[tap] for tap in range(3)))


def test_narrow_factors_are_widened_to_the_type_of_the_sums():
    a, b = numbers(3, 6, dtype=np.float16), numbers(6, 5, dtype=np.int8)
    c = blank(3, 5, dtype=np.float64)
    factors = view_of("a", a, "m k"), view_of("b", b, "k n")

    def emit(k):
        contract(k, factors, ["k"], "n", data_type.f64).store(view_of("c", c, "m n"))

    run(emit, a=a, b=b, c=c)
    assert_array_equal(c, a.astype(float) @ b)


def test_words_are_multiplied_by_the_targets_dot_product():
    # Four neighbouring terms of 8 bits are one element, so a depth of 12 is 3 words.
    a, b = numbers(2, 3, 4, dtype=np.int8).view(np.uint8), numbers(3, 11, 4, dtype=np.int8)
    c = blank(2, 11, dtype=np.int32)
    left = View(Buffer("a", Word.u8x4), {"m": Axis(2, 3), "k": Axis(3, 1)})
    right = View(Buffer("b", Word.s8x4), {"k": Axis(3, 11), "n": Axis(11, 1)})

    def emit(k):
        contract(k, [left, right], ["k"], "n", data_type.s32).store(view_of("c", c, "m n"))

    run(emit, replace(TARGET, dots=(Dot(Word.u8x4, Word.s8x4),)), a=a, b=b, c=c)
    assert_array_equal(c, np.einsum("mkp,knp->mn", a.astype(int), b))


def test_accumulate_adds_up_k_blocks():
    a, b, c = numbers(3, 10), numbers(10, 13), blank(3, 13)

    def emit(k):
        for block in k.blocks("k", tiles(10, 1).in_runs(4)):
            factors = view_of("a", a, "m k").at(k=block), view_of("b", b, "k n").at(k=block)
            tile = contract(k, factors, ["k"], "n", F32)
            accumulate(tile, view_of("c", c, "m n"), continues=block.start > 0)

    run(emit, a=a, b=b, c=c)
    assert_array_equal(c, a @ b)
