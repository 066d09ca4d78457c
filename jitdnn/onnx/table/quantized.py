"""Quantized models: conversions, layers on integers, and weights in a few bits."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays.quantized import dequantized, integer_sums, quantized
from jitdnn.graph.constants import Constant, aligned_copy
from jitdnn.graph.graph import Value
from jitdnn.graph.tracer import Tracer
from jitdnn.onnx.table.layers import conv, convolution_of, gemm, matmul
from jitdnn.onnx.table.pooling import global_average_pool
from jitdnn.onnx.table.windows import WINDOW, Sliding
from jitdnn.onnx.translation import choice, translates
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.quantized_product import Quantization, QuantizedProduct, in_panels
from jitdnn.operators.static_quantization import MOST_TERMS


def _spread(numbers: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """Scales or zero points, in a shape that broadcasts to x's."""
    if numbers is None:
        return None
    if block_size:
        blocks = [*x.shape]
        blocks[axis] = -(-blocks[axis] // block_size)
        if [*numbers.shape] != blocks:
            raise InvalidArgumentsError(f"{numbers.shape} numbers do not suit {blocks} blocks")
        whole = np.repeat(numbers, block_size, axis)
        return whole[*map(slice, x.shape)]
    if numbers.size == 1:
        return numbers.reshape(())
    if numbers.shape != (x.shape[axis],):
        raise InvalidArgumentsError(f"{numbers.shape} numbers do not suit axis {axis} of {x.shape}")
    return numbers.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    precision: Any = None,
    saturate: int = 1,
) -> Any:
    dtype = np.dtype(output_dtype or np.uint8) if zero is None else zero.dtype
    x, scale = (each.astype(precision or scale.dtype, copy=False) for each in (x, scale))
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return quantized(x, scale, zero, dtype)


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
) -> Any:
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return dequantized(x, scale.astype(output_dtype or scale.dtype, copy=False), zero)


@translates("DynamicQuantizeLinear")
def quantize_to_own_range(x: Any) -> Any:
    low, high = np.minimum(x.min(), 0), np.maximum(x.max(), 0)
    scale: Any = np.where(high == low, 1, (high - low) / 255)
    zero = quantized(-low, scale, None, np.dtype(np.uint8))
    return quantized(x, scale, zero, np.dtype(np.uint8)), scale, zero


def _for_rows(numbers: Any) -> Any:
    """Those of a left factor, where a vector has one for each row."""
    return numbers[:, None] if numbers is not None and numbers.ndim == 1 else numbers


@translates("MatMulInteger")
def integer_matmul(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    is_layer = a.ndim > 1 and b.ndim == 2 and b.size and b.shape[0] <= MOST_TERMS
    if is_layer and (a_zero is None or a_zero.size == 1):
        rows, zeros = a.reshape(prod(a.shape[:-1]), a.shape[-1]), _spread(b_zero, b.T, 0)
        sums = integer_sums(InnerProduct(), "matmul", rows, a_zero, b.T, zeros, np.int32)
        return sums.reshape(*a.shape[:-1], b.shape[1])
    pairs = (a, _for_rows(a_zero)), (b, b_zero)
    return matmul(*(x.astype(np.int32) - (0 if zero is None else zero) for x, zero in pairs))


@translates("ConvInteger", attributes=WINDOW)
def integer_conv(
    x: Any,
    weights: Any,
    x_zero: Any = None,
    weights_zero: Any = None,
    *,
    group: int = 1,
    **sliding: Any,
) -> Any:
    if prod(weights.shape[1:]) > MOST_TERMS:
        raise UnimplementedError(f"jitdnn lacks sums of more than {MOST_TERMS:,} integers")
    window = Sliding.of(x, weights, **sliding)
    operator, zeros = convolution_of(window, transposed=False), _spread(weights_zero, weights, 0)
    if zeros is not None and zeros.ndim:
        zeros = operator.from_pytorch(zeros, group)
    grouped = operator.from_pytorch(weights, group)
    return integer_sums(operator, "conv", x, x_zero, grouped, zeros, np.int32)


def _real(x: Any, scale: Any, zero: Any, *, axis: int = 0) -> Any:
    return dequantize(x, scale.astype(np.float32, copy=False), zero, axis=axis)


def _real_bias(bias: Any, scale: Any, other: Any) -> Any:
    return None if bias is None else bias.astype(np.float32) * (scale * other).reshape(-1)


@translates("QLinearConv", attributes=f"group {WINDOW}")
def quantized_conv(*inputs: Any, **attributes: Any) -> Any:
    """A pass makes an integer layer of this, as it does of a model in the form that it spells."""
    bias = _real_bias(inputs[8], inputs[1], inputs[4]) if inputs[8:] else None
    tensors = _real(*inputs[:3]), _real(*inputs[3:6]), bias
    return quantize(conv(*tensors, **attributes), *inputs[6:8])


@translates("QLinearMatMul")
def quantized_matmul(*inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    left = dequantized(a, _for_rows(a_scale.astype(np.float32)), _for_rows(a_zero))
    right = dequantized(b, b_scale.astype(np.float32), b_zero)
    return quantize(matmul(left, right), scale.astype(np.float32), zero)


@translates("com.microsoft.QGemm")
def quantized_gemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Any:
    bias, scale, zero = [*inputs[6:], None, None, None][:3]
    factors = _real(*inputs[:3]), _real(*inputs[3:6], axis=int(not transB))
    bias = _real_bias(bias, inputs[1], inputs[4])
    y = gemm(*factors, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else quantize(y, scale, zero)


def _quantized_binary(function: Any, *inputs: Any) -> Any:
    y = function(_real(*inputs[:3]), _real(*inputs[3:6]))
    return quantize(y, *inputs[6:], output_dtype=inputs[0].dtype)


translates("com.microsoft.QLinearAdd")(partial(_quantized_binary, np.add))
translates("com.microsoft.QLinearMul")(partial(_quantized_binary, np.multiply))


@translates("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(*inputs: Any, channels_last: int = 0) -> Any:
    choice("channels_last", channels_last, {0: 0})
    return quantize(global_average_pool(_real(*inputs[:3])), *inputs[3:])


@translates("com.microsoft.MatMulNBits")
def weight_only_matmul(
    x: Any,
    weights: Any,
    scales: Any,
    zeros: Any = None,
    group_indices: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Any:
    choice("bits", bits, {4: 4, 8: 8})
    if group_indices is not None or block_size % 16:
        raise UnimplementedError("jitdnn lacks g_idx, and blocks that are no multiple of 16")
    if x.shape[-1] != K:
        raise InvalidArgumentsError(f"K is {K}, but the input has shape {x.shape}")
    groups = -(-K // block_size)
    # With the usual zero point, the middle of the range, the integers are signed ones in disguise.
    own = Quantization(N, groups * block_size, bits, block_size, is_signed=zeros is None)
    rows = np.pad(x.reshape(prod(x.shape[:-1]), K), [(0, 0), (0, own.inputs - K)])
    tensors = {"src": rows, "bias": bias}
    tensors["weights"] = _rearranged(_words, own, weights, "weights", np.int32)
    tensors["scales"] = _rearranged(_for_groups, own, scales, "scales", scales.dtype)
    if zeros is not None:
        tensors["zero_points"] = _rearranged(_for_groups, own, zeros, "zero_points", zeros.dtype)
    operator = QuantizedProduct(own, quantizes_src=accuracy_level == 4)
    return x.trace.apply(operator, tensors, name="linear")["dst"].reshape(*x.shape[:-1], N)


def _rearranged(function: Any, own: Quantization, stored: Any, name: str, dtype: Any) -> Any:
    """A constant in the panels that the kernel reads. They are made once, as packed weights are."""
    if stored.value.constant is None:
        raise UnimplementedError(f"jitdnn lacks {name} that are not constant")

    def make(array: Any) -> Any:
        return aligned_copy(in_panels(function(own, array)))

    constant = Constant.derived(f"{function.__name__} {own}", make, stored.value.constant)
    if constant.array.shape != own.shapes[name] or constant.array.dtype != dtype:
        raise InvalidArgumentsError(f"its {name} have shape {stored.shape}, which does not suit")
    return Tracer(stored.trace, Value(own.shapes[name], np.dtype(dtype), (0, 1, 2), constant))


def _words(own: Quantization, stored: Any) -> Any:
    signs = np.uint8(0x88 if own.bits == 4 else 0x80) * own.is_signed
    return (stored.reshape(own.outputs, -1) ^ signs).view(np.int32)


def _for_groups(own: Quantization, stored: Any) -> Any:
    rows = stored.reshape(own.outputs, -1)
    if stored.dtype == np.uint8 and own.bits == 4:
        rows = np.stack([rows & 15, rows >> 4], -1).reshape(own.outputs, -1)[:, : own.groups]
    return rows
