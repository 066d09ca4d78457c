"""Time a training step under `jitdnn.jit`, in eager PyTorch and under `jax.jit`.

A step is the forward pass, the loss, the backward pass and an SGD update. Each network is written
once, over the functions of whichever library runs it. Gradients are compared first. It needs `jax`.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn import functional

import jitdnn
from jitdnn import ops
from jitdnn.tuning.timing import Ratio, alternate, turn_of

RANDOM = np.random.default_rng(0)
# So small a rate keeps the values, and thus the work, alike however long a side runs.
RATE = 1e-6
WIDTH, HEADS, LAYERS = 128, 4, 2

OURS = SimpleNamespace(
    **{name: getattr(ops, name) for name in ops.__all__},
    attention=partial(ops.scaled_dot_product_attention, is_causal=True),
    thirds=partial(np.split, indices_or_sections=3, axis=-1),
)
TORCH = SimpleNamespace(
    **vars(functional),
    conv=functional.conv2d,
    max_pool=functional.max_pool2d,
    attention=partial(functional.scaled_dot_product_attention, is_causal=True),
    thirds=partial(torch.chunk, chunks=3, dim=-1),
)


def jax_conv(x, weight, bias, padding):
    """Channels last, which XLA is fastest with. It cancels the transposes between layers."""
    layouts, pads = ("NHWC", "OIHW", "NHWC"), [(padding, padding)] * 2
    y = jax.lax.conv_general_dilated(
        x.transpose(0, 2, 3, 1), weight, (1, 1), pads, None, None, layouts
    )
    return (y + bias).transpose(0, 3, 1, 2)


def jax_max_pool(x, size):
    window = 1, size, size, 1
    y = jax.lax.reduce_window(
        x.transpose(0, 2, 3, 1), -np.inf, jax.lax.max, window, window, "VALID"
    )
    return y.transpose(0, 3, 1, 2)


def jax_attention(*qkv):
    mixed = jax.nn.dot_product_attention(*(each.swapaxes(1, 2) for each in qkv), is_causal=True)
    return mixed.swapaxes(1, 2)


def jax_cross_entropy(scores, labels):
    return -jax.numpy.take_along_axis(jax.nn.log_softmax(scores), labels[:, None], 1).mean()


JAX = SimpleNamespace(
    linear=lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    relu=jax.nn.relu,
    tanh=jax.numpy.tanh,
    gelu=partial(jax.nn.gelu, approximate=False),
    conv=jax_conv,
    max_pool=jax_max_pool,
    embedding=lambda tokens, table: table[tokens],
    rms_norm=lambda x, _, gain, eps: (
        x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * gain
    ),
    attention=jax_attention,
    thirds=partial(jax.numpy.split, indices_or_sections=3, axis=-1),
    cross_entropy=jax_cross_entropy,
    mse_loss=lambda y, target: ((y - target) ** 2).mean(),
)


def small_mlp(f, p, x, target):
    x = f.tanh(f.linear(f.tanh(f.linear(x, *p[:2])), *p[2:4]))
    return f.mse_loss(f.linear(x, *p[4:]), target)


def digits_mlp(f, p, x, labels):
    x = f.relu(f.linear(f.relu(f.linear(x, *p[:2])), *p[2:4]))
    return f.cross_entropy(f.linear(x, *p[4:]), labels)


def digits_cnn(f, p, x, labels):
    """That of examples/ops_cnn.py."""
    x = f.max_pool(f.relu(f.conv(x, *p[:2], padding=1)), 2)
    x = f.max_pool(f.relu(f.conv(x, *p[2:4], padding=1)), 2)
    return f.cross_entropy(f.linear(x.reshape(len(x), -1), *p[4:]), labels)


def transformer(f, p, tokens, labels):
    """That of examples/transformer.py."""
    (table, positions, last_gain, head, *rest), (batch, length) = p, tokens.shape
    x = f.embedding(tokens, table) + positions
    for layer in range(LAYERS):
        first_gain, qkv, out, second_gain, up, down = rest[6 * layer : 6 * layer + 6]
        parts = f.thirds(f.linear(f.rms_norm(x, (WIDTH,), first_gain, 1e-5), qkv))
        mixed = f.attention(*(z.reshape(batch, length, HEADS, -1).swapaxes(1, 2) for z in parts))
        x = x + f.linear(mixed.swapaxes(1, 2).reshape(x.shape), out)
        x = x + f.linear(f.gelu(f.linear(f.rms_norm(x, (WIDTH,), second_gain, 1e-5), up)), down)
    scores = f.linear(f.rms_norm(x, (WIDTH,), last_gain, 1e-5), head)
    return f.cross_entropy(scores.reshape(batch * length, -1), labels)


class Network(NamedTuple):
    title: str
    loss: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    batch: tuple[np.ndarray, np.ndarray]


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def with_biases(*weights):
    return [shape for weight in weights for shape in (weight, weight[:1])]


BLOCK = [
    (WIDTH,),
    (3 * WIDTH, WIDTH),
    (WIDTH, WIDTH),
    (WIDTH,),
    (4 * WIDTH, WIDTH),
    (WIDTH, 4 * WIDTH),
]
NETWORKS = {
    "small": Network(
        "MLP 64, 128, 128, 8; batch 256",
        small_mlp,
        with_biases((128, 64), (128, 128), (8, 128)),
        (normal(256, 64), normal(256, 8)),
    ),
    "mlp": Network(
        "MLP 784, 512, 256, 10; batch 128",
        digits_mlp,
        with_biases((512, 784), (256, 512), (10, 256)),
        (normal(128, 784), RANDOM.integers(10, size=128)),
    ),
    "cnn": Network(
        "MNIST network, batch 50",
        digits_cnn,
        with_biases((16, 1, 3, 3), (32, 16, 3, 3), (10, 32 * 7 * 7)),
        (normal(50, 1, 28, 28), RANDOM.integers(10, size=50)),
    ),
    "transformer": Network(
        "Transformer, 16 x 128 tokens",
        transformer,
        [(256, WIDTH), (128, WIDTH), (WIDTH,), (256, WIDTH), *LAYERS * BLOCK],
        (RANDOM.integers(256, size=(16, 128)), RANDOM.integers(256, size=16 * 128)),
    ),
}


class Functional:
    """jitdnn or JAX, whose steps give new parameters."""

    def __init__(self, library, network, parameters):
        is_jax = library is jax
        both = library.value_and_grad(partial(network.loss, JAX if is_jax else OURS))

        def update(parameters, *batch):
            value, gradients = both(parameters, *batch)
            return value, [p - RATE * dp for p, dp in zip(parameters, gradients, strict=True)]

        own = parameters, network.batch
        self.parameters, self.batch = jax.tree.map(jax.numpy.array, own) if is_jax else own
        self.gradients = library.jit(both)(self.parameters, *self.batch)[1]
        self.update = jax.jit(update, donate_argnums=0) if is_jax else jitdnn.jit(update)
        self.wait = jax.block_until_ready if is_jax else bool

    def step(self):
        _, self.parameters = self.update(self.parameters, *self.batch)
        self.wait(self.parameters)


class Eager:
    def __init__(self, network, parameters, channels_last):
        def tensor(array):
            own = torch.tensor(array)
            return (
                own.to(memory_format=torch.channels_last)
                if channels_last and own.dim() == 4
                else own
            )

        tensors = [tensor(each).requires_grad_() for each in parameters]
        self.loss = partial(network.loss, TORCH, tensors, *map(tensor, network.batch))
        self.gradients = torch.autograd.grad(self.loss(), tensors)
        self.optimizer = torch.optim.SGD(tensors, RATE, fused=True)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()


def check(network, gradients, expected, limit):
    for found, other in zip(gradients, expected, strict=True):
        error = np.linalg.norm(np.asarray(found) - other.numpy()) / other.norm().item()
        if not error < limit:
            sys.exit(f"{network.title}: a gradient differs from PyTorch's by {error:.1e}")


def check_in_f64(network, parameters):
    batch = tuple(each.astype(float) if each.dtype.kind == "f" else each for each in network.batch)
    wide = network._replace(batch=batch), [each.astype(float) for each in parameters]
    check(network, Functional(jitdnn, *wide).gradients, Eager(*wide, False).gradients, 1e-9)


def measure(network, seconds, shows_profile):
    parameters = [normal(*shape) / float(np.prod(shape[1:]) ** 0.5) for shape in network.shapes]
    sides = [Functional(jitdnn, network, parameters), Functional(jax, network, parameters)]
    layouts = (False, True) if network.batch[0].ndim == 4 else (False,)
    sides += [Eager(network, parameters, last) for last in layouts]
    check_in_f64(network, parameters)
    for side in sides:
        # In f32 rounding may flip a ReLU, and PyTorch's own two layouts then differ by 3e-3.
        check(network, side.gradients, sides[2].gradients, 1e-2)
        side.step()
    ours, xla, *eager = alternate([turn_of(side.step) for side in sides], seconds, rounds=5)
    eager = min(eager, key=statistics.median)
    times = [f"{1e3 * statistics.median(each):.2f}" for each in (ours, eager, xla)]
    ratios = [f"{Ratio.of(each, ours).median:.2f}" for each in (eager, xla)]
    print("|", " | ".join([network.title, *times, *ratios]), "|", flush=True)
    if shows_profile:
        print(sides[0].update.profile(parameters, *network.batch))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NETWORKS, action="append")
    parser.add_argument("--seconds", type=float, default=8, help="for each network")
    parser.add_argument("--profile", action="store_true", help="show jitdnn's time by kernel")
    options = parser.parse_args()
    print("| Network | jitdnn, ms | PyTorch, ms | JAX, ms | Ratio to PyTorch | Ratio to JAX |")
    print("|---|" + "--:|" * 5)
    for name in options.only or NETWORKS:
        measure(NETWORKS[name], options.seconds, options.profile)


if __name__ == "__main__":
    main()
