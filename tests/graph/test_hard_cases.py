"""Programs of the kinds that graph compilers get wrong. Eager is the same one without `jit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn import jit, ops
from tests.graph.as_eager import check, normal

IMAGE, FILTERS, BY_CHANNEL = normal(2, 4, 6, 6), normal(4, 4, 3, 3), normal(1, 4, 1, 1)
ROWS, MATRIX = normal(5, 8), normal(8, 8)
Q, K, V = normal(3, 2, 4, 6, 8)


def conv(x):
    return ops.conv(x, FILTERS, padding=1)


def batch_norm(x, seed):
    mean, deviation, weight, bias = normal(4, 4, seed=seed)
    return ops.batch_norm(x, mean, deviation**2 + 0.5, weight, bias)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize("after", [ops.relu, lambda y: batch_norm(y, 0)])
def test_a_fused_value_is_needed_elsewhere(after):
    check(lambda x: (y := conv(x), after(y)), IMAGE)


def test_folding_into_shared_weights():
    check(lambda x: batch_norm(conv(batch_norm(conv(x), 0)), 1), IMAGE, tolerance=1e-4)
    check(lambda x: (batch_norm(conv(x), 0), batch_norm(conv(x), 1)), IMAGE)


def test_a_residual_that_broadcasts():
    check(lambda x, addend: conv(x) + addend, IMAGE, BY_CHANNEL)
    check(lambda x: conv(x) + BY_CHANNEL, IMAGE)
    check(lambda x: conv(x[:1, :, :1, :1]) + x, IMAGE)
    check(lambda x: conv(x[:1, :, :1, :1]) + IMAGE, IMAGE)


def test_a_residual_that_is_read_again():
    def f(x):
        x = ops.relu(x)
        y = conv(x) + x
        return y, y * x

    check(f, IMAGE)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: ops.avg_pool(x, 3, 1, count_include_pad=False),
        lambda x: ops.avg_pool(x, 3, 1, padding=1, count_include_pad=False),
        lambda x: ops.max_pool(x, 3, 1),
    ],
)
def test_zero_padding_counts_as_data(pool):
    check(lambda x: pool(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])), -1 - np.abs(IMAGE))


@pytest.mark.parametrize("scale", [0.7, -0.7, 0.0])
def test_attention_with_another_scale(scale):
    check(lambda q, k, v: softmax(q @ k.mT * scale) @ v, Q, K, V)


@pytest.mark.parametrize(
    "f",
    [
        lambda q, k, v: softmax(q @ k.mT, -2) @ v,
        lambda q, k, v: ops.softmax(q @ k.mT, 1) @ v,
        lambda q, k, v: ops.log_softmax(q @ k.mT, -1) @ v,
        lambda q, k, v: softmax(q @ k.mT).mT @ v,
        lambda q, k, v: (p := softmax(q @ k.mT), p @ v),
        lambda q, k, v: (s := q @ k.mT, softmax(s) @ v),
        lambda q, k, v: softmax(np.tanh(q @ k.mT)) @ v,
        lambda q, k, v: softmax(q @ k.mT * v[..., :6]) @ v,
        lambda q, k, v: softmax(np.where(np.tri(6, dtype=bool), q @ k.mT, -5)) @ v,
    ],
)
def test_what_only_looks_like_attention(f):
    assert "attention" not in check(f, Q, K, V)


def test_masked_rows():
    seen = np.ones((6, 6), bool)
    seen[2] = False
    lowest = np.where(seen, 0, np.finfo(np.float32).min)
    spoiled = Q.copy()
    spoiled[0, 0, 3, 0] = np.nan
    attention = jit(ops.scaled_dot_product_attention)
    assert_array_equal(attention(Q, K, V, seen)[:, :, 2], 0)
    assert_allclose(attention(Q, K, V, lowest)[:, :, 2], V.mean(2), atol=1e-6)
    is_nan = np.isnan(attention(spoiled, K, V, seen))
    assert is_nan[0, 0, 3].all()
    assert is_nan.sum() == V.shape[-1]
    # Spelled out, a hidden row is 0 / 0.
    for added in lowest, np.where(seen, np.float32(0), -np.inf):
        kernels = check(lambda q, k, v, mask: softmax(q @ k.mT + mask) @ v, spoiled, K, V, added)
        assert kernels == ["attention"]


@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3)])
def test_causal_with_unequal_lengths(queries, keys):
    q, (k, v) = normal(queries, 8), normal(2, keys, 8)

    def spelled(q, k, v, offset=0):
        return softmax(np.where(np.tri(queries, keys, offset, bool), q @ k.T, -np.inf)) @ v

    named = jit(lambda *own: ops.scaled_dot_product_attention(*own, is_causal=True, scale=1))
    assert_allclose(named(q, k, v), spelled(q, k, v), atol=1e-5)
    check(spelled, q, k, v)
    check(lambda *own: spelled(*own, keys - queries), q, k, v)


def test_a_copy_that_looks_needless():
    moved_down = jit(lambda x: np.concatenate([x[:1], x[:-1].copy()]))
    x = ROWS.copy()
    x[1:] = jit(lambda x: x[:-1].copy())(x)
    assert_array_equal(x, ROWS[[0, 0, 1, 2, 3]])
    assert_array_equal(moved_down(x), ROWS[[0, 0, 0, 1, 2]])


def test_aliases():
    def f(a, b):
        y = a * b
        return a, y, y.T, y[1:], y

    x = ROWS.copy()
    check(f, x, x)
    results = jit(f)(x, x)
    kept = [each.copy() for each in results]
    jit(f)(x + 1, x)
    for own, other in zip(results, kept, strict=True):
        assert_array_equal(own, other)
    assert_array_equal(x, ROWS)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x + 1).transpose(0, 2, 3, 1),
        lambda x: x.mT * 1,
        lambda x: batch_norm(conv(x), 0),
        lambda x: softmax(x.mT),
        lambda x: softmax(x @ x.mT) @ x,
    ],
)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_strides_of_results(f, is_channels_last):
    x = np.moveaxis(np.moveaxis(IMAGE, 1, 3).copy(), 3, 1) if is_channels_last else IMAGE
    assert jit(f)(x).strides == f(x).strides


def test_sizes_0_and_1():
    def f(x):
        h = x @ MATRIX + 1
        return softmax(h @ x.mT) @ (x @ MATRIX.T), x.sum(1)

    compiled = jit(f)
    for shape in (2, 9, 8), (2, 7, 8), (2, 1, 8), (0, 9, 8):
        for own, other in zip(compiled(normal(*shape)), f(normal(*shape)), strict=True):
            assert_allclose(own, other, 1e-4, 1e-4, strict=True)


def test_integer_division():
    lowest = np.iinfo(np.int64).min
    a, b = np.array([[7, -7, 7, -7, 5, 0, lowest], [2, 2, -2, -2, 0, 0, -1]])
    with np.errstate(all="ignore"):
        assert_array_equal(jit(lambda a, b: (a // b, a % b))(a, b), (a // b, a % b))


def test_long_division_ends_when_a_tile_has_spare_lanes():
    a = np.arange(50, dtype=np.float32).reshape(10, 5)
    f = lambda a, b: (a * (a // b)).sum()  # noqa: E731
    assert jit(f)(a, np.float32(3)) == f(a, np.float32(3))


def test_indices_that_float32_cannot_hold():
    table = np.zeros(2**24 + 4, np.uint8)
    table[-4:] = 1, 2, 3, 4
    assert_array_equal(jit(lambda t, i: t[i + 2**24])(table, np.arange(4)), [1, 2, 3, 4])


def test_a_products_operand_is_computed_once():
    assert check(lambda x: np.tanh(np.exp(x)) @ MATRIX, ROWS) == ["exp tanh", "inner_product"]
    kernels = check(lambda x, i: x[i // 3 % 5] @ MATRIX, ROWS, np.arange(20))
    assert kernels[-1] == "inner_product"


def test_a_product_over_an_empty_axis_is_its_bias_in_every_row():
    a, b, bias = np.ones((2, 3, 0), "f"), np.ones((0, 7), "f"), np.arange(7, dtype="f")
    found = jit(lambda a, b, bias: a @ b + bias)(a, b, bias)
    np.testing.assert_array_equal(found, np.broadcast_to(bias, (2, 3, 7)))
