"""What a jitted function costs beside its kernels: the call, memory, and the time to build it.

It reads the process's resident memory as Linux with glibc gives it.
"""

import ctypes
import gc
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import jitdnn
from jitdnn import ops
from jitdnn.core.buffers import address_of
from jitdnn.operators.views import Viewing
from jitdnn.runtime.sequence import KernelSequence
from jitdnn.tuning.timing import alternate, turn_of

RANDOM = np.random.default_rng(0)
CALLS = 200


def weights(*shape):
    return RANDOM.standard_normal(shape, np.float32) / float(np.prod(shape[1:]) ** 0.5)


def mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = ops.tanh(ops.linear(x, weight, bias))
    return ops.linear(x, *layers[-1])


def residual_network(blocks, x):
    for first, second in blocks:
        x = ops.relu(x + ops.conv(ops.relu(ops.conv(x, first, padding=1)), second, padding=1))
    return x.mean(axis=(2, 3))


def encoder(blocks, x):
    batch, length, width = x.shape
    for qkv, out, up, down in blocks:
        parts = np.split(ops.linear(ops.layer_norm(x, width), qkv), 3, axis=-1)
        heads = (each.reshape(batch, length, -1, 32).swapaxes(1, 2) for each in parts)
        mixed = ops.scaled_dot_product_attention(*heads).swapaxes(1, 2).reshape(x.shape)
        x = x + ops.linear(mixed, out)
        x = x + ops.linear(ops.gelu(ops.linear(ops.layer_norm(x, width), up)), down)
    return x


def encoder_blocks(count, width):
    shapes = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    return [[weights(*shape) for shape in shapes] for _ in range(count)]


def call_costs():
    """The time of a whole call, less that of the same kernels run natively, back to back."""
    layers = [(weights(n, k), weights(n)) for n, k in ((128, 64), (128, 128), (8, 128))]
    x = weights(1, 64)
    forms = {"constants": (partial(mlp, layers), [x]), "arguments": (mlp, [layers, x])}
    for name, (function, arguments) in forms.items():
        fast = jitdnn.jit(function)
        np.testing.assert_allclose(fast(*arguments), mlp(layers, x), atol=1e-5)
        _, program, arrays = fast._inspected(arguments, {})
        tensors = [*arrays, fast(*arguments)]
        repeated = KernelSequence(program.launches * CALLS, len(tensors), program.arena.size)

        def calls(fast=fast, arguments=arguments):
            for _ in range(CALLS):
                fast(*arguments)

        turns = turn_of(calls), turn_of(partial(repeated, [*map(address_of, tensors)]))
        whole, native = np.array(alternate(turns, seconds=2)) * 1e6 / CALLS
        added = f"{np.median(whole - native):.1f} us, beside {np.median(native):.1f} of kernels"
        yield f"A call of a three-layer MLP at batch 1, with its weights as {name}", added, "5 us"


def largest_live_set(graph):
    """In bytes, of the values in the fused graph. A view is part of the value that it views."""
    # The caller holds the input from start to end.
    owners, lives = {}, {value: [0] for value in graph.inputs}
    for now, equation in enumerate(graph.equations):
        if isinstance(equation.operator, Viewing):
            source = equation.inputs["src"]
            owners[equation.result] = owners.get(source, source)
        for value in *equation.inputs.values(), *equation.results.values():
            if not value.constant:
                lives.setdefault(owners.get(value, value), []).append(now)
    for value in graph.inputs:
        lives[value].append(len(graph.equations))
    sizes = [(np.prod(v.shape) * v.dtype.itemsize, life) for v, life in lives.items()]
    moments = range(len(graph.equations))
    return max(sum(size for size, life in sizes if life[0] <= now <= life[-1]) for now in moments)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def restart_peak():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak_memory(function, x):
    """What a new jitted function adds to the process, at most, in its first call and in later."""
    restart_peak()
    fast, before, peaks = jitdnn.jit(function), resident_bytes("VmRSS") - x.nbytes, []
    for _ in range(2):
        fast(x)
        peaks.append(resident_bytes("VmHWM") - before)
        restart_peak()
    return peaks


def memory_use():
    def convolutions(channels):
        return [[weights(channels, channels, 3, 3) for _ in range(2)] for _ in range(8)]

    networks = {
        "16 convolutions of 64 x 56 x 56, batch 16": (
            residual_network,
            partial(convolutions, 64),
            (16, 64, 56, 56),
        ),
        "16 convolutions of 256 x 14 x 14, batch 1": (
            residual_network,
            partial(convolutions, 256),
            (1, 256, 14, 14),
        ),
        "6 encoder layers, 8 x 128 x 384": (
            encoder,
            partial(encoder_blocks, 6, 384),
            (8, 128, 384),
        ),
    }
    for name, (network, make_blocks, shape) in networks.items():
        # A twin with other weights loads the machine code, which is not counted.
        x, blocks, function = weights(*shape), make_blocks(), partial(network, make_blocks())
        twin = jitdnn.jit(function)
        np.testing.assert_allclose(twin(x), function(x), atol=1e-3, rtol=1e-3)
        least = sum(each.nbytes for block in blocks for each in block)
        least += largest_live_set(twin.graph(x))
        with ThreadPoolExecutor(1) as pool:  # A new thread has no scratch yet.
            first, later = pool.submit(peak_memory, partial(network, blocks), x).result()
        ratios = f"{later / least:.2f} ({first / least:.2f} in the first call)"
        yield f"Peak memory over weights and live values: {name}", ratios, "1.25"


def build_times():
    """From the first call to its result, with the machine code cached, which would hide growth."""
    x = weights(1, 8, 32)

    def inference(blocks):
        jitdnn.jit(partial(encoder, blocks))(x)

    def training(blocks):
        jitdnn.jit(jitdnn.grad(lambda blocks: encoder(blocks, x).sum()))(blocks)

    def seconds(build, depth):
        blocks, started = encoder_blocks(depth, 32), time.perf_counter()
        build(blocks)
        return time.perf_counter() - started

    for build in inference, training:
        seconds(build, 3)
        pairs = [(seconds(build, 20), seconds(build, 200)) for _ in range(3)]
        ratio, deep = statistics.median(b / a for a, b in pairs), min(b for _, b in pairs)
        what = f"Time to build 200 encoder layers over 20, {build.__name__}"
        yield what, f"{ratio:.1f} ({deep:.2f} s)", "12"


def main():
    print("| Measure | Result | Aim, at most |\n|---|---|---|")
    for rows in call_costs, memory_use, build_times:
        for row in rows():
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
