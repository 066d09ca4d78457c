"""`sweep`, the elementwise loop nest."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitdnn.codegen.index import symbol
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.core.data_types import data_type
from tests.codegen.harness import blank, numbers, run, view_of


@pytest.mark.parametrize(
    "x",
    [
        numbers(3, 19, 21),
        numbers(3, 21, 19).transpose(0, 2, 1),
        numbers(3, 40, 64)[:, 1:39:2, :0:-3],
        numbers(3, 42, 57)[:, ::2, ::3].transpose(0, 2, 1),
        np.broadcast_to(numbers(19, 1), (3, 19, 21)),
        numbers(1, 1, 1),
        numbers(2, 150, 170).transpose(0, 2, 1),
    ],
    ids=[
        "dense",
        "transposed",
        "strided",
        "scattered",
        "broadcast",
        "one element",
        "several tasks",
    ],
)
def test_with_no_function_it_copies_from_any_layout(x):
    y = blank(*x.shape)
    source, result = view_of("x", x, "n c w"), view_of("y", y, "n c w")
    run(lambda k: sweep(k, result, source, phase="copy"), x=x, y=y)
    assert_array_equal(y, x)


def test_it_copies_into_a_blocked_layout_and_leaves_the_padding():
    x, y = numbers(19, 5), blank(3, 5, 8)
    blocked = {"c": Axis(19, 40, blocks=((8, 1),)), "w": Axis(5, 8)}
    result = View(view_of("y", y, "outer w inner").buffer, blocked)
    run(lambda k: sweep(k, result, view_of("x", x, "c w"), phase="reorder"), x=x, y=y)
    assert_array_equal(y.transpose(0, 2, 1).reshape(24, 5), np.vstack([x, blank(5, 5)]))


def test_with_no_input_it_writes_zeros():
    y = blank(4, 13)
    run(lambda k: sweep(k, view_of("y", y[:, :11], "c w"), phase="clear"), y=y)
    assert_array_equal(y, np.hstack([np.zeros((4, 11)), blank(4, 2)]))


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_a_function_of_broadcast_inputs_with_a_run_time_size(batch):
    x, scale, y = numbers(5, 3, 11), numbers(3), blank(5, 3, 11)
    result = view_of("y", y, "n c w", n=symbol("batch"))
    inputs = view_of("x", x, "n c w", n=symbol("batch")), view_of("scale", scale, "c")

    def emit(k):
        sweep(k, result, *inputs, function=lambda x, scale: x * scale + 1, phase="scale")

    run(emit, batch=batch, x=x, scale=scale, y=y)
    assert_array_equal(y[:batch], x[:batch] * scale[:, None] + 1)
    assert (y[batch:] == 99).all()


def test_narrow_types_are_computed_in_f32():
    a, b = numbers(37, dtype=np.int8), numbers(37, dtype=np.float16)
    y = blank(37, dtype=np.uint8)

    def emit(k):
        inputs = view_of("a", a, "i"), view_of("b", b, "i")
        sweep(k, view_of("y", y, "i"), *inputs, function=lambda a, b: a * b * 4.5, phase="product")

    run(emit, a=a, b=b, y=y)
    assert_array_equal(y, np.rint(a * b.astype(float) * 4.5).clip(0, 255))


def test_the_first_input_can_be_summed_over_further_axes():
    x, y = numbers(7, 3, 11), blank(3, 11)
    source, result = view_of("x", x, "part c w"), view_of("y", y, "c w")
    run(lambda k: sweep(k, result, source, over=["part"], phase="sum"), x=x, y=y)
    assert_array_equal(y, x.sum(axis=0))


def test_with_no_phase_it_runs_inside_a_task():
    x, y = numbers(3, 6, 20), blank(3, 6, 11)
    panels = scratch("panels", data_type.f32, {"w": 16, "c": 6}, block=("w", 8), per_worker=True)

    def emit(k):
        for task in k.parallel("images", n=3):
            packed = pack(k, view_of("x", x, "n c w").at(**task, w=Span(2, 11)), panels)
            sweep(k, view_of("y", y, "n c w").at(**task), packed)

    run(emit, x=x, y=y)
    assert_array_equal(y, x[..., 2:13])
