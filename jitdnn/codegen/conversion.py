"""Between the types that tensors are stored in and the types that kernels compute in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jitdnn.codegen.value import Value
from jitdnn.core.data_types import data_type


class _Float(NamedTuple):
    exponent_bits: int
    fraction_bits: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign_position(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @property
    def infinity(self) -> int:
        return (1 << self.exponent_bits) - 1 << self.fraction_bits


_WIDE = {"float": _Float(8, 23), "double": _Float(11, 52)}
# These travel as integers: LLVM's own conversions would call a library that is not linked in.
_NARROW = {data_type.f16: _Float(5, 10), data_type.bf16: _Float(8, 7)}


def element_type(dtype: data_type) -> str:
    return {data_type.f32: "float", data_type.f64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def compute_type(*stored: data_type) -> data_type:
    """The narrowest floating-point type that holds every value of these exactly."""
    return data_type.f64 if {data_type.f64, data_type.s32} & set(stored) else data_type.f32


def widen(value: Value, stored: data_type, compute: data_type) -> Value:
    """Exact if `compute` is `stored` or a `compute_type` of it, and otherwise rounded."""
    element = element_type(compute)
    if stored == compute:
        return value
    if stored in _NARROW:
        value = _decode(value, _NARROW[stored])
    if value.type.is_float:
        return value.cast("fptrunc" if stored == data_type.f64 else "fpext", element)
    return value.cast("uitofp" if stored == data_type.u8 else "sitofp", element)


def narrow(value: Value, stored: data_type) -> Value:
    """Rounds once, to nearest even. Integers saturate, and NaN becomes 0."""
    element = element_type(stored)
    if value.type.element == element:
        return value
    if stored in _NARROW:
        return _encode(value, _NARROW[stored])
    if stored == data_type.f32:
        return value.cast("fptrunc", element)
    limits = np.iinfo(stored.numpy_dtype)
    value = value.where(value.equals(value), 0)
    value = value.where(value > limits.min, limits.min)
    value = value.where(value < limits.max, limits.max)
    no_fraction = 1.5 * 2.0 ** _WIDE[value.type.element].fraction_bits
    return (value + no_fraction - no_fraction).cast("fptosi", "i32").cast("trunc", element)


def _decode(value: Value, small: _Float) -> Value:
    single, bits = _WIDE["float"], value.cast("zext", "i32")
    shift = single.fraction_bits - small.fraction_bits
    if small.exponent_bits == single.exponent_bits:
        return (bits << shift).cast("bitcast", "float")
    size = bits & (1 << small.sign_position) - 1
    normal = (size << shift) + (single.bias - small.bias << single.fraction_bits)
    subnormal = size.cast("sitofp", "float") * 2.0 ** (1 - small.bias - small.fraction_bits)
    result = normal.where(size >= 1 << small.fraction_bits, subnormal.cast("bitcast", "i32"))
    result = result.where(size < small.infinity, normal | single.infinity)
    sign = bits >> small.sign_position << single.sign_position
    return (result | sign).cast("bitcast", "float")


def _encode(value: Value, small: _Float) -> Value:
    wide, integer = _WIDE[value.type.element], f"i{value.type.bits}"
    shift, rebias = wide.fraction_bits - small.fraction_bits, wide.bias - small.bias
    bits = value.cast("bitcast", integer)
    size = bits & (1 << wide.sign_position) - 1
    half = (size >> shift & 1) + (1 << shift - 1) - 1
    result = size + half - (rebias << wide.fraction_bits) >> shift
    if rebias:
        # Adding this number leaves a subnormal result, rounded, in the lowest bits.
        anchor = value.like(2.0 ** (1 - small.bias + shift))
        anchored = size.cast("bitcast", value.type.element) + anchor
        subnormal = anchored.cast("bitcast", integer) - anchor.cast("bitcast", integer)
        result = result.where(size >= rebias + 1 << wide.fraction_bits, subnormal)
    result = result.where(result < small.infinity, small.infinity)
    result = result.where(value.equals(value), small.infinity | 1 << small.fraction_bits - 1)
    return (result | bits >> wide.sign_position << small.sign_position).cast("trunc", "i16")
