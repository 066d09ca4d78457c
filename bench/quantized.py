"""Time linear layers with 8- and 4-bit weights, and check their results.

A few rows pass through a chain of layers that is larger than the last cache, beside ONNX Runtime's
MatMulNBits and beside loops that only read memory. Many rows pass through one layer, beside f32.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import jitdnn
from jitdnn import ops
from jitdnn.tuning.timing import Ratio, alternate, turn_of

Array = np.ndarray[Any, Any]
Layers = Callable[[Array], Array]

# MatMulNBits has no scale for a whole row, so it gets that one repeated for groups of this size.
LONGEST_BLOCK = 128
MANY_ROWS = 16


class Format(NamedTuple):
    bits: int
    group_size: int | None
    quantize_activations: bool

    def __str__(self) -> str:
        activations = "int8" if self.quantize_activations else "f32"
        return f"| int{self.bits} | {self.group_size or 'row'} | {activations} |"

    def quantized(self, weight: Array) -> ops.QuantizedWeight:
        return ops.quantize(weight, *self[:2], quantize_activations=self.quantize_activations)


def ours(weights: Sequence[Any]) -> Layers:
    return jitdnn.jit(lambda x: reduce(ops.linear, weights, x))


def theirs(weights: Sequence[Array], own: Format, threads: int) -> Layers:
    """The same integers and scales, which it finds again from the weights that they stand for."""
    size, nodes, constants = len(weights[0]), [], []
    block, middle = min(own.group_size or size, LONGEST_BLOCK), 1 << (own.bits - 1)
    settings = {"K": size, "N": size, "bits": own.bits, "block_size": block}
    settings |= {"accuracy_level": 4 if own.quantize_activations else 1, "domain": "com.microsoft"}
    for n, weight in enumerate(weights):
        groups = weight.reshape(size, -1, own.group_size or size)
        scales = abs(groups).max(-1, keepdims=True) / (middle - 1)
        integers = (np.rint(groups / scales) + middle).astype(np.uint8).reshape(size, -1, block)
        if own.bits == 4:
            integers = integers[..., ::2] | integers[..., 1::2] << 4
        scales = scales.repeat(groups.shape[-1] // block)
        constants += map(numpy_helper.from_array, (integers, scales), (f"w{n}", f"s{n}"))
        names = [f"x{n}", f"w{n}", f"s{n}"], [f"x{n + 1}"]
        nodes.append(helper.make_node("MatMulNBits", *names, **settings))
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["rows", size])]
        for n in (0, len(weights))
    )
    graph = helper.make_graph(nodes, "chain", first, last, constants)
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x0": x})[0]


def readers(size: int) -> list[Callable[[], object]]:
    """Ways to read so many bytes and do little else. The quickest gives the bandwidth."""
    rows = np.ones((size // 4096, 1024), np.float32)
    largest, product = jitdnn.jit(lambda x: x.max(-1)), ours([rows])
    return [partial(largest, rows), partial(product, rows[:1])]


def checked(sides: Sequence[Layers], weights: Sequence[Array], own: Format, rows: int) -> list[Any]:
    """A call of each side, once its result has been compared with NumPy's."""
    x = np.random.default_rng(rows).standard_normal((rows, len(weights[0])), np.float32)
    expected = reduce(lambda x, weight: x @ weight.T, weights, x)
    limit = (1e-2 if own.quantize_activations else 1e-5) * len(weights) ** 0.5
    for side in sides:
        error = np.linalg.norm(side(x) - expected) / np.linalg.norm(expected)
        assert error < limit, f"{own} a result is off by {error:.2g}"
    return [partial(side, x) for side in sides]


def timed(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    return alternate([turn_of(call) for call in calls], 0, rounds)


def few_rows(own: Format, weight: Array, counts: Sequence[int], options: Any) -> None:
    layers = -(-(options.megabytes << 23) // (weight.size * own.bits))
    weights = [own.quantized(np.roll(weight, n, axis=0)) for n in range(layers)]
    real, size = [each.dequantize() for each in weights], sum(each.nbytes for each in weights)
    sides, reading = [ours(weights), theirs(real, own, options.threads)], readers(size)
    for rows in counts:
        mine, peer, *others = timed([*checked(sides, real, own, rows), *reading], options.rounds)
        least = min(others, key=statistics.median)
        rates = (f"{size / statistics.median(each) / 1e9:.1f} |" for each in (mine, least))
        share, ratio = (Ratio.of(each, mine).median for each in (least, peer))
        print(own, f"{rows} |", *rates, f"{share:.0%} | {ratio:.2f} |", flush=True)


def many_rows(own: Format, weight: Array, counts: Sequence[int], options: Any) -> None:
    quantized = own.quantized(weight)
    real = [quantized.dequantize()]
    sides = [ours([quantized]), ours(real), theirs(real, own, options.threads)]
    for rows in counts:
        mine, *others = timed(checked(sides, real, own, rows), options.rounds)
        rate = 2 * rows * weight.size / statistics.median(mine) / 1e9
        ratios = (f"{Ratio.of(each, mine).median:.2f} |" for each in others)
        print(own, f"{rows} | {rate:.0f} |", *ratios, flush=True)


def heading(*titles: str) -> None:
    titles = "Weights", "Group", "Activations", "Rows", *titles
    print(f"\n| {' | '.join(titles)} |\n|---|---|---|{'--:|' * (len(titles) - 3)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4], choices=[8, 4])
    parser.add_argument("--group-size", type=int, help="by default a row for 8 bits, and 32 for 4")
    parser.add_argument(
        "--activations", nargs="+", default=["f32", "int8"], choices=["f32", "int8"]
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 128])
    parser.add_argument("--size", type=int, default=4096, help="a layer's inputs and outputs")
    parser.add_argument("--megabytes", type=int, default=128, help="the integers in a chain")
    parser.add_argument("--threads", type=int, default=jitdnn.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    jitdnn.set_num_threads(options.threads)
    size = options.size
    weight = np.random.default_rng(0).standard_normal((size, size), np.float32) / size**0.5
    formats = [
        Format(bits, options.group_size or (32 if bits == 4 else None), activations == "int8")
        for bits in options.bits
        for activations in options.activations
    ]
    print(f"Layers of {size} x {size}, {options.threads} threads. Above 1, jitdnn is faster.")
    if few := [rows for rows in options.rows if rows < MANY_ROWS]:
        heading("GB/s", "Bandwidth", "Share", "Against MatMulNBits")
        for each in formats:
            few_rows(each, weight, few, options)
    if many := [rows for rows in options.rows if rows >= MANY_ROWS]:
        heading("GFLOP/s", "Against f32", "Against MatMulNBits")
        for each in formats:
            many_rows(each, weight, many, options)


if __name__ == "__main__":
    main()
