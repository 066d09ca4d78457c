"""Trains a small transformer, written in NumPy, to predict the next byte of a text.

The text is a file of yours, or else the language reference that ships with Python for `help`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter

import numpy as np
from rich.progress import Progress, TextColumn

import jitdnn
from jitdnn import ops

BYTES, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 256, 128, 4, 2, 128, 16
LEARNING_RATE, WARM_UP_STEPS, TEMPERATURE = 4e-3, 20, 0.7


def initial_parameters(rng):
    shapes = {"bytes": (BYTES, WIDTH), "positions": (CONTEXT, WIDTH), "head": (WIDTH, BYTES)}
    gains = ["norm"]
    for layer in range(LAYERS):
        shapes[f"{layer}.qkv"], shapes[f"{layer}.out"] = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH)
        shapes[f"{layer}.up"], shapes[f"{layer}.down"] = (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        gains += [f"{layer}.attention_norm", f"{layer}.mlp_norm"]
    weights = {name: 0.03 * rng.standard_normal(dims, np.float32) for name, dims in shapes.items()}
    return weights | {name: np.ones(WIDTH, np.float32) for name in gains}


def norm(x, gain):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-5) * gain


def attention(x, qkv, out):
    batch, length, _ = x.shape
    parts = np.split(x @ qkv, 3, axis=-1)
    q, k, v = (each.reshape(batch, length, HEADS, -1).swapaxes(1, 2) for each in parts)
    mixed = ops.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.swapaxes(1, 2).reshape(x.shape) @ out


def scores(p, tokens):
    """For each of the tokens (batch, length), a score for each byte that could follow it."""
    x = ops.embedding(tokens, p["bytes"]) + p["positions"][: tokens.shape[1]]
    for n in range(LAYERS):
        x = x + attention(norm(x, p[f"{n}.attention_norm"]), p[f"{n}.qkv"], p[f"{n}.out"])
        x = x + ops.gelu(norm(x, p[f"{n}.mlp_norm"]) @ p[f"{n}.up"]) @ p[f"{n}.down"]
    return norm(x, p["norm"]) @ p["head"]


def loss(parameters, windows):
    predicted = scores(parameters, windows[:, :-1])
    return ops.cross_entropy(predicted.reshape(-1, BYTES), windows[:, 1:].reshape(-1))


@jitdnn.jit
def learn(parameters, moments, windows, step, rate):
    """One step of Adam. `moments` are the running means of each gradient and of its square."""
    value, gradients = jitdnn.value_and_grad(loss)(parameters, windows)
    new_parameters, new_moments = {}, {}
    for name, gradient in gradients.items():
        mean, square = moments[name]
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
        new_parameters[name], new_moments[name] = (
            parameters[name] - rate * direction,
            (mean, square),
        )
    return new_parameters, new_moments, value


def random_windows(rng, text, count=BATCH):
    starts = rng.integers(len(text) - CONTEXT, size=(count, 1))
    return text[starts + np.arange(CONTEXT + 1)]


def train(rng, text, steps):
    parameters = initial_parameters(rng)
    moments = {name: (np.zeros_like(p), np.zeros_like(p)) for name, p in parameters.items()}
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[loss]}")
    with Progress(*columns) as progress:
        task = progress.add_task("Training", total=steps, loss="compiling")
        for step in range(1, steps + 1):
            rate = LEARNING_RATE * min(step / WARM_UP_STEPS, 1, 3 * (1 - (step - 1) / steps))
            windows = random_windows(rng, text)
            parameters, moments, value = learn(parameters, moments, windows, step, rate)
            progress.update(task, advance=1, loss=f"loss {value:.3f}")
    return parameters


def continued(rng, parameters, prompt, count):
    """The parameters are constants here, so they are packed once."""
    last_scores = jitdnn.jit(lambda tokens: scores(parameters, tokens)[0, -1])
    tokens = list(prompt)
    for _ in range(count):
        noise = TEMPERATURE * rng.gumbel(size=BYTES)
        tokens.append(np.argmax(last_scores(np.array([tokens[-CONTEXT:]])) + noise))
    return bytes(tokens).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--sample", type=int, default=300, help="how many bytes to write")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    try:
        raw = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as failure:
        parser.error(str(failure))
    if len(raw) <= 10 * (CONTEXT + 1):
        parser.error(f"the text has {len(raw)} bytes, but needs over {10 * (CONTEXT + 1)}")
    text, held_out = np.split(np.frombuffer(raw, np.uint8).astype(np.int64), [len(raw) * 9 // 10])

    started = perf_counter()
    parameters = train(rng, text, options.steps)
    print(f"Trained on {len(text):,} bytes in {perf_counter() - started:.1f} s.")
    held_out_loss = jitdnn.jit(loss)
    losses = [held_out_loss(parameters, random_windows(rng, held_out)) for _ in range(4)]
    print(f"On held-out text: {np.mean(losses) / np.log(2):.2f} bits a byte.\n")
    print(continued(rng, parameters, held_out[:CONTEXT], options.sample))


if __name__ == "__main__":
    main()
