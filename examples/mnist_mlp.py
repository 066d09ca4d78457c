"""Train a 784-128-10 network on MNIST digits, every matrix product in code that jitdnn compiled."""

from time import perf_counter

import numpy as np
from digits import Digits, load_digits
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

import jitdnn
from jitdnn import BIAS, DIFF_BIAS, DIFF_DST, DIFF_SRC, DIFF_WEIGHTS, DST, SRC, WEIGHTS, memory

BATCH, EPOCHS, LEARNING_RATE = 50, 20, 0.2

Array = NDArray[np.float32]


class Linear:
    """A fully connected layer: its parameters, and a primitive for each of its three passes."""

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        self.weights = rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)
        self.bias = np.zeros(outputs, np.float32)
        self.diff_weights, self.diff_bias = np.empty_like(self.weights), np.empty_like(self.bias)

        src = memory.desc((BATCH, inputs), "f32", "nc")
        weights = memory.desc((outputs, inputs), "f32", "oi")
        bias = memory.desc((outputs,), "f32", "x")
        dst = memory.desc((BATCH, outputs), "f32", "nc")
        engine = jitdnn.engine()

        op = jitdnn.inner_product_forward
        desc = op.desc(jitdnn.prop_kind.forward_training, src, weights, bias, dst)
        self._forward = op(op.primitive_desc(desc, engine))

        op = jitdnn.inner_product_backward_data
        self._backward_data = op(op.primitive_desc(op.desc(src, weights, dst), engine))

        op = jitdnn.inner_product_backward_weights
        self._backward_weights = op(op.primitive_desc(op.desc(src, weights, bias, dst), engine))

    def forward(self, x: Array) -> Array:
        y = np.empty((BATCH, self.weights.shape[0]), np.float32)
        self._forward({SRC: x, WEIGHTS: self.weights, BIAS: self.bias, DST: y})
        return y

    def backward(self, dy: Array) -> Array:
        dx = np.empty((BATCH, self.weights.shape[1]), np.float32)
        self._backward_data({DIFF_DST: dy, WEIGHTS: self.weights, DIFF_SRC: dx})
        return dx

    def learn(self, x: Array, dy: Array) -> None:
        self._backward_weights(
            {SRC: x, DIFF_DST: dy, DIFF_WEIGHTS: self.diff_weights, DIFF_BIAS: self.diff_bias}
        )
        self.weights -= LEARNING_RATE * self.diff_weights
        self.bias -= LEARNING_RATE * self.diff_bias


class Network:
    """Two layers with a ReLU between them, trained by stochastic gradient descent."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.hidden, self.output = Linear(784, 128, rng), Linear(128, 10, rng)

    def forward(self, images: Array) -> tuple[Array, Array]:
        features = np.maximum(self.hidden.forward(images), 0)
        return features, self.output.forward(features)

    def learn(self, images: Array, labels: NDArray[np.int64]) -> float:
        features, scores = self.forward(images)
        loss, d_scores = cross_entropy(scores, labels)
        d_features = self.output.backward(d_scores) * (features > 0)
        self.output.learn(features, d_scores)
        self.hidden.learn(images, d_features)
        return loss

    def accuracy(self, digits: Digits) -> float:
        scores = [self.forward(batch)[1] for batch in digits.images.reshape(-1, BATCH, 784)]
        return float(np.mean(np.concatenate(scores).argmax(axis=1) == digits.labels))


def cross_entropy(scores: Array, labels: NDArray[np.int64]) -> tuple[float, Array]:
    """The mean loss of a batch, and its gradient by the scores."""
    shifted = scores - scores.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    truth = np.eye(10, dtype=np.float32)[labels]
    return float(-(truth * log_p).sum() / BATCH), (np.exp(log_p) - truth) / BATCH


def main() -> None:
    console, rng = Console(), np.random.default_rng(0)
    with console.status("Loading digits"):
        train, test = load_digits()

    with console.status("Creating primitives"):
        start = perf_counter()
        network = Network(rng)
    cache = jitdnn.cache_info()
    console.print(
        f"Created 6 primitives in {perf_counter() - start:.2f} s "
        f"({cache.compiles} kernels compiled, {cache.disk_hits} loaded from disk)"
    )

    seconds = 0.0
    with Progress(console=console, transient=True) as progress:
        for epoch in progress.track(range(1, EPOCHS + 1), description="Training"):
            batches = rng.permutation(len(train.labels)).reshape(-1, BATCH)
            start = perf_counter()
            loss = np.mean([network.learn(train.images[i], train.labels[i]) for i in batches])
            seconds += perf_counter() - start
            accuracy = network.accuracy(test)
            console.print(f"epoch {epoch:2}   loss {loss:.3f}   accuracy {accuracy:.1%}")

    console.print(
        f"[bold]{accuracy:.1%}[/] of {len(test.labels):,} held-out digits are right.\n"
        f"Trained in {seconds:.2f} s, at {EPOCHS * len(train.labels) / seconds:,.0f} images/s."
    )


if __name__ == "__main__":
    main()
