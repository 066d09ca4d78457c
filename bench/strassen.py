"""Times one level of Strassen's method against the plain product, both under `jit`.

This is its best case: the weights are constant, so their seven sums are made only once.
A ratio is the plain product's time over Strassen's.
"""

import itertools
from functools import partial

import numpy as np

import jitdnn
from jitdnn.tuning.timing import Ratio, alternate, turn_of

# Rows, inputs and outputs: layers of MiniLM, BERT, ResNet-50 and a large language model.
SIZES = (1024, 384, 1536), (512, 768, 3072), (2450, 2048, 512), (2048, 4096, 4096)


def quarters(matrix):
    rows, columns = (size // 2 for size in matrix.shape)
    halves = [(slice(0, size), slice(size, None)) for size in (rows, columns)]
    return [matrix[place] for place in itertools.product(*halves)]


def strassen(weights, x):
    (a, b, c, d), (e, f, g, h) = quarters(x), quarters(weights)
    m1, m2, m3 = (a + d) @ (e + h), (c + d) @ e, a @ (f - h)
    m4, m5, m6, m7 = d @ (g - e), (a + b) @ h, (c - a) @ (e + f), (b - d) @ (g + h)
    return m1 + m4 - m5 + m7, m3 + m5, m2 + m4, m1 - m2 + m3 + m6


def plain(weights, x):
    return x @ weights


def main() -> None:
    rng = np.random.default_rng(0)
    for rows, inputs, outputs in SIZES:
        x = rng.standard_normal((rows, inputs), np.float32)
        weights = rng.standard_normal((inputs, outputs), np.float32)
        calls = [partial(jitdnn.jit(partial(f, weights)), x) for f in (plain, strassen)]
        expected, (first, second, third, fourth) = (call() for call in calls)
        error = np.abs(np.block([[first, second], [third, fourth]]) - expected).max()
        ratio = Ratio.of(*alternate(list(map(turn_of, calls)), seconds=3, rounds=7)).median
        difference = error / np.abs(expected).max()
        print(f"{rows} x {inputs} x {outputs}: {ratio:.2f}; results differ by {difference:.0e}")


if __name__ == "__main__":
    main()
