"""Products and convolutions."""

from math import prod
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.core.data_types import is_float
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.quantized_product import dequantized
from jitdnn.torch.backend.translation import translates, wide
from jitdnn.torch.layer import per_axis
from jitdnn.torch.quantized_linear import operator_for

aten = torch.ops.aten


@translates(aten.mm.default, aten.bmm.default)
def mm(a: Any, b: Any) -> Any:
    if not is_float(a.dtype):
        return a @ b
    return a.trace.apply(MatMul(), {"src": a, "weights": b})["dst"]


@translates(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def addmm(addend: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not is_float(a.dtype):
        return int(alpha) * (a @ b) + int(beta) * addend
    if alpha == beta == 1 and b.ndim == 2 and addend.shape == b.shape[1:]:
        return ops.linear(a, b.T, addend)
    product = alpha * wide(a @ b)
    return product + beta * wide(addend) if beta else product


@translates(torch.ops.jitdnn.quantized_linear.default)
def quantized_linear(x: Any, words: Any, scales: Any, zeros: Any, bias: Any, settings: Any) -> Any:
    tensors = {"src": x.reshape(prod(x.shape[:-1]), x.shape[-1]), "bias": bias}
    tensors |= {"weights": words, "scales": scales, "zero_points": zeros}
    y = x.trace.apply(operator_for(settings), tensors, name="linear")["dst"]
    return y.reshape(*x.shape[:-1], y.shape[1])


@translates(torch.ops.jitdnn.dequantize.default)
def dequantize(words: Any, scales: Any, zeros: Any, settings: Any, _: Any, *, dtype: Any) -> Any:
    tensors = {"weights": words, "scales": scales, "zero_points": zeros}
    return dequantized(words.trace.apply, operator_for(settings).quantization, tensors, dtype)


@translates(aten.convolution.default)
def convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    *sizes, transposed, extra, groups = settings
    stride, padding, dilation, extra = (per_axis(each, x.ndim - 2) for each in (*sizes, extra))
    if transposed:
        return ops.conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


@translates(aten.convolution_backward.default)
def convolution_backward(dy: Any, x: Any, weight: Any, _: Any, *settings: Any) -> Any:
    *settings, wanted = settings  # type: ignore[assignment]
    bias = np.zeros_like(dy, shape=dy.shape[1:2]) if wanted[2] else None
    positions = [number for number in range(3) if wanted[number]]
    return ops.vjp(convolution, x, weight, bias, *settings, wrt=positions)[1](dy)[:3]
