"""Compares jitted expressions with NumPy's results, and gradients with differences."""

import ml_dtypes
import numpy as np

import jitdnn
from jitdnn.core.data_types import is_float

BF16 = np.dtype(ml_dtypes.bfloat16)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def evaluated(expression, arrays):
    return eval(expression, {"np": np, "bf16": BF16, **arrays})


def check(expressions, ulps=4, floor=0.0, **arrays):
    """One jitted function gives them all. Errors count against magnitudes of at least `floor`."""

    def function(arrays):
        return [evaluated(expression, arrays) for expression in expressions]

    with np.errstate(all="ignore"):
        pairs = zip(expressions, jitdnn.jit(function)(arrays), function(arrays), strict=True)
        for expression, actual, expected in pairs:
            assert_same(actual, np.asarray(expected), ulps, floor, expression)


def assert_same(actual, expected, ulps=4, floor=0.0, subject=""):
    subject = f"{subject} in {expected.dtype}"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), subject
    if not is_float(expected.dtype):
        np.testing.assert_array_equal(actual, expected, subject)
        return
    limits = ml_dtypes.finfo(expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    error = ulps * float(limits.eps)
    np.testing.assert_allclose(
        actual, expected, error, error * max(floor, float(limits.tiny)), err_msg=subject
    )
    if not floor:
        zeros = (expected == 0) & (actual == 0)
        np.testing.assert_array_equal(
            np.signbit(actual[zeros]), np.signbit(expected[zeros]), subject
        )


def check_gradients(expressions, order=1, **arrays):
    """For float64 arrays. Each expression is weighted at random and summed."""
    for expression in expressions:
        used = {
            name: arrays[name]
            for name in compile(expression, "", "eval").co_names
            if name in arrays
        }
        weights = normal(*np.shape(evaluated(expression, used)), dtype=np.float64, seed=9)

        def function(arrays, expression=expression, weights=weights):
            return np.sum(evaluated(expression, arrays) * weights)

        for _ in range(order - 1):
            function = _slope_of(function, used)
        found = jitdnn.jit(jitdnn.grad(function))(used)
        run = jitdnn.jit(function) if order > 1 else function
        for name, array in used.items():
            expected = np.zeros_like(array)
            for place in np.ndindex(array.shape):
                step = np.zeros_like(array)
                step[place] = 1e-6
                ends = (run({**used, name: np.asarray(array + sign * step)}) for sign in (1, -1))
                expected[place] = (next(ends) - next(ends)) / 2e-6
            assert found[name].shape == array.shape
            np.testing.assert_allclose(
                found[name], expected, 1e-5, 1e-6, err_msg=f"{expression}: {name}"
            )


def _slope_of(function, arrays):
    """Along a random direction."""
    direction = {name: normal(*x.shape, dtype=x.dtype, seed=5) for name, x in arrays.items()}

    def slope(arrays):
        gradients = jitdnn.grad(function)(arrays)
        return sum(np.sum(gradients[name] * direction[name]) for name in arrays)

    return slope
