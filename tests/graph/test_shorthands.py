"""Diagonals, and NumPy's functions that stand for a line or two of its others."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitdnn
from tests.graph.against_numpy import check, check_gradients, evaluated, normal

DIAGONALS = [
    "np.diag(m)",
    "np.diag(m, -1)",
    "np.diag(v)",
    "np.diag(v, 2)",
    "np.diag(v, -1)",
    "m.diagonal(5)",
    "np.diagonal(t, 1, 2, 0)",
    "np.trace(m, 1)",
    "np.trace(t, axis1=-1, axis2=1)",
]
OTHERS = [
    "np.atleast_1d(v[0])",
    "np.atleast_2d(v, 1.0)[0]",
    "np.atleast_3d(v)",
    "np.flipud(m) + np.fliplr(m)",
    "np.column_stack([v, m.T])",
    "np.dstack([m, m])",
    "np.append(m, 1.0)",
    "np.append(m, [[1, 2, 3]], 0)",
    "np.stack(np.meshgrid(v, m[:, 0], m))",
    "np.meshgrid(v, m, indexing='ij', sparse=True)[1]",
    "np.diff(m)",
    "np.diff(t, 2, 1, prepend=0, append=t)",
    "np.diff(v, 4)",
    "np.ptp(m, 0, keepdims=True)",
    "np.select([m > 1, m > 0], [2, m], -1.5)",
    "np.subtract.outer(v, m)",
    "np.maximum.outer(v, 0.5)",
    "np.kron(m, v)",
    "np.cross(m, v)",
    "np.cross(m.T, v, axisa=0, axisc=0)",
]


def arrays(dtype):
    shapes = {"v": (3,), "m": (2, 3), "t": (2, 3, 4)}
    return {name: (3 * normal(*shape)).astype(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_they_are_as_in_numpy(dtype):
    check([*DIAGONALS, *OTHERS, "np.diff(m > 0)"], floor=10, **arrays(dtype))


def test_gradients():
    some = ["np.diag(v, 1)", "np.diagonal(t, 1, 2, 0)", "np.diff(m, prepend=0)", "np.cross(m, v)"]
    check_gradients(some, **arrays(np.float64))


@pytest.mark.parametrize(
    ("shape", "value"), [((4, 3), 0), ((3, 5), [1, 2]), ((2, 2, 2), [7, 8, 9])]
)
def test_fill_diagonal(shape, value):
    found, expected = normal(*shape), normal(*shape)
    jitdnn.jit(lambda x: np.fill_diagonal(x, value))(found)
    np.fill_diagonal(expected, value)
    assert_array_equal(found, expected)


def test_one_graph_serves_all_sizes():
    def laplacian(edges):
        edges = edges.copy()
        np.fill_diagonal(edges, 0)
        return np.diag(edges.max(1)) - edges + np.diag(edges, 1).max()

    fast = jitdnn.jit(laplacian)
    graphs = [str(fast.graph(normal(n, n))) for n in (5, 7, 9)]
    assert graphs[1] == graphs[2]
    assert_array_equal(fast(normal(6, 6)), laplacian(normal(6, 6)))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.diag(t)", "one axis or two"),
        ("np.trace(v)", "needs two axes"),
        ("np.fill_diagonal(t, 0)", "more axes of one size"),
        ("np.diff(v, -1)", "must not be negative"),
        ("np.meshgrid(v, indexing='yx')", "must be xy or ij"),
        ("np.select([v > 0], [])", "1 conditions, but 0 choices"),
        ("np.cross(t, t)", "vectors of 3"),
    ],
)
def test_bad_arguments(expression, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        jitdnn.jit(lambda given: evaluated(expression, given))(arrays(np.float32))


def test_the_method_trace_points_to_the_function():
    with pytest.raises(jitdnn.UnimplementedError, match=r"use np\.trace"):
        jitdnn.jit(lambda x: x.trace())(normal(2, 2))
