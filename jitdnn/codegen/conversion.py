"""Converts between the types that tensors are stored in and the types that kernels compute in."""

from typing import NamedTuple

from jitdnn.codegen.elements import Element, Word
from jitdnn.codegen.value import Type, Value
from jitdnn.core.data_types import data_type
from jitdnn.core.errors import UnimplementedError


class FloatFormat(NamedTuple):
    exponent_bits: int
    fraction_bits: int

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign_position(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @property
    def infinity(self) -> int:
        return ((1 << self.exponent_bits) - 1) << self.fraction_bits


FORMATS = {"float": FloatFormat(8, 23), "double": FloatFormat(11, 52)}
# These are held as i16, and converted by integer arithmetic wherever the CPU has no instruction.
# LLVM's own conversions would then call a library that is not linked in.
_NARROW = {data_type.f16: FloatFormat(5, 10), data_type.bf16: FloatFormat(8, 7)}
_FLOAT_NAMES: dict[Element, str] = {data_type.f32: "float", data_type.f64: "double"}
_UNSIGNED = {data_type.boolean, data_type.u8, data_type.u16, data_type.u32, data_type.u64}
_LONG = {data_type.u32, data_type.s64, data_type.u64}


def element_type(dtype: Element) -> str:
    return _FLOAT_NAMES.get(dtype, f"i{8 * dtype.itemsize}")


def compute_type(*stored: Element) -> data_type:
    """The narrowest floating-point type that holds every value of these, or else f64."""
    return data_type.f64 if {data_type.f64, data_type.s32, *_LONG} & set(stored) else data_type.f32


def arithmetic_type(stored: data_type) -> data_type:
    """The type for NumPy's arithmetic, in which integers stay integers. s64 has a u64's bits."""
    if stored in _FLOAT_NAMES or stored in _NARROW:
        return compute_type(stored)
    return data_type.s64 if stored in _LONG else data_type.s32


def accumulator_type(stored: Element) -> data_type:
    """The type for a long sum that goes term by term."""
    is_float = stored in _FLOAT_NAMES or stored in _NARROW
    return data_type.f64 if is_float else data_type.s64


def finishing_type(sums: Element, result: Element) -> data_type:
    """The type that an epilogue computes in. Sums in s32 need f64 only if the result does."""
    return compute_type(result) if sums is data_type.s32 else compute_type(result, sums)


def widen(value: Value, stored: Element, compute: Element) -> Value:
    """Converts a loaded value as NumPy's `astype` would, if `compute` cannot hold it exactly."""
    element = element_type(compute)
    if stored == compute:
        return value
    if stored in (Word.s8x2, Word.u8x2):
        parts = value.bitcast("i8", 2 * (value.type.lanes or 1))
        parts = parts.cast("zext" if stored is Word.u8x2 else "sext", "i16")
        return parts.bitcast(element, value.type.lanes)
    if stored is data_type.f16 and value.k.converts_f16:
        value = value.cast("bitcast", "half").cast("fpext", "float")
    elif stored in _NARROW:
        value = _decode(value, _NARROW[stored])
    if value.type.is_float and compute in _FLOAT_NAMES:
        return value.cast("fptrunc" if stored == data_type.f64 else "fpext", element)
    if value.type.is_float:
        return _truncated(value, element)
    extension = "zext" if stored in _UNSIGNED else "sext"
    if compute not in _FLOAT_NAMES:
        return value.cast(extension if stored.itemsize < compute.itemsize else "trunc", element)
    if stored in _LONG:
        return value.cast("uitofp" if stored in _UNSIGNED else "sitofp", element)
    whole = _spread(value) if stored is data_type.u8 else value.cast(extension, "i32")
    return whole.cast("sitofp", element)


def narrow(value: Value, stored: Element) -> Value:
    """Converts for a store, rounding to nearest even.

    A float saturates in an integer type, which takes NaN as 0. An integer wraps around.
    """
    element = element_type(stored)
    if value.type.element == element:
        return value
    if stored is data_type.boolean:
        return value.equals(0).equals(0).cast("zext", element)
    if not value.type.is_float:
        return value.cast("trunc", element)
    # An f64 that went by way of f32 would be rounded twice.
    if stored is data_type.f16 and value.k.converts_f16 and value.type.element == "float":
        return value.cast("fptrunc", "half").cast("bitcast", element)
    if stored is data_type.bf16 and value.type.element == "float":
        return _gathered(_as_bf16(value), element)
    if stored in _NARROW:
        return _encode(value, _NARROW[stored])
    if stored in _FLOAT_NAMES:
        return value.cast("fptrunc" if stored is data_type.f32 else "fpext", element)
    if stored in _LONG:
        raise UnimplementedError(f"floating-point results cannot be stored as {stored.name}")
    if stored is data_type.s32:
        value = value.cast("fpext", "double")
    biased = _saturated(value, stored) + no_fraction(value.type.element)
    return _gathered(biased.cast("bitcast", f"i{value.type.bits}"), element)


def round_trip(value: Value, stored: Element, compute: Element) -> Value:
    """What storing and loading again would give. The usual types need not leave their lanes."""
    if compute is data_type.f32 and stored is data_type.bf16:
        return (_as_bf16(value) << 16).cast("bitcast", "float")
    if value.type.is_float and stored in (data_type.u8, data_type.s8):
        bias = no_fraction(value.type.element)
        return _saturated(value, stored) + bias - bias
    return widen(narrow(value, stored), stored, compute)


def no_fraction(element: str) -> float:
    """Adding this to a far smaller number rounds that, and leaves it in the lowest bits."""
    return 1.5 * 2.0 ** FORMATS[element].fraction_bits


def _saturated(value: Value, stored: Element) -> Value:
    span = 1 << (8 * stored.itemsize)
    low = 0 if stored in _UNSIGNED else -span // 2
    if low != 0:  # Otherwise the next line already turns NaN into 0.
        value = value.where(value.equals(value), 0)
    value = value.where(value > low, low)
    return value.where(value < low + span - 1, low + span - 1)


def _as_bf16(value: Value) -> Value:
    """An f32's upper half, rounded, in the lower half of its lane."""
    bits = value.cast("bitcast", "i32")
    half = ((bits >> 16) & 1) + 0x7FFF  # Adding it rounds ties to even.
    return ((bits + half) >> 16).where(value.equals(value), 0x7FC0)


def _spread(value: Value, at_top: bool = False) -> Value:
    """Each integer in 32 bits, whose others are zero."""
    size = value.type.bits // 8
    if not value.k.has_halves or value.type.lanes != 8:
        whole = value.cast("zext", "i32")
        return whole << (32 - 8 * size) if at_top else whole
    # A load can fill both halves for nothing. The fence keeps LLVM from undoing that.
    both = value.bitcast("double", size).shuffle([*range(size)] * (4 // size))
    data = both.intrinsic("arithmetic.fence").bitcast("i8", 32)
    order: list[int] = []
    for lane in range(8):
        first, zeros = lane // 4 * 16 + lane * size, [32] * (4 - size)
        own = [*range(first, first + size)]
        order += zeros + own if at_top else own + zeros
    return data.shuffle(order, data.like(0)).bitcast("i32", 8)


def _gathered(value: Value, element: str) -> Value:
    """The lowest bits of each integer."""
    if not value.k.has_halves or value.type != Type("i32", 8) or element == "i32":
        return value.cast("trunc", element)
    size = Type(element).bits // 8
    half = [4 * lane + byte for lane in range(4) for byte in range(size)] * (4 // size)
    within = value.bitcast("i8", 32).shuffle([*half, *(16 + at for at in half)])
    halves = within.bitcast("float", 8).intrinsic("arithmetic.fence")
    return halves.shuffle([*range(size), *range(4, 4 + size)]).bitcast(element, 8)


def _truncated(value: Value, element: str) -> Value:
    """Rounds toward zero. What does not fit gives the lowest integer, as it does on x86."""
    limit = 2.0 ** (int(element[1:]) - 1)
    if element == "i64":  # The upper half of u64 has the bits of the negative numbers.
        value = (value - 2 * limit).where((value >= limit) & (value < 2 * limit), value)
    return value.where(abs(value) < limit, -limit).cast("fptosi", element)


def _decode(value: Value, small: FloatFormat) -> Value:
    single = FORMATS["float"]
    if small.exponent_bits == single.exponent_bits:
        return _spread(value, at_top=True).cast("bitcast", "float")
    bits, shift = value.cast("zext", "i32"), single.fraction_bits - small.fraction_bits
    magnitude = bits & ((1 << small.sign_position) - 1)
    normal = (magnitude << shift) + ((single.bias - small.bias) << single.fraction_bits)
    subnormal = magnitude.cast("sitofp", "float") * 2.0 ** (1 - small.bias - small.fraction_bits)
    result = normal.where(magnitude >= (1 << small.fraction_bits), subnormal.cast("bitcast", "i32"))
    result = result.where(magnitude < small.infinity, normal | single.infinity)
    sign = (bits >> small.sign_position) << single.sign_position
    return (result | sign).cast("bitcast", "float")


def _encode(value: Value, small: FloatFormat) -> Value:
    wide, integer = FORMATS[value.type.element], f"i{value.type.bits}"
    shift, rebias = wide.fraction_bits - small.fraction_bits, wide.bias - small.bias
    bits = value.cast("bitcast", integer)
    half = ((bits >> shift) & 1) + (1 << (shift - 1)) - 1  # Adding it rounds ties to even.
    quiet_nan = small.infinity | (1 << (small.fraction_bits - 1))
    magnitude = bits & ((1 << wide.sign_position) - 1)
    result = (magnitude + half - (rebias << wide.fraction_bits)) >> shift
    # Adding this number leaves a subnormal result, rounded, in the lowest bits.
    anchor = value.like(2.0 ** (1 - small.bias + shift))
    anchored = magnitude.cast("bitcast", value.type.element) + anchor
    subnormal = anchored.cast("bitcast", integer) - anchor.cast("bitcast", integer)
    result = result.where(magnitude >= ((rebias + 1) << wide.fraction_bits), subnormal)
    result = result.where(result < small.infinity, small.infinity)
    result = result.where(value.equals(value), quiet_nan)
    return (result | ((bits >> wide.sign_position) << small.sign_position)).cast("trunc", "i16")
