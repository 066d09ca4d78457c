"""Shifts and powers of integer vectors, with a result for every operand."""

from typing import cast

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.value import Value


def left_shift(x: Value, bits: Value) -> Value:
    """A shift that is negative or too long leaves no bit, as in NumPy."""
    return (x << bits).where(_is_short(bits), 0)


def unsigned_right_shift(x: Value, bits: Value) -> Value:
    return (x >> bits).where(_is_short(bits), 0)


def right_shift(x: Value, bits: Value) -> Value:
    return x.signed_shift(bits.where(_is_short(bits), bits.type.bits - 1))


def integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring, with the exponent's bits as an unsigned number."""
    k = cast(Builder, base.k)
    product, square, rest = k.variable(base.like(1)), k.variable(base), k.variable(exponent)
    with k.forever("power") as leave_if:
        leave_if(rest.get().equals(0).equals(0).any().equals(0))
        product.set(product.get() * square.get().where((rest.get() & 1) > 0, 1))
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    return product.get()


def _is_short(bits: Value) -> Value:
    return (bits & -bits.type.bits).equals(0)
