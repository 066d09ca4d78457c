"""Graphs of many shapes, at any size. As a command, it shows how their first calls' costs grow.

python -m tests.graph.large_graphs [NAME ...]
"""

import gc
import sys
import time
import tracemalloc
from functools import partial

import numpy as np

import jitdnn
from jitdnn import ops

# For each shape of graph: what gives its function and its argument, and its usual size.
SHAPES = {}


def shape(usual):
    def register(make):
        SHAPES[make.__name__] = make, usual
        return make

    return register


def normal(*dims):
    return np.random.default_rng(0).standard_normal(dims) / dims[-1] ** 0.5


def repeated(step, count, x):
    first = x
    for _ in range(count):
        x = step(x, first)
    return x


@shape(200)
def elementwise_chain(n):
    return partial(repeated, lambda x, first: x * 0.5 + first, n), normal(4, 4)


@shape(200)
def doubling(n):
    """As a tree, it would have 2**n leaves."""
    return partial(repeated, lambda x, _: (x + x.T) * 0.5, n), normal(4, 4)


@shape(200)
def products(n):
    return partial(repeated, lambda x, first: first @ x, n), np.linalg.qr(normal(4, 4))[0]


@shape(200)
def views(n):
    def f(x):
        y = repeated(lambda y, _: y.T.reshape(1, 1, 4).reshape(1, 4), n, x * x)
        return y @ y.T

    return f, normal(1, 4)


@shape(200)
def scaled_views(n):
    """Each scale can be folded into the weights, through all the views before it."""
    weights = normal(4, 4)

    def f(x):
        return repeated(lambda y, _: -y.T.reshape(2, 8), n, ops.linear(x, weights))

    return f, normal(4, 4)


@shape(200)
def wide_sum(n):
    return lambda rows: sum(row * rows[0] for row in rows), [*normal(n, 4)]


@shape(200)
def concatenation(n):
    return lambda x: np.concatenate([row * row for row in x]), normal(n, 4)


@shape(200)
def constants(n):
    rows = normal(n, 4)
    return lambda x: x * np.stack([np.asarray(row, like=x) * 2 for row in rows]), normal(4)


@shape(200)
def arguments_and_results(n):
    return lambda rows: [row * row for row in rows], [*normal(n, 4)]


@shape(100)
def unrolled_loop(n):
    def f(args):
        steps, table, weights = args
        state, states = steps[0], []
        for step in steps:
            state = np.tanh(state @ weights + step + table[np.array([0, 2])])
            states.append(state)
        return np.stack(states)

    return f, (normal(n, 2, 4), normal(3, 4), normal(4, 4) / 2)


@shape(200)
def overlapping_slices(n):
    return lambda x: sum(x[start : start + 3] ** 2 for start in range(n)), normal(n + 2)


@shape(30)
def inner_training(n):
    """A loop of gradient steps, each of which checks its indices."""

    def loss(weights, rows):
        return (np.take(weights, rows, 0) ** 2).sum()

    def f(x):
        rows = (x[0] > 0).astype(np.int64)
        return repeated(lambda w, _: w - 0.01 * jitdnn.grad(loss)(w, rows), n, x)

    return f, normal(4, 4)


@shape(10)
def transformer(n):
    def normed(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def f(args):
        x, layers = args
        for *projections, out, up, down in layers:
            q, k, v = ((normed(x) @ w).reshape(4, 2, 4).swapaxes(0, 1) for w in projections)
            x = x + (ops.softmax(q @ k.mT / 2, -1) @ v).swapaxes(0, 1).reshape(4, 8) @ out
            x = x + ops.gelu(normed(x) @ up) @ down
        return x

    return f, (normal(4, 8), [[*layer] for layer in normal(n, 6, 8, 8) / 4])


def summed(f):
    def loss(argument):
        result = f(argument)
        return sum(each.sum() for each in result) if type(result) is list else result.sum()

    return loss


def first_call(name, size, with_gradient):
    """A function that traces, plans and runs the graph anew."""
    f, argument = SHAPES[name][0](size)
    return lambda: jitdnn.jit(jitdnn.grad(summed(f)) if with_gradient else f)(argument)


def peak_bytes(call):
    gc.collect()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _seconds(call):
    gc.collect()
    start = time.process_time()
    call()
    return time.process_time() - start


def main(names):
    """Each graph is taken with its gradient."""
    print("| Graph | Sizes | CPU seconds | Peak MB |\n|---|---|---|---|")
    for name in names or SHAPES:
        sizes = SHAPES[name][1], 10 * SHAPES[name][1]
        calls = [first_call(name, size, with_gradient=True) for size in sizes]
        calls[0]()  # This compiles the kernels, most of which serve both sizes.
        seconds = ", ".join(f"{_seconds(call):.2f}" for call in calls)
        peaks = ", ".join(f"{peak_bytes(call) / 1e6:.1f}" for call in calls)
        print(f"| {name} | {sizes[0]}, {sizes[1]} | {seconds} | {peaks} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
