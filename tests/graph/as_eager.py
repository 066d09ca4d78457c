"""Compares a compiled function with the same one run by NumPy and the ops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitdnn


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=list(table))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def kernels_in(graph):
    """What each equation that is no view is called, with any that were fused into it."""
    views = {"reshape", "transpose", "broadcast", "slice"}
    return [" ".join(each.names) for each in graph.equations if each.names[0] not in views]


def check(function, *args, tolerance=2e-5):
    """Requires eager's values, shapes and types, and gives `kernels_in` the graph."""
    compiled = jitdnn.jit(function)
    with np.errstate(all="ignore"):
        expected = function(*args)
    found = compiled(*args)
    pairs = zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
    for own, other in pairs:
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        assert_allclose(own.astype(float), other.astype(float), tolerance, tolerance)
    return kernels_in(compiled.graph(*args))


def check_gradient(function, *args):
    """Requires the slope that differences give in float64, and gives `kernels_in` the graph."""
    weights = normal(*function(*args).shape, seed=1)

    def loss(*own):
        return (function(*own) * weights).sum()

    compiled = jitdnn.jit(jitdnn.grad(loss, range(len(args))))
    wide = [each.astype(float) for each in args]
    for number, gradient in enumerate(compiled(*args)):
        step = 1e-6 * normal(*gradient.shape, seed=2, dtype=float)
        ends = [loss(*wide[:number], wide[number] + s, *wide[number + 1 :]) for s in (step, -step)]
        size = np.abs(gradient * step).sum()
        assert_allclose((gradient * step).sum(), (ends[0] - ends[1]) / 2, 0, 1e-5 * size + 1e-13)
    return kernels_in(compiled.graph(*args))
