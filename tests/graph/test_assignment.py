"""`x[key] = y` on traced arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from tests.graph.against_numpy import assert_same, normal

STATEMENTS = [
    "y[0] = 1",
    "y[:] = x[1]",
    "y[1:, ::2] = x[:-1, :3]",
    "y[::-1, -1] = x[:, 0]",
    "y[1:] = y[:-1]",
    "y[1:] += x[:-1]",
    "y[2] = x[None, None, 0]",
    "y[2:2] = 7",
    "y[..., None, 1] = [[1], [2], [3], [4]]",
    "y[[0, 3, 0], [1, 2, 1]] = x[0, :3]",
    "y[ids] = x[:2]",
    "y[np.eye(4, 5, dtype=bool)] = x[:, 0]",
    "y[y < 0] = 0",
    "y[x[:, 0] > 0] = x[1]",
    "y[0, 0], y[1, 1] = y[1, 1], y[0, 0]",
    "y = y.sum(0); y[0] = 3",
    "y = y.astype(np.int32); y[0] = x[1] * 10",
    "for t in range(1, 4): y[t] = y[t - 1] * x[t]",
]


def run(statement, x, ids=None):
    names = {"np": np, "x": x, "y": x.copy(), "ids": ids}
    exec(statement, names)
    return names["y"]


def test_it_is_as_in_numpy():
    x, ids = normal(4, 5), np.array([3, -3])
    found = jitdnn.jit(lambda *arrays: [run(each, *arrays) for each in STATEMENTS])(x, ids)
    for statement, own in zip(STATEMENTS, found, strict=True):
        assert_same(own, run(statement, x, ids), subject=statement)


def test_gradients_agree_with_differences():
    x, direction = (normal(4, 5, dtype=np.float64, seed=seed) for seed in (0, 1))
    ids = np.array([3, -3])

    def slopes(x):
        losses = (lambda x, s=s: np.sin(run(s, x, ids)).sum() for s in STATEMENTS)
        return [(jitdnn.grad(loss)(x) * direction).sum() for loss in losses]

    for statement, own in zip(STATEMENTS, jitdnn.jit(slopes)(x), strict=True):
        up, down = (np.sin(run(statement, x + h * direction, ids)).sum() for h in (1e-6, -1e-6))
        assert_allclose(own, (up - down) / 2e-6, 1e-6, 1e-8, err_msg=statement)


def test_an_argument_is_updated_in_place():
    @jitdnn.jit
    def remember(cache, step, row):
        cache[step] = row

    cache, rows = np.zeros((3, 5), np.float32), normal(3, 5)
    for step, row in enumerate(rows):
        remember(cache, step, row)
    assert_array_equal(cache, rows)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        remember(cache, 3, rows[0])
    assert_array_equal(cache, rows)


def test_one_graph_serves_all_lengths():
    shifted = jitdnn.jit(lambda x: run("y[1:] = x[:-1]", x))
    graphs = [str(shifted.graph(normal(length, 3))) for length in (5, 7, 9)]
    assert graphs[1] == graphs[2]
    assert_array_equal(shifted(normal(11, 3)), run("y[1:] = x[:-1]", normal(11, 3)))


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("row = y[0]; y[0] = 1; y = row", jitdnn.UnimplementedError, "shares its memory"),
        ("y[0][1] = 1", jitdnn.UnimplementedError, "shares its memory"),
        ("t = y.T; y[0] = 1; y = t + 1", jitdnn.UnimplementedError, "shares its memory"),
        ("np.einsum('ii->i', y[:, :4])[:] = 0", jitdnn.UnimplementedError, "shares its memory"),
        ("x[0][1] = 1", jitdnn.UnimplementedError, "view of an argument"),
        ("y[y > 0] = x[0]", jitdnn.UnimplementedError, "a traced mask"),
        ("y[y[0] > 0] = 1", IndexError, "does not suit"),
        ("y[4] = 1", IndexError, "out of bounds"),
        ("y[0] = x[:, 0]", jitdnn.InvalidArgumentsError, "cannot broadcast"),
        ("np.zeros((4, 5))[0] = x[0]", jitdnn.InvalidArgumentsError, "store in np.zeros"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(statement, error, message):
    with pytest.raises(error, match=message):
        jitdnn.jit(lambda x: run(statement, x))(normal(4, 5))


def decayed_and_stepped(x):
    x *= 0.9
    x -= 1


def stepped_and_cleared(x):
    x -= 1
    x[0] = 0


def cleared_and_stepped(x):
    x[0] = 0
    x -= 1


def with_scaled_rows(x):
    y = x * 2
    for row in y:
        row /= row.sum()
    return y + 1


@pytest.mark.parametrize(
    "f", [decayed_and_stepped, stepped_and_cleared, cleared_and_stepped, with_scaled_rows]
)
def test_an_augmented_assignment_that_would_be_lost_is_refused(f):
    with pytest.raises(jitdnn.UnimplementedError, match="never used"):
        jitdnn.jit(f)(np.ones((2, 3)))


def test_asarray_and_stop_gradient_make_no_copy():
    def cleared(x, alias):
        y = x * 2
        alias(y)[0] = 0
        return y

    compiled = jitdnn.jit(cleared, static_argnums=1)
    assert compiled(np.ones(2), lambda y: np.asarray(y, like=y)).tolist() == [0, 2]
    with pytest.raises(jitdnn.UnimplementedError, match="shares its memory"):
        compiled(np.ones(2), jitdnn.ops.stop_gradient)
