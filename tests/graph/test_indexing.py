"""Indexing and data movement on traced arrays, against NumPy."""

import numpy as np
import pytest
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


BASIC = {
    "integer": lambda x: x[2],
    "element": lambda x: x[-1, 0, np.int64(3)],
    "slices": lambda x: x[1:3, :-1, 2:],
    "steps": lambda x: x[::2, 1::3, ::-1],
    "negative steps": lambda x: x[3:0:-2, -2::-3],
    "beyond the ends": lambda x: x[-9:9, 9:-9:-1, ::100],
    "empty": lambda x: x[3:1],
    "new axes": lambda x: x[None, ..., None, 1],
    "nothing": lambda x: (x[()], x[...]),
    "overlapping": lambda x: (x[1:], x[:-1], x[::-1], x[:, ::2], x[:, 2::2], x),
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2], x[..., ::-2]),
    "rows": lambda x: list(x),
    "split": lambda x: np.split(x, 3, axis=-1) + np.split(x, [1, 3, 2], 1),
    "array_split": lambda x: np.array_split(x, 3, 1) + np.array_split(x, 6),
    "unstack": lambda x: np.unstack(x, axis=1),
    "squeeze": lambda x: (x[:1, :, :1].squeeze(), np.squeeze(x[:1, :1], 1)),
    "expand_dims": lambda x: np.expand_dims(x, (0, -1)),
    "ravel": lambda x: (x.T.ravel(), x.flatten(), x.copy(), np.copy(x[1])),
    "moveaxis": lambda x: np.moveaxis(x, (0, 1), (-1, 0)),
    "flip": lambda x: (np.flip(x), np.flip(x, 1)),
    "concatenate": lambda x: np.concatenate([x, x[:, :2], x[:, :0], x], -2),
    "concatenate flat": lambda x: np.concatenate([x, x[0]], None),
    "stack": lambda x: (np.stack([x[0], x[2]], -1), np.stack([x[0, 0, 0], x[1, 1, 1]])),
    "hstack and vstack": lambda x: (np.hstack([x[0], x[1]]), np.vstack([x[0], x[1, 1]])),
}


@pytest.mark.parametrize("name", BASIC)
def test_slices_and_joins_agree_with_numpy(name):
    check_movement(BASIC[name], random(4, 5, 6))


def test_concatenation_promotes_types_and_takes_constants():
    constant = random(2, 3, dtype=np.float64)
    check(lambda x: np.concatenate([x, constant]), random(4, 3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.split(x, 3, -1),
        lambda x: list(x.reshape(4, 3, 2).swapaxes(0, 1)),
        lambda x: (x[:, ::2], x[:, 1::2]),
    ],
)
def test_the_gradients_of_slices_that_tile_an_array_are_one_concatenation(f):
    x = random(4, 6)
    found = kinds(with_gradient(f), x, as_list(f(x)))
    assert found.count("concat") == 1
    assert "compute" not in found


def test_kernels_write_straight_into_a_concatenation():
    w, filters = random(16, 8), random(8, 8, 3, 3)

    def rows(x):
        inner = np.concatenate([ops.linear(x, w), ops.relu(x)], -1)
        return np.stack([inner, ops.sigmoid(inner)])

    def channels(x):
        x = ops.conv(x, filters, padding=1)
        branches = [x, ops.conv(x, filters, padding=1), ops.max_pool(x, 3, 1, 1)]
        return ops.avg_pool(np.concatenate(branches, 1), 2)

    for f, x, count in (rows, random(2, 5, 8), 3), (channels, random(2, 8, 6, 6), 4):
        jitted = jitdnn.jit(f)
        assert_allclose(jitted(x), f(x), rtol=1e-4, atol=1e-4)
        assert len(jitted.kernels(x)) == count


def test_a_result_may_be_in_several_concatenations_and_an_output_too():
    def f(x):
        y, z = ops.relu(x), ops.relu(x.T)
        return np.concatenate([y, x, y]), np.concatenate([z.T, y], 1), np.stack([y, z.T], -1), z

    check(f, random(3, 20))
    assert "concat(" not in repr(jitdnn.jit(f).profile(random(3, 20)))


def test_one_trace_serves_slices_of_many_sizes():
    traces = []

    def f(x):
        if not isinstance(x, np.ndarray):
            traces.append(x)
        half = x.shape[0] // 2
        return x[1:], x[-1], x[::-2], x[:half], np.concatenate([x, x[half:]])

    jitted = with_gradient(f)
    for size in 6, 8, 12, 10:
        check_movement(f, random(size, 3), jitted)
    assert len(traces) == 2
    for size in 7, 2, 1:
        check_movement(f, random(size, 3), jitted)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x[4], IndexError, "index 4 is out of bounds for axis 0"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[..., 0, ...], IndexError, "single ellipsis"),
        (lambda x: x[::0], ValueError, "step cannot be zero"),
        (lambda x: np.split(x, 3), ValueError, "no 3 equal parts"),
        (lambda x: np.concatenate([x, x[:, 1:]]), ValueError, "must be equal but for axis 0"),
        (lambda x: np.stack([x, x[1:]]), ValueError, "must be equal"),
        (lambda x: x.squeeze(0), ValueError, "not of size 1"),
    ],
)
def test_bad_arguments_are_named(f, error, message):
    with pytest.raises(error, match=message):
        jitdnn.jit(f)(random(4, 5))
