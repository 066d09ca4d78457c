"""Measure the errors that docs/accuracy.md states, beside eager PyTorch's in the same type.

An error is the largest difference from PyTorch's float64 result, over that result's largest
magnitude. Inputs and weights are seeded random numbers.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import nn
from torch.nn import functional

import jitdnn
from jitdnn import ops
from jitdnn.core.system import cpu_model
from jitdnn.runtime.host import host_target

# A case's name, then its errors.
Rows = Iterator[tuple[Any, ...]]

LINEAR = (64, 1024), (256, 1024)
NARROW = {"bf16": (ml_dtypes.bfloat16, torch.bfloat16), "f16": (np.float16, torch.float16)}


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def as_f64(values: Any) -> np.ndarray:
    return values.double().numpy() if torch.is_tensor(values) else values.astype(np.float64)


def in_pytorch(function: Any, arrays: Any, dtype: torch.dtype = torch.float64) -> np.ndarray:
    return as_f64(function(*(torch.from_numpy(as_f64(array)).to(dtype) for array in arrays)))


def error(result: Any, exact: Any) -> float:
    return float(np.abs(as_f64(result) - as_f64(exact)).max() / np.abs(as_f64(exact)).max())


def plain_f32() -> Rows:
    cases = {
        "Linear, sums of 1,024 terms": ("linear", LINEAR, {}),
        "Linear, sums of 65,536 terms": ("linear", [(16, 65536), (64, 65536)], {}),
        "Attention, 512 keys": ("scaled_dot_product_attention", [(1, 4, 512, 64)] * 3, {}),
        "Softmax, rows of 4,096": ("softmax", [(64, 4096)], {"dim": -1}),
        "Layer norm, rows of 4,096": ("layer_norm", [(64, 4096)], {"normalized_shape": (4096,)}),
        "GELU": ("gelu", [(64, 4096)], {}),
    }
    for title, (name, shapes, settings) in cases.items():
        arrays, theirs = normal(*shapes), partial(getattr(functional, name), **settings)
        results = getattr(ops, name)(*arrays, **settings), in_pytorch(theirs, arrays, torch.float32)
        yield title, *(error(result, in_pytorch(theirs, arrays)) for result in results)


def convolution_errors(x: np.ndarray, w: np.ndarray) -> list[float]:
    theirs = partial(functional.conv2d, padding="same")
    results = [ops.conv(x, w, padding="same", algorithm=name) for name in ("winograd", "direct")]
    results.append(in_pytorch(theirs, (x, w), torch.float32))
    return [error(result, in_pytorch(theirs, (x, w))) for result in results]


def winograd() -> Rows:
    layers = (3, 3, 64, 56), (3, 3, 256, 14), (5, 5, 64, 28), (1, 7, 128, 17)
    for height, width, channels, side in layers:
        x, w = normal((1, channels, side, side), (channels, channels, height, width))
        title = f"{height} x {width}, {channels} channels, {side} x {side} image"
        yield title, *convolution_errors(x, w)
    x, w = normal((1, 64, 56, 56), (64, 64, 3, 3))
    w -= w.mean(axis=(2, 3), keepdims=True)
    # Away from the padding, the mean cancels in every sum.
    exact = in_pytorch(functional.conv2d, (x + 1e4, w))
    results = [ops.conv(x + 1e4, w, algorithm=name) for name in ("winograd", "direct")]
    results.append(in_pytorch(functional.conv2d, (x + 1e4, w), torch.float32))
    yield "3 x 3 edge filters, data with a mean of 10,000", *(error(y, exact) for y in results)


def masked_pixel() -> Rows:
    """The largest absolute change of the outputs whose windows do not hold the masked pixel."""
    x, w = normal((1, 64, 56, 56), (64, 64, 3, 3))
    masked = x.copy()
    masked[..., 27, 27] = -1e9
    for name in "winograd", "direct":
        change = np.abs(np.subtract(*(ops.conv(a, w, algorithm=name) for a in (masked, x))))
        change[..., 25:28, 25:28] = 0
        yield name, float(change.max())


def networks() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    torch.manual_seed(0)
    layers = []
    for _ in range(8):
        layers += nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64, momentum=1), nn.ReLU()
    cnn, images = nn.Sequential(*layers), torch.randn(2, 64, 28, 28)
    cnn(images)  # It sets the running statistics.
    yield "8 x (convolution, batch norm, ReLU)", cnn.eval(), images
    encoder = partial(nn.TransformerEncoderLayer, 256, 4, 1024, activation="gelu", batch_first=True)
    encoders = nn.Sequential(*(encoder() for _ in range(4)))
    yield "4 transformer encoder layers", encoders.eval(), torch.randn(2, 128, 256)


def whole_networks() -> Rows:
    for title, model, x in networks():
        results = []
        for options in {}, {"freeze": True}, {"freeze": True, "math_mode": "bf16"}:
            torch.compiler.reset()
            results.append(torch.compile(model, backend="jitdnn", options=options)(x))
        exact = copy.deepcopy(model).double()(x.double())
        yield title, *(error(result, exact) for result in (*results, model(x)))


def narrow_floats() -> Rows:
    arrays = normal(*LINEAR)
    exact = in_pytorch(functional.linear, arrays)
    for title, (dtype, torch_dtype) in NARROW.items():
        rounded = [array.astype(dtype) for array in arrays]
        result, theirs = ops.linear(*rounded), in_pytorch(functional.linear, rounded, torch_dtype)
        of_rounded = in_pytorch(functional.linear, rounded)
        yield title, error(result, of_rounded), error(result, exact), error(theirs, exact)


def integers() -> Rows:
    x, w = normal(*LINEAR)
    exact = in_pytorch(functional.linear, (x, w))
    x_scale, w_scales = np.abs(x).max() / 127, np.abs(w).max(axis=1) / 127
    x8 = ops.quantize_linear(x, x_scale, dtype=np.int8)
    w8 = ops.quantize_linear(w, w_scales, axis=0, dtype=np.int8)

    def dequantized(x8: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ops.dequantize_linear(x8, x_scale), ops.dequantize_linear(w8, w_scales, axis=0)

    result = jitdnn.jit(lambda x8: ops.linear(*dequantized(x8)))(x8)
    of_rounded = in_pytorch(functional.linear, dequantized(x8))
    yield "int8 layer", error(result, of_rounded), error(result, exact)


def quantized_weights() -> Rows:
    x, w = normal(*LINEAR)
    exact = in_pytorch(functional.linear, (x, w))
    cases = {
        "8 bits, a scale for each row": {"bits": 8},
        "4 bits, a scale for each row": {"bits": 4},
        "4 bits, groups of 32": {"bits": 4, "group_size": 32},
        "4 bits, groups of 32, zero points": {"bits": 4, "group_size": 32, "zero_points": True},
    }
    for title, settings in cases.items():
        weights = [ops.quantize(w, **settings, quantize_activations=on) for on in (False, True)]
        yield title, *(error(ops.linear(x, each), exact) for each in weights)


def show(rows: Rows, *headings: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for title, *errors in rows:
        cells = (np.format_float_scientific(e, 1, unique=False, exp_digits=1) for e in errors)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    print(f"{cpu_model()}, {host_target().isa}, PyTorch {torch.__version__}")
    show(plain_f32(), "Operation", "jitdnn", "PyTorch")
    show(winograd(), "Convolution", "Winograd", "Direct", "PyTorch")
    show(masked_pixel(), "Beside a pixel of -1e9", "Largest change")
    show(whole_networks(), "Network", "Compiled", "With `freeze`", "With bf16 mode too", "PyTorch")
    show(narrow_floats(), "Type", "Against rounded inputs", "Against f32 inputs", "PyTorch")
    show(integers(), "Layer", "Against rounded inputs", "Against f32 inputs")
    show(quantized_weights(), "Weights", "f32 activations", "8-bit activations")


if __name__ == "__main__":
    main()
