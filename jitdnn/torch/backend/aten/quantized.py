"""The operators that PyTorch's export-based quantization leaves in a graph."""

from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.torch import private
from jitdnn.torch.backend.translation import lifted, translates, wide

private.register_quantized_operators()


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.quantized_decomposed, name, None)
    return [getattr(packet, each) for each in ("default", "tensor") if hasattr(packet, each)]


@translates(*_overloads("quantize_per_channel"))
def quantize(
    x: Any, scale: Any, zero: Any, axis: int, low: int, high: int, _: Any, *, dtype: Any
) -> Any:
    x, scale, zero = wide(x), lifted(scale).astype(np.float32), lifted(zero).astype(dtype)
    if (low, high) != (np.iinfo(dtype).min, np.iinfo(dtype).max):
        # Clipping before the rounding lets both be part of one epilogue.
        along = [-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)]
        ends = ((end - zero.astype(np.float32)) * scale for end in (low, high))
        x = np.clip(x, *(end.reshape(along) for end in ends))
    return ops.quantize_linear(x, scale, zero, axis=axis)


@translates(*_overloads("quantize_per_tensor"))
def quantize_per_tensor(x: Any, scale: Any, zero: Any, *limits: Any, dtype: Any) -> Any:
    return quantize(x, scale, zero, 0, *limits, dtype=dtype)


@translates(*_overloads("dequantize_per_channel"))
def dequantize(x: Any, scale: Any, zero: Any, axis: int, *_: Any, out_dtype: Any = None) -> Any:
    zero = None if zero is None else lifted(zero).astype(x.dtype)
    return ops.dequantize_linear(x, lifted(scale).astype(np.float32), zero, axis=axis)


@translates(*_overloads("dequantize_per_tensor"))
def dequantize_per_tensor(x: Any, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Any:
    return dequantize(x, scale, zero, 0)
