"""Which formulas share a kernel, and that sharing changes no result."""

import numpy as np
import pytest

import jitdnn
from tests.graph.against_numpy import assert_same, normal

X, Y = normal(6, 37), normal(6, 37, seed=1)


def count_kernels(function, *arrays, ulps=0, floor=0.0):
    """It checks the results too, by default to the last bit."""
    jitted = jitdnn.jit(function)
    for actual, expected in zip(jitted(*arrays), function(*arrays), strict=True):
        assert_same(actual, np.asarray(expected), ulps, floor)
    return len(jitted.kernels(*arrays))


def test_conditions_fuse_with_the_floats_around_them():
    def function(x, y, mask):
        return [np.where(mask & ~(x * 2.0 > y), x**2 + y, np.clip(y, -1, 1)) * mask]

    assert count_kernels(function, X, Y, X[0] < Y) == 1


def test_a_constant_number_is_not_read_from_memory():
    graph = jitdnn.jit(lambda x: (x * 2.0 + np.float32(1)) ** 2).graph(X)
    [equation] = graph.equations
    assert [*equation.inputs.values()] == [*graph.inputs]
    assert "power" not in {step[0] for step in equation.operator.formula.steps}


@pytest.mark.parametrize("order", "CF")
def test_an_adam_update_is_one_pass(order):
    def adam(weights, gradient, mean, square, rate):
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient * gradient
        return weights - rate * mean / (np.sqrt(square) + 1e-8), mean, square

    arguments = X, np.asarray(Y, order=order), X * Y, X * X, 0.01
    assert count_kernels(adam, *arguments) == 1
    if order == "C":
        assert len(jitdnn.jit(adam).kernels(*arguments)[0].kernel.steps) == 1


def test_results_of_several_types_and_shapes_share_a_kernel():
    def function(x):
        growth = np.cosh(x)
        total = growth.sum(-1, keepdims=True)
        return growth / total, total, growth > 1.5, growth.astype(np.float16)

    assert count_kernels(function, X, ulps=4) == 1


def test_a_cheap_value_is_computed_again_and_a_costly_one_is_stored():
    def stored(first):
        def function(x):
            shared = first(x)
            return shared.sum(0, keepdims=True), shared.sum(1, keepdims=True)

        count_kernels(function, X, ulps=4, floor=10)
        return sum(value.shape == X.shape for value in jitdnn.jit(function).graph(X).producers())

    assert (stored(lambda x: x * 3 + 1), stored(np.tanh)) == (0, 1)


def test_formulas_do_not_join_round_a_product_between_them():
    def function(x, y):
        first = np.tanh(x)
        return [first * ((first @ y.T) @ y), first + y]

    count_kernels(function, X, Y, ulps=16, floor=100)


def test_a_sum_may_be_broadcast_to_another_length():
    count_kernels(lambda x, y: [x.sum(1, keepdims=True) + y], X, Y[:, :5], ulps=4, floor=10)


def test_every_use_of_a_product_sees_it_rounded():
    def function(x):
        scaled = x * 1e30
        return [(scaled - scaled.max(0)).max(0)]

    count_kernels(function, normal(2000, 8))


@pytest.mark.parametrize("length", [5, 9, 17])
def test_the_lanes_past_a_row_add_no_quotient(length):
    x, y = normal(3, length), normal(length, seed=1)
    count_kernels(lambda x, y: [(x / y).sum(1)], x, y, ulps=4, floor=100)


_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: np.tanh(a),
    lambda a, b: a / (1 + b * b),
    lambda a, b: np.where(a > 0.123, a, b) if a.dtype == b.dtype else a * (b > 0.123),
    lambda a, b: np.maximum(a, b),
    lambda a, b: a.astype(np.float32 if a.dtype == np.float64 else np.float64),
    lambda a, b: a.mean(-1, keepdims=True),
    lambda a, b: a.max(-1)[..., None],
    lambda a, b: np.sqrt(1 + a.var(-1))[..., None],
    lambda a, b: a.mean(0) if a.ndim > 1 else a,
    lambda a, b: a.mean((0, -1), keepdims=True) if a.ndim > 1 else a,
    lambda a, b: a - b.min(),
    lambda a, b: a @ normal(a.shape[-1], a.shape[-1]) / 6,
]


def test_random_formulas_agree_with_numpy(stress):
    for seed in range(300 if stress else 6):
        rng = np.random.default_rng(seed)
        shape = [(3, 5, 37), (2, 1100, 9), (1, 2, 33000), (4, 1, 8)][seed % 4]
        arrays = [normal(*shape), normal(*shape, seed=1), normal(shape[-1], seed=2)]
        if seed % 3 == 0:
            arrays[1] = np.asfortranarray(arrays[1])
        kinds = len(_STEPS) - (shape[-1] > 100)
        steps = [(rng.integers(kinds), *rng.integers(max(0, n - 6), n, 2)) for n in range(3, 15)]
        outputs = [-1, *rng.integers(3, 15, 3)]

        def function(*arrays, steps=steps, outputs=outputs):
            values = [*arrays]
            for kind, a, b in steps:
                values.append(_STEPS[kind](values[a], values[b]))
            return [values[number] for number in outputs]

        for actual, expected in zip(jitdnn.jit(function)(*arrays), function(*arrays), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), seed
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")
