"""The work after a convolution's gradient, which is done as each result is stored."""

import numpy as np
import pytest

import jitdnn
from jitdnn import ops


def check(layer, weights_shape, shapes, channels_last, **settings):
    random = np.random.default_rng(0)
    weights = random.standard_normal(weights_shape, np.float32)

    def gradient(x, dy, weights):
        [dx] = ops.vjp(lambda x: layer(x, weights, **settings), x)[1](dy)
        return np.where(x > 0, dx, 0) + x

    fast = jitdnn.jit(gradient)
    for shape in shapes:
        x = random.standard_normal(shape, np.float32)
        if channels_last:
            x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
        arguments = x, layer(x, weights, **settings), weights
        expected = gradient(*arguments)
        np.testing.assert_allclose(fast(*arguments), expected, atol=1e-5 * abs(expected).max())
    assert fast.graph(*arguments).equations[-1].then


@pytest.mark.parametrize(
    ("layer", "weights_shape", "settings"),
    [
        (ops.conv, (16, 16, 3, 3), {"padding": 1}),
        (ops.conv, (8, 16, 1, 1), {"stride": 2}),
        (ops.conv, (16, 1, 3, 3), {"stride": 2, "groups": 16}),
        (ops.conv_transpose, (16, 8, 2, 2), {"stride": 2}),
    ],
)
def test_a_mask_and_a_residual(layer, weights_shape, settings):
    check(layer, weights_shape, [(2, 16, 10, 9)], channels_last=True, **settings)


def test_random_layers_at_sizes_that_vary(stress):
    random = np.random.default_rng(0)
    for _ in range(30 if stress else 1):
        groups, inputs, outputs = (
            random.choice(n).item() for n in ([1, 1, 8], [1, 3, 32], [1, 24])
        )
        taps, stride, dilation = (random.integers(1, n).item() for n in (4, 4, 3))
        shapes = [(n, groups * inputs, 9 + n, 6 + 2 * n) for n in (2, 3, 5)]
        settings = {"stride": stride, "dilation": dilation, "padding": taps // 2, "groups": groups}
        weights_shape = groups * outputs, inputs, taps, taps
        check(ops.conv, weights_shape, shapes, random.random() < 0.5, **settings)
