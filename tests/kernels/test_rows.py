"""Formulas with sums and maxima, as an operator would write them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from jitdnn import ops
from jitdnn.codegen.view import coordinate
from jitdnn.core import traced_math as m
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.operators import eager
from jitdnn.operators.operator import Operator

I, J = ["batch"], ["j"]  # noqa: E741


@dataclass(frozen=True)
class Matrix(Operator):
    """Runs a function of a matrix `x` and of the numbers of its columns."""

    function: object
    kind = "test"

    def shapes(self, given):
        return {}

    def layouts(self, tensors, target):
        return tensors

    def plan(self, schedule, tensors):
        x = tensors.view("src", I + J)
        names = [name for name in ("dst", "second", "third") if name in tensors]
        results = {name: tensors.operand(name, I + J) for name in names}

        def by_name(**inputs):
            return dict(zip(names, self.function(**inputs), strict=True))

        plan_rows(schedule, by_name, {"x": x, "column": coordinate("j", x["j"].size)}, results)


def check(function, x, *expected):
    """Compares the results, and gives the number of steps that the kernel has."""
    results = {
        n: np.full(e.shape, 99, x.dtype)
        for n, e in zip(("dst", "second", "third"), expected, strict=False)
    }
    [kernel] = ops.kernels(eager.apply, Matrix(function), {"src": x, **results}, (*results,))
    for found, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=2e-5)
    return len(kernel.kernel.steps)


def matrix(rows, columns, order="C"):
    return np.random.default_rng(0).normal(size=(rows, columns)).astype(np.float32, order=order)


def total(x, axis):
    return x.sum(axis, np.float64, keepdims=True)


@pytest.mark.parametrize("shape", [(5, 131), (1, 7), (9, 1), (1, 1)])
def test_sums_and_maxima_along_the_same_axes_are_one_step(shape):
    def function(x, column):
        top = along.max(x, J)
        return (x - top) * along.sum(x * top, J), top, along.mean(x, J)

    x = matrix(*shape)
    top = x.max(1, keepdims=True)
    assert check(function, x, (x - top) * total(x * top, 1), top, total(x, 1) / shape[1]) == 1


@pytest.mark.parametrize("order", "CF")
def test_sums_along_other_axes_are_found_first(order):
    def function(x, column):
        rows = along.sum(x, J)
        return x + rows - along.sum(x * m.tanh(rows), I), along.sum(x * x, I + J)

    x = matrix(70, 19, order)
    rows = total(x, 1)
    assert check(function, x, x + rows - total(x * np.tanh(rows), 0), total(x * x, None)) > 1


@pytest.mark.parametrize(("shape", "axis"), [((3000, 20), 0), ((1, 50_000), 1)])
def test_rows_that_make_poor_tasks_are_measured_in_parts(shape, axis):
    x = matrix(*shape) + 1000
    moments = [f(axis, np.float64, keepdims=True) for f in (x.mean, x.var)]
    assert check(lambda x, column: along.moments(x, [I, J][axis]), x, *moments) == 3


def test_sums_across_rows_are_tallied_on_the_way_and_then_pooled():
    def function(x, column):
        centred = x - along.mean(x, J)
        return centred, along.sum(centred * x, I), along.sum(x, I)

    x = matrix(131, 37)
    centred = x - total(x, 1) / 37
    assert check(function, x, centred, total(centred * x, 0), total(x, 0)) == 2


def test_an_elementwise_result_shares_the_pass_of_a_sum():
    x = matrix(5, 131)
    assert check(lambda x, column: (x * 2, along.sum(x, J)), x, x * 2, total(x, 1)) == 1


def test_a_costly_value_with_fewer_axes_is_computed_once():
    x = matrix(4, 37)
    assert check(lambda x, column: [x * m.sqrt(column)], x, x * np.sqrt(np.arange(37))) == 2


def test_coordinates_and_conditions_are_values():
    def function(x, column):
        is_top = x == along.max(x, J)
        return is_top, along.sum(is_top * column, J)

    x = matrix(6, 150)
    check(function, x, x == x.max(1, keepdims=True), x.argmax(1, keepdims=True))


def test_casts_round_as_a_store_would():
    x = matrix(3, 40) * 100
    rounded = x.astype(ml_dtypes.bfloat16).astype(float), np.clip(np.rint(x), -128, 127)
    check(lambda x, column: [m.cast(x, data_type.bf16), m.cast(x, data_type.s8)], x, *rounded)


def test_an_empty_sum_is_zero():
    check(lambda x, column: [along.sum(x, I) + column], matrix(0, 5), np.arange(5.0)[None])


def test_rare_moments_are_found_where_their_condition_holds():
    def function(x, column):
        is_large = along.max(x, J) > 100
        return [m.where(is_large, along.moments(x, J, only_if=is_large)[0], -1)]

    x = matrix(4, 33)
    x[2] += 200
    check(function, x, np.where(np.arange(4)[:, None] == 2, total(x, 1) / 33, -1))


def random_function(rng):
    """A few results of random steps, for traced values or for NumPy's float64."""
    steps = [
        (
            rng.choice(["+", "*", "tanh", "where", "sum", "max", "variance"]),
            *rng.integers(99, size=3),
        )
        for _ in range(rng.integers(2, 8))
    ]

    def function(x, column):
        is_numpy, values = isinstance(x, np.ndarray), [x, column / 50, x]
        for kind, first, second, which in steps:
            a, b = values[-1 - first % 2], values[second % len(values)]
            axes, dims = [(I, 0), (J, 1), (I + J, None)][which % 3]
            if kind in ("+", "*"):
                values.append(a + b if kind == "+" else a * b)
            elif kind in ("tanh", "where"):
                library = np if is_numpy else m
                values.append(library.tanh(a) if kind == "tanh" else library.where(x > 0, a, b))
            elif is_numpy:
                reduce = {"sum": np.mean, "max": np.max, "variance": np.var}[kind]
                values.append(reduce(np.broadcast_to(a, x.shape), dims, keepdims=True))
            elif kind == "variance":
                values.append(along.moments(a, axes)[1])
            else:
                values.append(along.mean(a, axes) if kind == "sum" else along.max(a, axes))
        return values[:-4:-1]

    return function


def test_random_formulas(stress):
    for seed in range(300 if stress else 8):
        rng = np.random.default_rng(seed)
        x = matrix(*rng.choice([1, 3, 70], 2), rng.choice(["C", "F"]))
        function = random_function(rng)
        check(function, x, *function(x.astype(float), np.arange(x.shape[1])[None] * 1.0))
