"""Train an LSTM that reads MNIST digits row by row. Each of its passes is one native call."""

from time import perf_counter

import numpy as np
from digits import Digits, load_digits
from mnist_mlp import BATCH, Array, Linear, cross_entropy
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

import jitdnn
from jitdnn import memory, prop_kind, rnn_direction, rnn_flags

ROWS = COLUMNS = 28
UNITS, GATES, EPOCHS, LEARNING_RATE = 64, 4, 10, 0.01


class Adam:
    """Updates one parameter in place. Plain gradient descent trains an LSTM slowly."""

    def __init__(self, parameter: Array) -> None:
        self.parameter, self.steps = parameter, 0
        self.mean, self.square = np.zeros_like(parameter), np.zeros_like(parameter)

    def update(self, gradient: Array) -> None:
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.001 * (gradient**2 - self.square)
        mean, square = self.mean / (1 - 0.9**self.steps), self.square / (1 - 0.999**self.steps)
        self.parameter -= LEARNING_RATE * mean / (np.sqrt(square) + 1e-8)


class Lstm:
    """One layer that starts from a zero state: its tensors by key, and its two primitives."""

    def __init__(self, rng: np.random.Generator) -> None:
        src = memory.desc((ROWS, BATCH, COLUMNS), "f32", "ntc")  # The images as they lie.
        weights_layer = memory.desc((1, 1, COLUMNS, GATES, UNITS), "f32", "ldigo")
        weights_iter = memory.desc((1, 1, UNITS, GATES, UNITS), "f32", "ldigo")
        bias = memory.desc((1, 1, GATES, UNITS), "f32", "ldgo")
        dst = memory.desc((ROWS, BATCH, UNITS), "f32", "tnc")
        descs = src, None, None, weights_layer, weights_iter, bias, dst, None, None
        engine, direction = jitdnn.engine(), rnn_direction.unidirectional_left2right

        op = jitdnn.lstm_forward
        pd = op.primitive_desc(op.desc(prop_kind.forward_training, direction, *descs), engine)
        self._forward = op(pd)
        self.tensors = {
            jitdnn.SRC_LAYER: memory(src, engine),
            jitdnn.WEIGHTS_LAYER: memory(weights_layer, engine),
            jitdnn.WEIGHTS_ITER: memory(weights_iter, engine),
            jitdnn.BIAS: memory(bias, engine),
            jitdnn.DST_LAYER: memory(dst, engine),
            jitdnn.WORKSPACE: memory(pd.workspace_desc(), engine),
        }

        op, overwrite = jitdnn.lstm_backward, rnn_flags.diff_weights_overwrite
        desc = op.desc(prop_kind.backward, direction, *descs, *descs, flags=overwrite)
        self._backward = op(op.primitive_desc(desc, engine, pd))
        self.gradients = {
            jitdnn.DIFF_SRC_LAYER: memory(src, engine),
            jitdnn.DIFF_WEIGHTS_LAYER: memory(weights_layer, engine),
            jitdnn.DIFF_WEIGHTS_ITER: memory(weights_iter, engine),
            jitdnn.DIFF_BIAS: memory(bias, engine),
            jitdnn.DIFF_DST_LAYER: memory(dst, engine),
        }

        for key in jitdnn.WEIGHTS_LAYER, jitdnn.WEIGHTS_ITER:
            weights = self.tensors[key].numpy()
            weights[...] = rng.normal(0, UNITS**-0.5, weights.shape)
        self.tensors[jitdnn.BIAS].numpy()[0, 0, 1] = 1  # The forget gate starts open.
        self.optimizers = {
            jitdnn.DIFF_WEIGHTS_LAYER: Adam(self.tensors[jitdnn.WEIGHTS_LAYER].numpy()),
            jitdnn.DIFF_WEIGHTS_ITER: Adam(self.tensors[jitdnn.WEIGHTS_ITER].numpy()),
            jitdnn.DIFF_BIAS: Adam(self.tensors[jitdnn.BIAS].numpy()),
        }

    def forward(self, images: Array) -> Array:
        """The state after the last row."""
        self.tensors[jitdnn.SRC_LAYER].write(images.reshape(BATCH, ROWS, COLUMNS).swapaxes(0, 1))
        self._forward(self.tensors)
        return self.tensors[jitdnn.DST_LAYER].numpy()[-1]

    def learn(self, d_state: Array) -> None:
        self.gradients[jitdnn.DIFF_DST_LAYER].numpy()[-1] = d_state
        self._backward(self.tensors | self.gradients)
        for key, optimizer in self.optimizers.items():
            optimizer.update(self.gradients[key].numpy())


class Network:
    """An LSTM, and a fully connected layer that turns its last state into scores."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.reader, self.output = Lstm(rng), Linear(UNITS, 10, rng)

    def learn(self, images: Array, labels: NDArray[np.int64]) -> float:
        state = self.reader.forward(images)
        loss, d_scores = cross_entropy(self.output.forward(state), labels)
        self.reader.learn(self.output.backward(d_scores))
        self.output.learn(state, d_scores)
        return loss

    def accuracy(self, digits: Digits) -> float:
        batches = digits.images.reshape(-1, BATCH, ROWS * COLUMNS)
        scores = [self.output.forward(self.reader.forward(batch)) for batch in batches]
        return float(np.mean(np.concatenate(scores).argmax(axis=1) == digits.labels))


def main() -> None:
    console, rng = Console(), np.random.default_rng(0)
    with console.status("Loading digits"):
        train, test = load_digits()
    with console.status("Creating primitives"):
        network = Network(rng)

    start = perf_counter()
    with Progress(console=console, transient=True) as progress:
        for epoch in progress.track(range(1, EPOCHS + 1), description="Training"):
            batches = rng.permutation(len(train.labels)).reshape(-1, BATCH)
            loss = np.mean([network.learn(train.images[i], train.labels[i]) for i in batches])
            accuracy = network.accuracy(test)
            console.print(f"epoch {epoch:2}   loss {loss:.3f}   accuracy {accuracy:.1%}")

    console.print(
        f"[bold]{accuracy:.1%}[/] of {len(test.labels):,} held-out digits are right, "
        f"after {perf_counter() - start:.2f} s."
    )


if __name__ == "__main__":
    main()
