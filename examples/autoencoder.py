"""Squeeze MNIST digits through 32 numbers: convolutions lead down, and deconvolutions back up."""

import argparse
from pathlib import Path
from time import perf_counter

import numpy as np
from digits import load_digits
from matplotlib.image import imsave
from numpy.typing import NDArray

import jitdnn
from jitdnn import BIAS, DIFF_BIAS, DIFF_DST, DIFF_SRC, DIFF_WEIGHTS, DST, SRC, WEIGHTS, memory

BATCH, LEARNING_RATE = 50, 3e-3

Array = NDArray[np.float32]
Shape = tuple[int, int, int]

IMAGE, CODE = (1, 28, 28), (32, 1, 1)
# The larger and the smaller side of each layer, then its kernel, stride and padding.
STAGES = [
    (IMAGE, (16, 14, 14), 4, 2, 1),
    ((16, 14, 14), (32, 7, 7), 4, 2, 1),
    ((32, 7, 7), CODE, 7, 1, 0),
]

DOWN = (
    jitdnn.algorithm.convolution_direct,
    jitdnn.convolution_forward,
    jitdnn.convolution_backward_data,
    jitdnn.convolution_backward_weights,
)
UP = (
    jitdnn.algorithm.deconvolution_direct,
    jitdnn.deconvolution_forward,
    jitdnn.deconvolution_backward_data,
    jitdnn.deconvolution_backward_weights,
)


class Parameter:
    """Values and their gradient, with the running moments of Adam."""

    def __init__(self, values: NDArray[np.floating]) -> None:
        self.values = values.astype(np.float32)
        self.gradient, self._mean, self._square = np.zeros((3, *values.shape), np.float32)
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        self._mean += 0.1 * (self.gradient - self._mean)
        self._square += 0.001 * (self.gradient**2 - self._square)
        rate = LEARNING_RATE * (1 - 0.999**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        self.values -= rate * self._mean / (np.sqrt(self._square) + 1e-8)


class Layer:
    """A convolution or a deconvolution, and a ReLU unless it makes the code or the image."""

    def __init__(
        self, src: Shape, dst: Shape, kernel: int, stride: int, pad: int, rng: np.random.Generator
    ) -> None:
        algorithm, forward, backward_data, backward_weights = DOWN if dst[1] < src[1] else UP
        dims = (dst[0], src[0], kernel, kernel)  # Output channels come first in both kinds.
        self.weights = Parameter(rng.normal(0, (src[0] * kernel**2) ** -0.5, dims))
        self.bias = Parameter(np.zeros(dst[0]))
        self._has_relu = dst not in (CODE, IMAGE)
        self._y = np.empty((BATCH, *dst), np.float32)

        x, y = (memory.desc((BATCH, *shape), "f32", "nchw") for shape in (src, dst))
        w, b = memory.desc(dims, "f32", "oihw"), memory.desc(dst[:1], "f32", "x")
        geometry = (stride, stride), (pad, pad), (pad, pad)

        def create(op, *arguments):
            return op(op.primitive_desc(op.desc(*arguments, *geometry), jitdnn.engine()))

        self._forward = create(forward, jitdnn.prop_kind.forward_training, algorithm, x, w, b, y)
        self._backward_data = create(backward_data, algorithm, x, w, y)
        self._backward_weights = create(backward_weights, algorithm, x, w, b, y)

    def forward(self, x: Array) -> Array:
        self._x, y = x, self._y
        self._forward({SRC: x, WEIGHTS: self.weights.values, BIAS: self.bias.values, DST: y})
        return np.maximum(y, 0, out=y) if self._has_relu else y

    def learn(self, dy: Array) -> Array:
        """Take one step, and return the gradient by the last input."""
        dy = dy * (self._y > 0) if self._has_relu else dy
        dx, dw, db = np.empty_like(self._x), self.weights.gradient, self.bias.gradient
        self._backward_data({DIFF_DST: dy, WEIGHTS: self.weights.values, DIFF_SRC: dx})
        self._backward_weights({SRC: self._x, DIFF_DST: dy, DIFF_WEIGHTS: dw, DIFF_BIAS: db})
        self.weights.step()
        self.bias.step()
        return dx


class Autoencoder:
    def __init__(self, rng: np.random.Generator) -> None:
        down = [Layer(large, small, *window, rng) for large, small, *window in STAGES]
        up = [Layer(small, large, *window, rng) for large, small, *window in reversed(STAGES)]
        self.layers = down + up

    def reconstruct(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer.forward(x)
        return (1 + np.tanh(x / 2)) / 2  # A sigmoid that cannot overflow.

    def learn(self, images: Array) -> None:
        gradient = (self.reconstruct(images) - images) / BATCH  # Of the pixels' cross-entropy.
        for layer in reversed(self.layers):
            gradient = layer.learn(gradient)


def save_picture(images: Array, reconstructions: Array, path: Path) -> None:
    """Rows of five digits, each with its reconstruction on its right."""
    pairs = np.concatenate([images, reconstructions], axis=-1)[:, 0]
    pairs = np.pad(pairs, [(0, 0), (1, 1), (1, 1)], constant_values=0.3)
    sheet = np.block([list(pairs[first : first + 5]) for first in range(0, len(pairs), 5)])
    imsave(path, sheet.repeat(3, axis=0).repeat(3, axis=1), cmap="gray", vmin=0, vmax=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default="autoencoder.png")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    train, test = (digits.images.reshape(-1, *IMAGE) for digits in load_digits())
    network = Autoencoder(rng)
    for epoch in range(1, arguments.epochs + 1):
        start = perf_counter()
        for batch in rng.permutation(len(train)).reshape(-1, BATCH):
            network.learn(train[batch])
        seconds = perf_counter() - start
        errors = [network.reconstruct(x) - x for x in test.reshape(-1, BATCH, *IMAGE)]
        error = np.square(errors).mean()
        print(f"epoch {epoch:2}   {seconds:.2f} s   held-out squared error {error:.4f}")

    save_picture(test[:BATCH], network.reconstruct(test[:BATCH]), arguments.picture)
    print(f"Saved held-out digits beside their reconstructions in {arguments.picture}")


if __name__ == "__main__":
    main()
