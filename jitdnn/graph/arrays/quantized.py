"""Conversions between real numbers and integers, by a scale and a zero point."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jitdnn.codegen.conversion import compute_type, element_type, no_fraction
from jitdnn.core import traced_math
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.tracing import Formula, Traced, apply
from jitdnn.graph.arrays.shaping import with_rank
from jitdnn.graph.folding import as_constant
from jitdnn.graph.queries import number_in
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.static_quantization import (
    Dequantize,
    IntegerConvolution,
    IntegerInnerProduct,
    Quantize,
    Requantize,
)
from jitdnn.operators.weighted import Weighted


def quantized(x: Tracer, scale: Tracer, zero: Tracer | None, dtype: Any) -> Tracer:
    """round(x / scale) + zero, saturated. The quotient is first rounded to x's type."""
    own, stored = data_type_of(x.dtype), data_type_of(dtype)

    def function(x: Traced, scale: Traced, zero: Traced | None = None) -> Traced:
        ratio = x / scale if own is compute_type(own) else traced_math.cast(x / scale, own)
        return _shifted(ratio, zero, compute_type(own), stored)

    return _applied(Quantize, "quantize", function, [x, scale, zero], compute_type(own), stored)


def requantized(x: Tracer, reciprocal: Tracer, zero: Tracer | None, dtype: Any) -> Tracer:
    """The same for f32, by a multiplication. Its last bit may differ from the quotient's."""
    stored = data_type_of(dtype)
    is_even = zero is not None and zero.value.constant and not (zero.value.constant.array % 2).any()

    def function(x: Traced, reciprocal: Traced, zero: Traced | None = None) -> Traced:
        if zero is not None and is_even:  # It leaves ties as they are, so the store can round.
            return apply("multiply_add", x, reciprocal, zero)
        return _shifted(x * reciprocal, zero, data_type.f32, stored)

    return _applied(Requantize, "quantize", function, [x, reciprocal, zero], data_type.f32, stored)


def dequantized(integers: Tracer, scale: Tracer, zero: Tracer | None) -> Tracer:
    """(integers - zero) * scale, in the type of the scale."""
    stored = data_type_of(scale.dtype)

    def function(x: Traced, scale: Traced, zero: Traced | None = None) -> Traced:
        return (x if zero is None else x - zero) * scale

    sources = [integers, scale, zero]
    return _applied(Dequantize, "dequantize", function, sources, compute_type(stored), stored)


def integer_sums(
    layer: Weighted,
    name: str,
    src: Tracer,
    src_zero: Tracer | None,
    weights: Tracer,
    weights_zero: Tracer | None,
    dtype: Any = np.float32,
) -> Tracer:
    """The exact sums of a convolution or an inner product of bytes less their zero points."""
    centred = _centred(weights, weights_zero)
    tensors = {"src": src, "weights": centred}
    has_zeros_by_row = weights_zero is None or weights_zero.shape[1:] in ((), (1,))
    if centred.dtype != np.int8 and src.ndim == 2 and has_zeros_by_row:
        tensors |= _with_weights_zero(src, src_zero, weights, weights_zero)
    if src_zero is not None:
        tensors["src_zero"] = src_zero.reshape(1)
        if centred.value.constant:
            summed = tuple(range(1 + weights.ndim - src.ndim, weights.ndim))
            tensors["weight_sums"] = tensors["weights"].sum(summed, dtype=np.int32).reshape(-1)
    kind = IntegerConvolution if isinstance(layer, Convolution) else IntegerInnerProduct
    operator = kind(**asdict(layer))
    return src.trace.apply(operator, tensors, dtype=np.dtype(dtype), name=f"integer_{name}")["dst"]


def in_other_byte(integers: Tracer) -> Tracer:
    """In s8 for u8, or the other way round, and so 128 less or more."""
    shift, other = (128, np.uint8) if integers.dtype == np.int8 else (-128, np.int8)
    moved: Tracer = (integers.astype(np.int16) + shift).astype(other)
    return moved


def _with_weights_zero(
    src: Tracer, src_zero: Tracer | None, weights: Tracer, zero: Tracer | None
) -> dict[str, Tracer]:
    """The tensors with which a linear layer's weights stay bytes, which VNNI needs."""
    if zero is None:
        zero = src.trace.lifted(np.zeros(1, weights.dtype))
    if weights.dtype == np.uint8:
        weights, zero = in_other_byte(weights), in_other_byte(zero)
    sums = src.sum(1, dtype=np.int32)
    if src_zero is not None:
        sums = sums - src_zero.reshape(1).astype(np.int32) * weights.shape[1]
    return {"weights": weights, "weights_zero": zero.reshape(-1), "src_sums": sums}


def _settled(x: Tracer, depth: int = 6) -> Tracer:
    """As a constant if it follows from some in a few steps. A trace leaves that to a pass."""
    equation = x.trace.producers.get(x.value)
    if equation is None or not depth:
        return x
    sources = [_settled(Tracer(x.trace, v), depth - 1).value for v in equation.inputs.values()]
    constant = as_constant(equation, [value.constant for value in sources])
    return Tracer(x.trace, replace(x.value, constant=constant)) if constant else x


def _centred(integers: Tracer, zero: Tracer | None) -> Tracer:
    """Less their zero points: in s8 if they are known to fit it, and else in s16."""
    if zero is None and integers.dtype == np.int8:
        return _settled(integers)
    wide: Tracer = integers.astype(np.int16)
    if zero is not None:
        wide = wide - zero
    wide = _settled(wide)
    if wide.value.constant:
        fits = wide.value.constant.array.min() >= -128 and wide.value.constant.array.max() < 128
    else:
        fits = integers.dtype == np.uint8 and zero is not None and number_in(zero.value) == 128
    return _settled(wide.astype(np.int8)) if fits else wide


def _shifted(x: Traced, zero: Traced | None, arithmetic: data_type, stored: data_type) -> Traced:
    """A store rounds, but it must not be the first to: an odd zero point would turn ties round."""
    if zero is None:
        return x
    if stored is data_type.s32:
        return apply("rint", x) + zero
    bias = no_fraction(element_type(arithmetic))  # What it cannot round saturates anyway.
    return (x + bias) - (bias - zero)


def _applied(
    kind: type[Compute],
    name: str,
    function: Any,
    given: list[Tracer | None],
    arithmetic: data_type,
    stored: data_type,
) -> Tracer:
    """Scales stay operands, so layers that differ only in those share a kernel."""
    x, *others = (each for each in given if each is not None)
    sources = [x, *(with_rank(each, x.ndim) for each in others)]
    operator = kind(Formula.of(function, len(sources)), len(sources), arithmetic, stored)
    return x.trace.apply(operator, dict(zip(operator.inputs, sources, strict=True)), name=name)[
        "dst"
    ]
