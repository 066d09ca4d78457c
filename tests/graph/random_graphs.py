"""Seeded random functions that mix what networks mix, for any library with NumPy's names."""

from math import prod
from types import SimpleNamespace

import numpy as np

from jitdnn import ops

SIZES = 1, 2, 3, 4, 5, 8, 16, 17
# A step whose result would have more elements or axes is passed over.
MOST_ELEMENTS, MOST_AXES = 20_000, 6
RULES = []

JITDNN = SimpleNamespace(np=np, ops=ops)


class Chooser:
    """Makes the same choices each time that a function runs at the same sizes.

    `source(number, make)` gives each of its arrays. `make(rng)` draws that array's values.
    """

    def __init__(self, seed, library, source):
        self.rng, self.np, self.ops = np.random.default_rng(seed), library.np, library.ops
        self.values, self._source, self._arrays = [], source, 0

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def array(self, make):
        self._arrays += 1
        return self._source(self._arrays - 1, make)

    def normal(self, *shape):
        return self.array(lambda rng: rng.standard_normal(shape, np.float32))

    def positive(self, *shape):
        return self.array(lambda rng: 0.5 + rng.random(shape, np.float32))

    def weights(self, *shape):
        return self.array(lambda r: r.standard_normal(shape, np.float32) / prod(shape[1:]) ** 0.5)

    def perhaps(self, *shape):
        return self.normal(*shape) if self.one(0, 1) else None

    def indices(self, length, *shape):
        return self.array(lambda rng: rng.integers(length, size=shape))

    def mask(self, *shape):
        """Its first column is true, so that no row is masked whole."""
        return self.array(lambda rng: (rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 0))

    def like(self, x):
        """An earlier value that broadcasts to x, or a new array that does."""
        pairs = ((each, zip(each.shape, x.shape, strict=False)) for each in self.values)
        fitting = [v for v, dims in pairs if v.ndim == x.ndim and all(a in (1, b) for a, b in dims)]
        if fitting and self.one(0, 1, 1):
            return self.one(*fitting)
        return self.normal(*[self.one(1, n) for n in x.shape][self.one(0, self.axis(x)) :])

    def same_shape(self, x):
        return self.np.broadcast_to(self.like(x), x.shape)


def rule(function):
    RULES.append(function)
    return function


def as_image(x):
    """With one, two or three spatial axes."""
    return x if 3 <= x.ndim <= 5 else x.reshape(x.shape[0], 1, -1, x.shape[-1])


def by_channel(x, vector):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def spelled_softmax(c, x, axis):
    powers = c.np.exp(x - c.np.max(x, axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def with_epilogue(c, y):
    """What often follows a layer."""
    if c.one(0, 0, 1):
        y = y * c.like(y) if c.one(0, 1) else y + c.like(y)
    return activation(c, y) if c.one(0, 1) else y


@rule
def activation(c, x):
    names = "relu", "relu", "gelu", "silu", "sigmoid", "elu", "leaky_relu", "hardswish", "softplus"
    return getattr(c.ops, c.one(*names))(x)


@rule
def formula(c, x):
    return c.one(
        c.np.tanh,
        c.np.sin,
        lambda a: a / (1 + c.np.exp(-a)),
        lambda a: 0.5 * a * (1 + c.np.tanh(0.7978845608028654 * (a + 0.044715 * a**3))),
        lambda a: c.np.log(1 + a * a),
        lambda a: (1 + a**2) ** -0.5,
        lambda a: c.np.clip(a, -0.7, 0.9),
        lambda a: c.np.where(a > 0.1, a, 0.25 * a),
        lambda a: -(a * 1.0 - 0.0) / 2,
        lambda a: a * c.ops.stop_gradient(c.np.tanh(a)),
        lambda a: a / a.shape[0],
    )(x)


@rule
def arithmetic(c, x):
    y = c.like(x)
    return c.one(lambda: x + y, lambda: y - x, lambda: x * y, lambda: x / (2 + y * y))()


@rule
def residual(c, x):
    return x + c.one(activation, formula, normalizing, softmax)(c, x) * c.like(x)


@rule
def choice(c, x):
    if c.one(0, 1):
        return c.np.maximum(x, c.like(x) + 0.25)
    return c.np.where(c.mask(*x.shape[c.axis(x) :]), x, 0.5 * c.like(x))


@rule
def reduction(c, x):
    function = c.one(c.np.sum, c.np.mean, c.np.max, c.np.min, c.np.var)
    axes = tuple({c.axis(x) for _ in range(c.one(1, 1, 2))})
    if x.ndim - len(axes) >= 2 and c.one(0, 1):
        return function(x, axis=axes)
    reduced = function(x, axis=axes, keepdims=True)
    return c.one(reduced, x - reduced)


@rule
def running_sum(c, x):
    return c.np.cumsum(x, axis=c.axis(x)) / 4


@rule
def transposition(c, x):
    return c.np.transpose(x, c.rng.permutation(x.ndim).tolist())


@rule
def reshaping(c, x):
    first, *_, last = shape = tuple(x.shape)
    halves = (*shape[:-1], 2, -1) if last % 2 == 0 else (*shape, 1)
    return x.reshape(c.one(shape[::-1], (first, -1), (-1, last), (1, -1, last), halves))


@rule
def slicing(c, x):
    axis = c.axis(x)
    if c.one(0, 0, 0, 1):
        return c.np.flip(x, (axis,))
    parts = slice(None, None, 2), slice(x.shape[axis] // 2, None), slice(-1, None), slice(3)
    return x[(slice(None),) * axis + (c.one(*parts, *[0, -1] * (x.ndim > 2)),)]


@rule
def gating(c, x):
    half = x.shape[-1] // 2
    if half == 0:
        return x
    a, b = x[..., :half], x[..., -half:]
    return a * c.ops.sigmoid(b) if c.one(0, 1) else c.np.concatenate([-b, a], axis=-1)


@rule
def joining(c, x):
    pieces = [c.one(x, c.same_shape(x), activation(c, x)) for _ in range(c.one(1, 2))]
    return c.one(c.np.concatenate, c.np.concatenate, c.np.stack)([x, *pieces], axis=c.axis(x))


@rule
def rearranging(c, x):
    axis = c.axis(x)
    return c.one(
        lambda: c.np.roll(x, c.one(-1, 2), axis),
        lambda: c.np.repeat(x, 2, axis),
        lambda: c.np.tril(x),
        lambda: c.ops.pad(x, (1, c.one(0, 2)), value=c.one(0.0, 0.5)),
    )()


@rule
def lookup(c, x):
    axis = c.axis(x)
    if c.one(0, 1):
        return x[(slice(None),) * axis + (c.indices(x.shape[axis], c.one(1, 4)),)]
    shape = [c.one(1, 3) if n == axis else size for n, size in enumerate(x.shape)]
    return c.np.take_along_axis(x, c.indices(x.shape[axis], *shape), axis)


@rule
def embedding(c, x):
    table = c.normal(7, x.shape[-1]) if c.one(0, 1) else x.reshape(-1, x.shape[-1])
    return x + c.ops.embedding(c.indices(table.shape[0], *x.shape[:-1]), table)


@rule
def linear(c, x):
    outputs = c.one(*SIZES)
    weights = c.weights(outputs, x.shape[-1])
    y = c.ops.linear(x, weights, c.perhaps(outputs)) if c.one(0, 1) else x @ weights.T
    return with_epilogue(c, y)


@rule
def products(c, x):
    y = c.same_shape(x)
    return c.one(
        lambda: x @ y.swapaxes(-1, -2) / x.shape[-1],
        lambda: x.swapaxes(-1, -2) @ y / x.shape[-2],
        lambda: c.np.einsum("...ij,...kj->...ki", x, y) / x.shape[-1],
    )()


@rule
def convolution(c, x):
    x = as_image(x)
    groups = c.one(1, 1, x.shape[1])
    outputs, taps = groups * c.one(*SIZES[: 2 if groups > 1 else None]), c.one(1, 3, 3)
    dilation, spatial = c.one(1, 1, 2), x.ndim - 2
    padding = taps // 2 * dilation
    if c.one(0, 0, 1):
        x, padding = c.ops.pad(x, (padding,) * 2 * spatial), 0
    weights = c.weights(outputs, x.shape[1] // groups, *[taps] * spatial)
    y = c.ops.conv(x, weights, c.perhaps(outputs), c.one(1, 1, 2), padding, dilation, groups)
    return with_epilogue(c, batch_norm(c, y) if c.one(0, 1) else y)


@rule
def upsampling(c, x):
    x = as_image(x)
    if c.one(0, 1):
        mode = c.one("nearest", ("linear", "bilinear", "trilinear")[x.ndim - 3])
        return c.ops.interpolate(x, scale_factor=2, mode=mode)
    weights = c.weights(x.shape[1], c.one(1, 3, 8), *[c.one(2, 3)] * (x.ndim - 2))
    return with_epilogue(c, c.ops.conv_transpose(x, weights, None, c.one(1, 2)))


@rule
def pooling(c, x):
    x = as_image(x)
    if c.one(0, 0, 1) or (x.ndim == 5 and min(x.shape[2:]) < 3):
        return c.ops.adaptive_avg_pool(x, c.one(1, 2))
    if c.one(0, 0, 1):
        x = c.ops.pad(x, (1, 1) * (x.ndim - 2))
    return with_epilogue(c, c.one(c.ops.max_pool, c.ops.avg_pool)(x, 3, c.one(1, 2), 1))


@rule
def batch_norm(c, x):
    channels = x.shape[1]
    weight, bias = c.normal(channels), c.normal(channels)
    if prod(x.shape) > 4 * channels and c.one(0, 0, 1):
        return c.ops.batch_norm(x, None, None, weight, bias, training=True)
    mean, variance = map(c.ops.stop_gradient, (c.normal(channels), c.positive(channels)))
    if c.one(0, 0, 1):
        scale = by_channel(x, weight / c.np.sqrt(variance + 1e-5))
        return (x - by_channel(x, mean)) * scale + by_channel(x, bias)
    return c.ops.batch_norm(x, mean, variance, weight, bias)


@rule
def normalizing(c, x):
    width, channels = x.shape[-1], x.shape[1]
    if width < 3:  # Such rows would come out the same whatever they held.
        return x
    weight, bias = c.normal(width), c.normal(width)
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = c.one(c.np.var(x, axis=-1, keepdims=True), (centred**2).mean(axis=-1, keepdims=True))
    return c.one(
        lambda: c.ops.layer_norm(x, (width,), weight, bias),
        lambda: c.ops.rms_norm(x, (width,), weight, 1e-5),
        lambda: c.ops.group_norm(x, c.one(1, 2 - channels % 2), c.normal(channels)),
        lambda: centred / c.np.sqrt(variance + 1e-5) * weight + bias,
        lambda: x * ((x * x).mean(axis=-1, keepdims=True) + 1e-5) ** -0.5 * weight,
    )()


@rule
def softmax(c, x):
    spelled = lambda a, axis: spelled_softmax(c, a, axis)  # noqa: E731
    return c.one(c.ops.softmax, c.ops.log_softmax, spelled)(x, c.one(-1, c.axis(x)))


@rule
def attention(c, x):
    if c.one(0, 1):
        heads, width = c.one(1, 2), c.one(3, 4, 8)
        layers = [c.ops.linear(x, c.weights(heads * width, x.shape[-1])) for _ in range(3)]
        q, k, v = (y.reshape(*x.shape[:-1], heads, width).swapaxes(-2, -3) for y in layers)
    else:
        q, k, v = x, c.same_shape(x), c.same_shape(x)
    if q.shape[-2] > 64:
        return x
    square, masking = (q.shape[-2],) * 2, c.one(None, "causal", "mask", "bias")
    mask = {"mask": c.mask, "bias": c.normal}.get(masking, lambda *_: None)(*square)
    if c.one(0, 1):
        mask = c.ops.stop_gradient(mask) if masking == "bias" else mask
        y = c.ops.scaled_dot_product_attention(q, k, v, mask, is_causal=masking == "causal")
    else:
        scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
        if masking == "bias":
            scores = scores + mask
        elif masking:
            seen = c.array(lambda _: np.tri(*square, dtype=bool)) if mask is None else mask
            scores = c.np.where(seen, scores, c.one(-np.inf, -1e9))
        y = (c.ops.softmax(scores, -1) if c.one(0, 1) else spelled_softmax(c, scores, -1)) @ v
    return y.swapaxes(-2, -3).reshape(*x.shape[:-1], -1) if y.ndim > x.ndim else y


def loss(c, x):
    kind = c.one("dot", "dot", "squares", "classes")
    if kind == "classes":
        rows = x.reshape(-1, x.shape[-1])
        return c.ops.cross_entropy(rows, c.indices(x.shape[-1], rows.shape[0]), reduction="sum")
    if kind == "squares":
        return c.ops.mse_loss(x, c.normal(*x.shape), reduction="sum")
    return (x * c.normal(*x.shape)).sum()


def random_function(seed, shape, library, source, after_step=lambda value: value):
    """A loss that depends on the last value and an earlier one, and those two values."""
    c = Chooser(seed, library, source)
    order = c.one(range(len(shape)), c.rng.permutation(len(shape)))

    def strided(rng):
        values = rng.standard_normal([shape[axis] for axis in order], np.float32)
        return values.transpose(np.argsort(order))

    c.values.append(c.array(strided))
    for _ in range(c.one(3, 4, 5, 6, 7)):
        x = c.values[-1] if c.rng.random() < 0.8 else c.one(*c.values)
        y = c.one(*RULES)(c, x)
        if prod(y.shape) <= MOST_ELEMENTS and y.ndim <= MOST_AXES:
            c.values.append(after_step(y))
    results = c.values[-1], c.one(*c.values)
    return loss(c, results[0]) + results[1].mean(), results
