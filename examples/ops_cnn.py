"""Trains a small convolutional network on MNIST digits, with `jitdnn.ops` and NumPy alone."""

import argparse
import time

import numpy as np
from digits import load_digits

from jitdnn import ops

BATCH, LEARNING_RATE, MOMENTUM = 50, 0.03, 0.9


def initial_layers(rng):
    """Each layer as its op, its parameters and its options."""

    def parameters(outputs, *inputs):
        weight = rng.normal(0, np.sqrt(2 / np.prod(inputs)), (outputs, *inputs))
        return [weight.astype(np.float32), np.zeros(outputs, np.float32)]

    return [
        (ops.conv, parameters(16, 1, 3, 3), {"padding": "same", "epilogue": "relu"}),
        (ops.max_pool, [], {"kernel_size": 2}),
        (ops.conv, parameters(32, 16, 3, 3), {"padding": "same", "epilogue": "relu"}),
        (ops.max_pool, [], {"kernel_size": 2}),
        (ops.conv, parameters(10, 32, 7, 7), {}),  # It covers the image, so it is a dense layer.
    ]


def predict(layers, x):
    for op, parameters, options in layers:
        x = op(x, *parameters, **options)
    return x[:, :, 0, 0].argmax(axis=1)


def loss_and_gradients(layers, x, labels):
    pullbacks = []
    for op, parameters, options in layers:
        x, pullback = ops.vjp(op, x, *parameters, **options)
        pullbacks.append(pullback)
    loss, pullback = ops.vjp(ops.cross_entropy, x[:, :, 0, 0], labels)

    dx, gradients = pullback(1.0)[0].reshape(x.shape), []
    for pullback in reversed(pullbacks):
        dx, *own = pullback(dx)
        gradients = own + gradients
    return loss, gradients


def as_images(rows):
    """(batch, channel, height, width), with the channels last in memory, which is the fastest."""
    return rows.reshape(-1, 28, 28, 1).transpose(0, 3, 1, 2)


def in_type(layers, dtype):
    return [
        (op, [array.astype(dtype, copy=False) for array in parameters], options)
        for op, parameters, options in layers
    ]


def accuracy(layers, digits, dtype=np.float32):
    images = as_images(digits.images.astype(dtype, copy=False))
    return np.mean(predict(in_type(layers, dtype), images) == digits.labels)


def train(digits, epochs, dtype=np.float32):
    """Yields the layers and the mean loss after each epoch.

    The passes run in `dtype`. The parameters stay in f32, where small updates are not lost.
    """
    rng = np.random.default_rng(0)
    layers, rows = initial_layers(rng), digits.images.astype(dtype, copy=False)
    parameters = [array for _, arrays, _ in layers for array in arrays]
    velocities = [np.zeros_like(array) for array in parameters]
    for _ in range(epochs):
        losses = []
        for batch in rng.permutation(len(rows)).reshape(-1, BATCH):
            images, labels = as_images(rows[batch]), digits.labels[batch]
            loss, gradients = loss_and_gradients(in_type(layers, dtype), images, labels)
            losses.append(float(loss))
            for array, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
                velocity *= MOMENTUM
                velocity += gradient
                array -= LEARNING_RATE * velocity
        yield layers, np.mean(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs

    digits, held_out = load_digits()
    started = time.perf_counter()
    for epoch, (layers, loss) in enumerate(train(digits, epochs), 1):
        seconds, right = time.perf_counter() - started, accuracy(layers, held_out)
        print(f"epoch {epoch}: loss {loss:.3f}, accuracy {right:.1%}, {seconds:.2f} s")
        started = time.perf_counter()


if __name__ == "__main__":
    main()
