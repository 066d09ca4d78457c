"""Reductions of traced arrays, against NumPy."""

import math

import numpy as np
import pytest

import jitdnn
from tests.graph.against_numpy import BF16, assert_same, check, check_gradients, normal

NAMES = "sum", "mean", "max", "min", "prod", "var", "std", "any", "all"


def test_each_reduction_along_each_set_of_axes(stress):
    choices = None, 0, -1, 1, (0, 2), (1, 2), ()
    expressions = [
        f"np.{name}(x, {axis}, keepdims={bool(place % 2)})"
        for number, name in enumerate(NAMES)
        for place, axis in enumerate(choices)
        if stress or (place - number) % 4 == 0
    ]
    x = 1 + normal(3, 5, 37) / 8
    for each in (x, x.astype(float).T, np.maximum(x - 1, 0)[:, :1]) if stress else [x]:
        check(expressions, ulps=32, x=each)


def test_methods_ufuncs_and_keywords():
    check(
        [
            *("np.add.reduce(x)", "np.maximum.reduce(x, None)", "np.logical_or.reduce(x > 1, 1)"),
            *("x.sum(dtype=float)", "x.max(1, initial=1)", "x.var(0, ddof=1)", "x[0, 0].sum()"),
            *("np.linalg.norm(x)", "np.linalg.norm(x, 1, 0)", "np.linalg.norm(x[0], np.inf)"),
            *("np.linalg.vector_norm(x, axis=1, ord=3)", "np.count_nonzero(x > 0, 0)"),
            "np.average(x, 0, x[:, 0] ** 2)",
        ],
        floor=10,
        x=normal(4, 9),
    )


@pytest.mark.parametrize("dtype", ["i8", "u1", "u8", "?", "i1", "i4", "u4"])
def test_integers_are_exact_and_wrap_around(dtype, stress):
    x = np.random.default_rng(0).integers(-(2**63), 2**63, (5, 41)).astype(dtype)
    x = x if x.dtype != np.bool_ else normal(5, 41) > -1.5
    expressions = [
        "x.sum(1)",
        "x.max(1)",
        "x.min(0)",
        "x.prod(0)",
        "x.mean()",
        "x.sum(dtype=x.dtype)",
    ]
    check(expressions if stress or dtype == "i8" else expressions[:2], ulps=64, x=x)


def test_nan_and_infinities():
    x = np.tile(normal(41), (6, 1))
    x[1, 40], x[2, 0], x[3, 3], x[4], x[5, :2] = np.nan, np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    check(
        ["x.max(1)", "x.min(1)", "x.max(0)", "x.mean(1)", "x.var(1)", "np.logaddexp.reduce(x, 1)"],
        floor=10,
        x=x,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_axes():
    expressions = [f"np.{name}(x, {axis})" for name in NAMES[:2] + NAMES[4:] for axis in (0, 1)]
    check([*expressions, "x.max(1)", "x.max(0, initial=2)", "np.linalg.norm(x)"], x=normal(0, 3))


def test_long_sums_are_accurate():
    x = 1000 + normal(1 << 20)
    exact = x.astype(float)
    found = jitdnn.jit(lambda x: [x.sum(), x.reshape(-1, 4).mean(0), x.var(), x.max()])(x)
    wanted = exact.sum(), exact.reshape(-1, 4).mean(0), exact.var(), exact.max()
    for actual, expected in zip(found, wanted, strict=True):
        assert_same(actual, np.asarray(expected, np.float32), ulps=4)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_narrow_floats_are_summed_in_a_wider_type(dtype):
    assert_same(jitdnn.jit(np.mean)(np.full(100_000, 3, dtype)), np.array(3, dtype), ulps=0)


def test_one_graph_serves_sizes_that_vary():
    traces = []

    def function(x):
        traces.append(x)
        return x.mean(0) + x.std(0, ddof=1)

    jitted = jitdnn.jit(jitdnn.value_and_grad(lambda x: function(x).sum()))
    for rows in 5, 6, 7, 8:
        x = normal(rows, 3)
        value, gradient = jitted(x)
        assert math.isclose(value, (x.mean(0) + x.std(0, ddof=1)).sum(), rel_tol=1e-5)
        assert_same(gradient, 1 / rows + (x - x.mean(0)) / x.std(0, ddof=1) / (rows - 1), floor=4)
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2 is out of bounds"),
        (lambda x: x.sum((0, 0)), ValueError, "repeated axis"),
        (lambda x: x[:0].max(), ValueError, "max of no elements"),
        (lambda x: x.mean(where=x > 0), jitdnn.UnimplementedError, "numpy.mean with where"),
        (lambda x: x.sum(out=np.zeros(())), jitdnn.UnimplementedError, "numpy.sum with out"),
        (lambda x: np.linalg.norm(x, 2), jitdnn.UnimplementedError, "matrix norm of order 2"),
    ],
)
def test_refusals_name_their_cause(function, error, message):
    with pytest.raises(error, match=message):
        jitdnn.jit(function)(normal(2, 3))


def test_gradients_agree_with_differences(stress):
    x, y = normal(3, 4, dtype=float), normal(3, 1, dtype=float, seed=1)
    zeros = x * [[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 1, 1]]
    expressions = [
        "(x + y).mean(0) + np.logaddexp.reduce(x) * x.min()",
        "x.std(1) + np.linalg.norm(x * y)",
    ]
    check_gradients([*expressions, "z.prod(1)"], x=x, y=y, z=zeros)
    check_gradients(["z.prod(1)", *(expressions if stress else [])], order=2, x=x, y=y, z=zeros)


def test_ties_share_the_gradient():
    x = np.array([[1, 3, 3, 3], [2, 0, 1, 2]], np.float32)
    expected = np.array([[0, 1 / 3, 1 / 3, 1 / 3], [0.5, 0, 0, 0.5]], np.float32)
    assert_same(jitdnn.grad(lambda x: x.max(1).sum())(x), expected)
