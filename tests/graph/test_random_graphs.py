"""Seeded random graphs: fused against unfused and against NumPy in float64, with gradients."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import jitdnn
from jitdnn import ops
from jitdnn.graph import passes
from tests.check import threads

SIZES = 1, 2, 3, 5, 8, 17
RULES = []


def _softmax(x, dim):
    powers = np.exp(x - x.max(dim, keepdims=True))
    return powers / powers.sum(dim, keepdims=True)


def _layer_norm(x, _, weight):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight


def _batch_norm(x, *by_channel):
    mean, variance, weight = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in by_channel)
    return (x - mean) / np.sqrt(variance + 1e-5) * weight


def _conv(x, weight, padding):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding)])
    return np.einsum("nilk,oik->nol", sliding_window_view(padded, weight.shape[2], 2), weight)


def _attention(q, k, v, is_causal):
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    seen = np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal)
    return _softmax(np.where(seen, scores, -np.inf), -1) @ v


# What stands in for `ops` in the reference.
PLAIN = SimpleNamespace(
    linear=lambda x, weight, bias: x @ weight.T + bias,
    conv=_conv,
    relu=lambda x: np.maximum(x, 0),
    silu=lambda x: x / (1 + np.exp(-x)),
    softmax=_softmax,
    layer_norm=_layer_norm,
    batch_norm=_batch_norm,
    scaled_dot_product_attention=_attention,
)


class Chooser:
    """Makes the same choices each time that a graph's function runs, in either type."""

    def __init__(self, seed, functions, values):
        self.rng, self.ops, self.values = np.random.default_rng(seed), functions, list(values)

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def constant(self, *shape):
        return self.rng.standard_normal(shape, np.float32).astype(self.values[0].dtype)

    def like(self, x):
        """An earlier value that broadcasts to x, or a constant that does."""
        pairs = ((each, zip(each.shape, x.shape, strict=False)) for each in self.values)
        fitting = [v for v, dims in pairs if v.ndim == x.ndim and all(a in (1, b) for a, b in dims)]
        return self.one(*fitting, self.constant(*(self.one(1, n) for n in x.shape)))

    def weights(self, *shape):
        """Constant ones, or ones that depend on an argument."""
        weights = self.constant(*shape) / float(np.prod(shape[1:]) ** 0.5)
        return self.one(weights, weights * np.tanh(self.values[1].reshape(-1)[0] + 2))


class SymbolicChooser(Chooser):
    """Its constants are computed from their sizes, so that those can stay symbols."""

    def constant(self, *shape):
        like = self.values[0]
        angles = like.dtype.type(self.rng.random())
        for size in shape:
            steps = np.arange(size, like=like).astype(like.dtype)
            angles = angles[..., None] + steps * float(self.rng.integers(1, 64) / 16)
        return np.sin(angles)


def rule(function):
    RULES.append(function)
    return function


@rule
def activation(c, x):
    return c.one(np.tanh, np.sin, c.ops.relu, c.ops.silu, lambda a: 1 / (1 + a**2))(x)


@rule
def arithmetic(c, x):
    return c.one(np.add, np.subtract, np.multiply, lambda a, b: a / (2 + b * b))(x, c.like(x))


@rule
def choice(c, x):
    return np.where(c.constant(*x.shape) > 0, x, 0.5 * c.like(x))


@rule
def reduction(c, x):
    reduced = c.one(np.sum, np.mean, np.max, np.var)(x, axis=c.axis(x), keepdims=True)
    return c.one(reduced, x - reduced)


@rule
def transposition(c, x):
    return x.swapaxes(c.axis(x), c.axis(x))


@rule
def reshaping(c, x):
    return x.reshape(c.one(x.shape[::-1], (x.shape[0], -1), (1, -1, x.shape[-1])))


@rule
def slicing(c, x):
    axis = c.axis(x)
    part = c.one(slice(None, None, -1), slice(None, None, 2), slice(x.shape[axis] // 2, None))
    return x[(slice(None),) * axis + (part,)]


@rule
def joining(c, x):
    return np.concatenate([x, np.broadcast_to(c.like(x), x.shape)], axis=c.axis(x))


@rule
def padding(c, x):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, c.one(0, 1))])


@rule
def lookup(c, x):
    axis = c.axis(x)
    return np.take(x, c.rng.integers(-x.shape[axis], x.shape[axis], 4), axis=axis)


@rule
def running_sum(c, x):
    return np.cumsum(x, axis=c.axis(x)) / 4


@rule
def linear(c, x):
    outputs = c.one(*SIZES)
    weights = c.weights(outputs, x.shape[-1])
    return c.ops.linear(x, weights, c.constant(outputs)) if c.one(0, 1) else x @ weights.T


@rule
def products(c, x):
    return x @ np.broadcast_to(c.like(x), x.shape).swapaxes(-1, -2) / x.shape[-1]


@rule
def convolving(c, x):
    x = x.reshape(x.shape[0], -1, x.shape[-1])
    return c.ops.conv(x, c.weights(c.one(*SIZES), x.shape[1], 3), padding=1)


@rule
def normalizing(c, x):
    kind, channels = c.one("softmax", "layer", "batch"), x.shape[1]
    if kind == "softmax":
        return c.ops.softmax(x, c.axis(x))
    if kind == "layer" and x.shape[-1] > 4:  # Shorter rows magnify rounding errors.
        return c.ops.layer_norm(x, x.shape[-1], c.constant(x.shape[-1]))
    mean, spread, weight = c.constant(3, channels)
    return c.ops.batch_norm(x, mean, 1 + spread**2, weight)


@rule
def attending(c, x):
    k = np.broadcast_to(c.like(x), x.shape)
    functions = c.one(c.ops, PLAIN)  # The second is spelled out.
    return functions.scaled_dot_product_attention(x, k, x, is_causal=c.one(False, True))


def random_function(seed, functions, steps=8, chooser=Chooser):
    """It gives a number that depends on its last value and an earlier one, and those values."""

    def function(x, y):
        c = chooser(seed, functions, [x, y])
        for _ in range(steps):
            source = c.values[-1] if c.rng.random() < 0.75 else c.one(*c.values)
            c.values.append(c.one(*RULES)(c, source))
        results = c.values[-1], c.one(*c.values)
        return sum((each * c.constant(*each.shape)).sum() for each in results), results

    return function


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 2e-4 * max(1, np.abs(expected).max())


def check_graph(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice(SIZES, 3)
    x = rng.standard_normal(shape, np.float32).transpose(rng.permutation(3))
    y = rng.standard_normal([rng.choice([1, n]) for n in x.shape], np.float32)
    exact, reference = [x.astype(float), y.astype(float)], random_function(seed, PLAIN)
    both = jitdnn.value_and_grad(random_function(seed, ops), argnums=(0, 1), has_aux=True)

    def flat(x, y):
        (_, results), gradients = both(x, y)
        return *results, *gradients

    fused = jitdnn.jit(flat)(x, y)
    for found, expected in zip(fused, reference(*exact)[1], strict=False):
        assert_close(found, expected)

    directions, step = [rng.standard_normal(each.shape) for each in exact], 1e-6
    high, low = (
        reference(*(at + distance * along for at, along in zip(exact, directions, strict=True)))[0]
        for distance in (step, -step)
    )
    terms = [dx * along for dx, along in zip(fused[2:], directions, strict=True)]
    scale = sum(np.linalg.norm(each) for each in terms)
    assert abs(sum(map(np.sum, terms)) - (high - low) / (2 * step)) <= 1e-3 * max(1, scale)

    with mock.patch.object(passes, "PASSES", ()):
        for found, expected in zip(fused, jitdnn.jit(flat)(x, y), strict=True):
            assert_close(found, expected)
    with threads(3):
        for found, expected in zip(jitdnn.jit(flat)(x, y), fused, strict=True):
            assert_array_equal(found, expected)

    # With no gradient to keep values for, more is fused and folded.
    forward = jitdnn.jit(lambda x, y: random_function(seed, ops)(x, y)[1])
    for found, expected in zip(forward(x, y), reference(*exact)[1], strict=True):
        assert_close(found, expected)


def check_varying_sizes(seed):
    """One jitted function meets sizes that grow, shrink to 1, and become equal or cease to be."""
    rng = np.random.default_rng(seed)
    shape, is_broadcast = rng.choice(SIZES, 3), rng.random(3) < 0.3
    function = random_function(seed, ops, steps=5, chooser=SymbolicChooser)
    both = jitdnn.value_and_grad(function, argnums=(0, 1), has_aux=True)
    reference = random_function(seed, PLAIN, steps=5, chooser=SymbolicChooser)
    fast, axes = jitdnn.jit(both), rng.choice(3, 2)
    for _ in range(5):
        shape[rng.choice(axes)] = rng.integers(1, 10)
        x = rng.standard_normal(shape, np.float32)
        y = rng.standard_normal(np.where(is_broadcast, 1, shape), np.float32)
        (_, results), gradients = fast(x, y)
        expected = *reference(x.astype(float), y.astype(float))[1], *both(x, y)[1]
        for pair in zip((*results, *gradients), expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("first", range(2))
def test_random_graphs_with_varying_sizes(first, stress):
    for seed in range(first, 100 if stress else 2, 2):
        check_varying_sizes(seed)


@pytest.mark.parametrize("first", range(6))
def test_random_graphs(first, stress):
    for seed in range(first, 300 if stress else 6, 6):
        check_graph(seed)
