"""Train a bidirectional LSTM on batches of unequal lengths, with `jitdnn.jit` and no PyTorch.

Each sequence is a row of random symbols with one marker in it. The answer is the symbol that
follows the marker, so the network must find it and then remember it to the end.
"""

import argparse
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitdnn
from jitdnn import ops

Array = NDArray[Any]
Weights = dict[str, Array]
SYMBOLS, UNITS, BATCH, LONGEST, LEARNING_RATE = 8, 32, 64, 24, 0.01
MARKER = SYMBOLS


def make_batch(rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """One-hot sequences (batch, steps, symbols), their lengths in no order, and the answers."""
    lengths, samples = rng.integers(2, LONGEST + 1, BATCH), np.arange(BATCH)
    symbols = rng.integers(SYMBOLS, size=(BATCH, lengths.max()))
    places = rng.integers(lengths - 1)
    symbols[samples, places] = MARKER
    x = np.eye(SYMBOLS + 1, dtype=np.float32)[symbols]
    x[np.arange(lengths.max()) >= lengths[:, None]] = np.nan  # The padding affects nothing.
    return x, lengths, symbols[samples, places + 1]


def make_weights(rng: np.random.Generator) -> Weights:
    """The LSTM's, under the names of PyTorch's `state_dict`, and the output layer's."""

    def random(*shape: int) -> Array:
        return rng.normal(0, UNITS**-0.5, shape).astype(np.float32)

    columns = {"weight_ih": [SYMBOLS + 1], "weight_hh": [UNITS], "bias_ih": [], "bias_hh": []}
    lstm = {
        f"{name}_l0{suffix}": random(4 * UNITS, *rest)
        for suffix in ("", "_reverse")
        for name, rest in columns.items()
    }
    return lstm | {"head": random(SYMBOLS, 2 * UNITS)}


def loss(weights: Weights, x: Array, lengths: Array, answers: Array) -> tuple[Array, Array]:
    lstm = {name: array for name, array in weights.items() if name != "head"}
    _, (h, _) = ops.lstm(x, lstm, lengths=lengths, batch_first=True)
    scores = ops.linear(np.concatenate([h[0], h[1]], axis=1), weights["head"])
    return ops.cross_entropy(scores, answers), scores


@jitdnn.jit
def learn(weights: Weights, squares: Weights, decay: float, *batch: Array) -> Any:
    """One step of RMSprop. `squares` are the running means of the squared gradients."""
    (value, scores), gradients = jitdnn.value_and_grad(loss, has_aux=True)(weights, *batch)
    squares = {name: s + decay * (gradients[name] ** 2 - s) for name, s in squares.items()}
    weights = {
        name: array - LEARNING_RATE * gradients[name] / (np.sqrt(squares[name]) + 1e-8)
        for name, array in weights.items()
    }
    return weights, squares, value, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="the number of batches")
    steps, rng, start = parser.parse_args().steps, np.random.default_rng(0), perf_counter()
    weights = make_weights(rng)
    squares, scored = {name: np.zeros_like(array) for name, array in weights.items()}, []

    for step in range(1, steps + 1):
        x, lengths, answers = make_batch(rng)
        decay = max(0.01, 1 / step)
        weights, squares, value, scores = learn(weights, squares, decay, x, lengths, answers)

        # Every batch is new, so these are scores on unseen data.
        scored.append((value, np.mean(scores.argmax(axis=1) == answers)))
        if step % 50 == 0 or step == steps:
            mean_loss, accuracy = np.mean(scored[-50:], axis=0)
            print(f"step {step:4}   loss {mean_loss:.3f}   accuracy {accuracy:.1%}")
    print(f"Trained in {perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    main()
