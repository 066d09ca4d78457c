"""Conversions between real numbers and integers, by a scale and a zero point."""

from typing import Any

from jitdnn.codegen.conversion import compute_type, element_type, no_fraction
from jitdnn.core import traced_math
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.tracing import Formula, Traced, apply
from jitdnn.graph.arrays.shaping import with_rank
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.static_quantization import Dequantize, Quantize, Requantize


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
