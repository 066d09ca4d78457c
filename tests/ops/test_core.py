"""What all ops share: conversion of arguments, `out=`, the per-shape cache and `vjp`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitdnn
from jitdnn import InvalidArgumentsError, ops
from jitdnn.runtime import plan_revision

# Small integers, so that every product is exact.
X, W, B = (
    np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)
    for seed, shape in enumerate([(3, 4), (4, 4), (4,)])
)
Y = X @ W.T + B


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def reversed_view(array):
    return np.flip(np.flip(array).copy())


def column(array):
    return np.stack([array, array + 1], -1)[..., 0]


def broadcast(array):
    return np.broadcast_to(array[:1], array.shape)


@pytest.mark.parametrize(
    "form", [unaligned, swapped, read_only, reversed_view, column, broadcast, np.asfortranarray]
)
def test_any_array_gives_what_its_contiguous_copy_would(form):
    x, w, b, dy = map(form, (X, W, B, Y))
    y, pullback = ops.vjp(ops.linear, x, w, b)
    expected = x @ w.T + b, dy @ w, dy.T @ x, dy.sum(0)
    for got, right in zip((y, *pullback(dy)), expected, strict=True):
        assert_array_equal(got, right, strict=True)


def test_lists_take_the_type_of_the_arrays_beside_them():
    assert_array_equal(ops.linear(X.tolist(), W, B.astype(int).tolist()), Y, strict=True)
    assert_array_equal(ops.matmul([1, 2], [3, 4]), np.float64(11), strict=True)


def test_dlpack_tensors_are_taken():
    assert_array_equal(ops.linear(jitdnn.memory.from_numpy(X), W, B), Y)


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (X.astype(np.int64), "input has type int64, but must be float32"),
        (X.astype(np.float64), "weight has type float32, but input has float64"),
        (X.astype(np.complex64), "input has type complex64"),
        (np.ma.masked_less(X, 0), "input is a masked array"),
        ([[1, 2], [3]], "input cannot be read as an array"),
        (None, "input is None"),
        ("x", "input is 'x'"),
        (1.0, r"input has shape \(\)"),
    ],
)
def test_bad_input_is_refused_by_name(x, complaint):
    with pytest.raises(InvalidArgumentsError, match=f"^linear: {complaint}"):
        ops.linear(x, W)


@pytest.mark.parametrize("form", [np.copy, unaligned, swapped, reversed_view, column])
def test_out_may_have_any_layout(form):
    out = form(np.full_like(Y, np.nan))
    assert ops.linear(X, W, B, out=out) is out
    assert_array_equal(out, Y)


def test_out_may_overlap_the_inputs():
    x, w = X.copy(), W.copy()
    assert_array_equal(ops.linear(x, W, B, out=x), Y)
    assert_array_equal(ops.linear(X, w, B, out=w[1:]), Y)


@pytest.mark.parametrize(
    ("out", "complaint"),
    [
        (np.zeros((4, 3), np.float32), r"has shape \(4, 3\), but the result has \(3, 4\)"),
        (np.zeros((3, 4)), "has type float64"),
        (read_only(0 * Y), "is read-only"),
        (broadcast(0 * Y), "is a broadcast view"),
        ([0], "is of type list"),
    ],
)
def test_a_bad_out_is_refused_and_left_alone(out, complaint):
    with pytest.raises(InvalidArgumentsError, match=f"linear: out {complaint}"):
        ops.linear(X, W, B, out=out)
    assert not np.any(out)


def test_weights_changed_in_place_are_read_afresh():
    w = W.copy()
    ops.linear(X, w, B)
    w *= 2
    assert_array_equal(ops.linear(X, w, B), X @ w.T + B)


def test_a_shape_is_planned_once_until_a_tuning_record_changes():
    def plan():
        return ops.kernels(ops.linear, X.copy(), W.copy(), B.copy())[0]

    first = plan()
    assert plan() is first
    plan_revision.advance()
    assert plan() is not first


def test_clearing_the_cache_frees_an_ops_primitive():
    ops.linear(X, W, B)
    gc.collect()
    jitdnn.cache_clear()
    for _ in range(3):
        assert_array_equal(ops.linear(X, W, B), Y)
    info = jitdnn.cache_info()
    assert (info.misses, info.size) == (1, 1)


@pytest.mark.parametrize("capacity", [0, 2])
def test_the_capacity_bounds_what_ops_remember(capacity):
    before = jitdnn.cache_info().capacity
    plan_revision.advance()
    jitdnn.set_primitive_cache_capacity(capacity)
    try:
        for rows in range(4):
            assert_array_equal(ops.linear(X[:rows], W, B), Y[:rows])
        assert jitdnn.cache_info().size == capacity
    finally:
        jitdnn.set_primitive_cache_capacity(before)


def test_no_argument_is_kept_alive():
    plan_revision.advance()
    x = X.copy()
    alive = weakref.ref(x)
    ops.linear(x, W, B)
    del x
    assert alive() is None


def test_verbose_mode_reports_a_remembered_shape(capsys):
    ops.linear(X, W, B)
    jitdnn.set_verbose(1)
    try:
        ops.linear(X, W, B)
    finally:
        jitdnn.set_verbose(0)
    assert capsys.readouterr().out.count("exec,cpu,inner_product") == 1


def test_threads_may_share_an_op():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: ops.linear(X * scale, W, B), range(64)))
    assert_array_equal(results, [scale * X @ W.T + B for scale in range(64)])


def test_a_pullback_has_an_entry_for_each_positional_argument():
    assert ops.vjp(ops.linear, X, W, None)[1](Y)[2] is None
    assert len(ops.vjp(ops.linear, X, W, bias=B)[1](Y)) == 2
    dx, dw, db = ops.vjp(ops.linear, X, W, B, wrt=(2,))[1](Y)
    assert (dx, dw) == (None, None)
    assert_array_equal(db, Y.sum(0))
    assert ops.vjp(ops.linear, X, W, wrt=())[1](Y) == (None, None)


def test_a_pullback_can_be_called_again_and_takes_none_as_zero():
    _, pullback = ops.vjp(ops.linear, X, W, B)
    first, zeros, again = pullback(Y), pullback(None), pullback(2 * Y)
    for one, zero, two in zip(first, zeros, again, strict=True):
        assert_array_equal(zero, 0 * one)
        assert_array_equal(two, 2 * one)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ops.vjp(X, W), "expected a function"),
        (lambda: ops.vjp(ops.linear, X, W, wrt=(2,)), "positions from 0 to 1"),
        (lambda: ops.vjp(ops.linear, X, W, wrt=0), "must be a tuple"),
        (lambda: ops.vjp(ops.linear, X, W, out=X), "out overlaps input"),
        (lambda: ops.vjp(ops.linear, X, W, B)[1](W), r"gradient has shape \(4, 4\)"),
        (lambda: ops.vjp(ops.linear, X, W, B)[1](Y.astype(float)), "gradient has type float64"),
    ],
)
def test_vjp_refuses_misuse(call, complaint):
    with pytest.raises(InvalidArgumentsError, match=complaint):
        call()


def test_vjp_reports_a_wrong_call_as_python_would():
    with pytest.raises(TypeError, match=r"linear: .*'stride'"):
        ops.vjp(ops.linear, X, W, stride=2)
