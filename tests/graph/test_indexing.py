"""Indexing and data movement on traced arrays, against NumPy."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import ops
from tests.graph.movement import as_list, check, check_movement, kinds, random, with_gradient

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


FILTERS = random(16, 16, 3, 3) / 9
PRODUCERS = {
    "direct": lambda x: ops.conv(x, FILTERS, padding=1, algorithm="direct"),
    "winograd": lambda x: ops.conv(x, FILTERS, padding=1, algorithm="winograd", epilogue="relu"),
    "pointwise": lambda x: ops.conv(x, FILTERS[..., :1, :1]),
    "depthwise": lambda x: ops.conv(x, FILTERS[:, :1], padding=1, groups=16),
    "transposed": lambda x: ops.conv_transpose(x, FILTERS, padding=1),
    "pooling": lambda x: ops.avg_pool(x, 3, 1, 1),
    "resampling": lambda x: ops.interpolate(x[..., ::2, ::2], scale_factor=2),
    "softmax": lambda x: ops.softmax(x, 1),
    "norm": lambda x: ops.group_norm(x, 4),
    "local response": lambda x: ops.local_response_norm(x, 3),
    "product": lambda x: ops.matmul(x, x.mT),
    "attention": lambda x: ops.scaled_dot_product_attention(x, x, x),
    "cumsum": lambda x: np.cumsum(x, 2),
    "gather": lambda x: x[:, np.arange(16) // 2],
    "scatter": lambda x: ops.vjp(lambda y: y[:, np.arange(16) // 2], x)[1](x)[0],
}


def test_each_kind_of_kernel_can_write_a_part_of_a_concatenation(stress):
    first, last = random(2, 16, 8, 8), random(2, 8, 8, 16).transpose(0, 3, 1, 2)
    cases = product(PRODUCERS.values(), (1, 3), (first, last))
    for producer, axis, x in cases if stress else [(PRODUCERS["scatter"], 3, first)]:

        def f(x, producer=producer, axis=axis):
            return ops.relu(np.concatenate([producer(x), x], axis))

        assert_allclose(jitdnn.jit(f)(x), f(x), rtol=1e-3, atol=1e-3)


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


REARRANGED = {
    **{
        f"pad {mode}": lambda x, mode=mode: np.pad(x, ((0, 2), (3, 1)), mode)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "pad round and round": lambda x: [np.pad(x, (9, 1), mode) for mode in ("symmetric", "wrap")],
    "pad an axis of 1": lambda x: np.pad(x[:1], 2, "reflect"),
    "pad nothing": lambda x: (np.pad(x, 0), np.pad(x[:0], 1)),
    "tile": lambda x: (np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(x, (0, 1))),
    "repeat": lambda x: (np.repeat(x, 2), x.repeat(3, 0), np.repeat(x, [1, 0, 2, 3], 0)),
    "roll": lambda x: (np.roll(x, 3), np.roll(x, (-1, 12), (0, 1)), np.roll(x, 4, (0, -1))),
    "triangles": lambda x: (np.tril(x), np.triu(x, 2), np.tril(x[0], -1), np.triu(x[None].mT)),
}


@pytest.mark.parametrize("name", REARRANGED)
def test_rearranging_agrees_with_numpy(name):
    check_movement(REARRANGED[name], random(4, 5))


def test_padding_takes_values_for_each_end_and_traced_ones():
    check(lambda x: np.pad(x, 1, constant_values=((1, 2), (x[0, 0], -np.inf))), random(2, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint64, bool])
def test_argmax_and_argmin_take_the_first_of_ties(dtype):
    x = np.random.default_rng(0).integers(-2, 3, (5, 37)).astype(dtype)
    if np.dtype(dtype).itemsize == 8:
        x[2:] += 2**62
    check(lambda x: (x.argmax(), np.argmin(x, 0), np.argmax(x, -1, keepdims=True)), x)


def test_argmax_and_argmin_take_the_first_nan():
    x = random(6, 20)
    x[0, [3, 17]], x[1, 19], x[1, 2], x[2], x[3], x[4] = (
        np.nan,
        np.nan,
        np.inf,
        -np.inf,
        np.inf,
        np.nan,
    )
    check(lambda x: (x.argmax(1), x.argmin(1), x[:, :1].argmax(1), x[0, 0].argmax()), x)
    with pytest.raises(ValueError, match="empty"):
        jitdnn.jit(np.argmax)(x[:0])


def test_argmax_is_exact_past_the_integers_that_f32_holds():
    x = np.zeros(2**24 + 4, np.float16)
    x[-3:] = 1
    check(np.argmax, x)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_cumsum_and_its_gradient(axis):
    x = random(7, 130, 37)
    dy = random(*np.cumsum(x, axis).shape)
    [y], dx = with_gradient(lambda x: np.cumsum(x, axis))(x, [dy])
    assert_array_equal(y, np.cumsum(x, axis, np.float64).astype(np.float32), strict=True)
    expected = np.flip(np.cumsum(np.flip(dy, axis), axis, np.float64), axis)
    assert_array_equal(dx, expected.astype(np.float32).reshape(x.shape))


def test_cumsum_of_integers_has_numpys_types():
    x = np.array([[2**31 - 1, 2**31 - 1, 3], [1, 0, -5]], np.int32)
    check(lambda x: (x.cumsum(1), (x > 0).cumsum(0), x.cumsum(dtype=np.int32), x[:0].cumsum()), x)


def test_new_arrays_of_a_varying_size_are_right():
    def f(x):
        n = x.shape[0]
        return x[np.arange(n), np.arange(n) % 3], np.arange(2, n), np.tri(n), np.linspace(0, 1, n)

    jitted = jitdnn.jit(f)
    for size in 4, 6, 7, 6:
        check(f, random(size, 3), jitted=jitted)


def test_new_arrays_like_a_traced_one_need_no_trace_for_each_size():
    traces = []

    def f(x):
        traces.append(type(x))
        n = x.shape[0]
        counts = np.arange(n, like=x), np.arange(2 * n, 1, -3, dtype=np.float32, like=x)
        filled = np.ones((n, 2), like=x), np.full(n, 7, like=x), np.zeros_like(x, bool, shape=n)
        return *counts, *filled, np.tril(x), np.roll(np.pad(x, 1, "reflect"), 2, 0), x.argmax(0)

    jitted = jitdnn.jit(f)
    for size in 5, 6, 7, 8:
        check(f, random(size, 3), jitted=jitted)
    assert len(traces) - traces.count(np.ndarray) == 2


def test_a_pullback_outside_jit_may_need_zeros_of_its_own():
    x = random(4, 3)
    (dx,) = ops.vjp(lambda x: x[1:3], x)[1](x[:2])
    assert_array_equal(dx, np.pad(x[:2], ((1, 1), (0, 0))))
