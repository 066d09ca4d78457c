"""Trains a small convolutional network on MNIST digits, with `jitdnn.jit` and NumPy alone."""

import argparse
import time

import numpy as np
from digits import load_digits

import jitdnn
from jitdnn import ops

BATCH, LEARNING_RATE, MOMENTUM = 50, 0.03, 0.9
# The last layer covers the image, so it is a dense one.
WEIGHT_SHAPES = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "last": (10, 32, 7, 7)}


def initial_parameters(rng):
    parameters = {}
    for layer, (outputs, *inputs) in WEIGHT_SHAPES.items():
        weight = rng.normal(0, np.sqrt(2 / np.prod(inputs)), (outputs, *inputs))
        parameters[layer, "weight"] = weight.astype(np.float32)
        parameters[layer, "bias"] = np.zeros(outputs, np.float32)
    return parameters


def layer(parameters, name, x, padding="same"):
    """It runs in the type of `x`. The parameters stay in f32, where small updates are not lost."""
    weight, bias = (parameters[name, part].astype(x.dtype) for part in ("weight", "bias"))
    return ops.conv(x, weight, bias, padding=padding)


def scores(parameters, x):
    x = ops.max_pool(ops.relu(layer(parameters, "first", x)), 2)
    x = ops.max_pool(ops.relu(layer(parameters, "second", x)), 2)
    return layer(parameters, "last", x, padding="valid").reshape(-1, 10)


def loss(parameters, x, labels):
    return ops.cross_entropy(scores(parameters, x), labels)


@jitdnn.jit
def step(parameters, velocities, x, labels):
    """The forward pass, the backward pass and the update are one native call."""
    value, gradients = jitdnn.value_and_grad(loss)(parameters, x, labels)
    velocities = {key: MOMENTUM * velocities[key] + gradients[key] for key in parameters}
    parameters = {key: parameters[key] - LEARNING_RATE * velocities[key] for key in parameters}
    return parameters, velocities, value


def as_images(rows, dtype=np.float32):
    return rows.reshape(-1, 1, 28, 28).astype(dtype, copy=False)


def accuracy(parameters, digits, dtype=np.float32):
    found = scores(parameters, as_images(digits.images, dtype))  # It also runs without `jit`.
    return np.mean(found.argmax(axis=1) == digits.labels)


def train(digits, epochs, dtype=np.float32):
    """Yields the parameters and the mean loss after each epoch."""
    rng = np.random.default_rng(0)
    parameters, images = initial_parameters(rng), as_images(digits.images, dtype)
    velocities = {key: np.zeros_like(array) for key, array in parameters.items()}
    for _ in range(epochs):
        losses = []
        for batch in rng.permutation(len(images)).reshape(-1, BATCH):
            labels = digits.labels[batch]
            parameters, velocities, value = step(parameters, velocities, images[batch], labels)
            losses.append(float(value))
        yield parameters, np.mean(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs

    digits, held_out = load_digits()
    started = time.perf_counter()
    for epoch, (parameters, mean_loss) in enumerate(train(digits, epochs), 1):
        seconds, right = time.perf_counter() - started, accuracy(parameters, held_out)
        print(f"epoch {epoch}: loss {mean_loss:.3f}, accuracy {right:.1%}, {seconds:.2f} s")
        started = time.perf_counter()


if __name__ == "__main__":
    main()
