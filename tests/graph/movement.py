"""Checks for functions that only move elements."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import ops


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def check(f, *args, jitted=None):
    found, expected = as_list((jitted or jitdnn.jit(f))(*args)), as_list(f(*args))
    for own, other in zip(found, expected, strict=True):
        assert_array_equal(own, other, strict=True)


def moved_back(f, x, gradients):
    """The gradient of a function that only moves elements: it moves their numbers the same way."""
    numbers = np.arange(1.0, x.size + 1).reshape(x.shape)
    total = np.zeros(x.size + 1)
    for source, gradient in zip(as_list(f(numbers)), gradients, strict=True):
        np.add.at(total, np.asarray(source).astype(int), gradient)
    return total[1:].reshape(x.shape)


def with_gradient(f):
    def both(x, gradients):
        results, pullback = ops.vjp(lambda x: as_list(f(x)), x)
        return results, pullback(gradients)[0]

    return jitdnn.jit(both)


def check_movement(f, x, jitted=None):
    expected = as_list(f(x))
    gradients = [random(*np.shape(each), dtype=x.dtype) for each in expected]
    found, gradient = (jitted or with_gradient(f))(x, gradients)
    for own, other in zip(found, expected, strict=True):
        assert_array_equal(own, other, strict=True)
    assert_allclose(gradient, moved_back(f, x, gradients), atol=1e-5)


def kinds(jitted, *args):
    return [equation.operator.kind for equation in jitted.graph(*args).equations]
