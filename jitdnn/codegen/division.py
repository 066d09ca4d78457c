"""Whole quotients and remainders, of integers and of floats, by NumPy's rules.

An integer over 0 gives 0, and the lowest over -1 wraps around. No division raises a signal.
"""

import math
from typing import cast

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.functions import rint
from jitdnn.codegen.value import Value


def floor_divide(a: Value, b: Value) -> Value:
    if not a.type.is_float:
        quotient = _quotient(a, b)
        return (quotient - 1).where(_overshoots(a - quotient * b, b), quotient)
    rest = fmod(a, b)
    quotient = rint((a - rest) / b)
    quotient = (quotient - 1).where(_overshoots(rest, b), quotient)
    return (a / b).where(b.equals(0), quotient.intrinsic("copysign", a / b))


def remainder(a: Value, b: Value) -> Value:
    """It has the sign of `b`."""
    rest = fmod(a, b)
    rest = (rest + b).where(_overshoots(rest, b), rest)
    return rest.intrinsic("copysign", b) if a.type.is_float else rest


def fmod(a: Value, b: Value) -> Value:
    """It has the sign of `a`, and is exact."""
    if not a.type.is_float:
        return (a - _quotient(a, b) * b).where(b.equals(0).equals(0), 0)
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    rest = _long_division(abs(a).where(is_defined, 0), abs(b).where(is_defined, 1))
    return rest.intrinsic("copysign", a).where(is_defined, math.nan)


def unsigned_floor_divide(a: Value, b: Value) -> Value:
    return b.where(b.equals(0), _divided("udiv", a, b.like(1).where(b.equals(0), b)))


def unsigned_remainder(a: Value, b: Value) -> Value:
    return _divided("urem", a, b.like(1).where(b.equals(0), b))


def _quotient(a: Value, b: Value) -> Value:
    """Rounded toward zero. The two divisors that could raise a signal multiply instead."""
    is_unsafe = b.equals(0) | b.equals(-1)
    return (a * b).where(is_unsafe, _divided("sdiv", a, b.like(1).where(is_unsafe, b)))


def _divided(instruction: str, a: Value, b: Value) -> Value:
    return a.k.define(a.type, f"{instruction} {a}, {b.name}")


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether a quotient that was rounded toward zero lies above the true one."""
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _long_division(dividend: Value, divisor: Value) -> Value:
    """The remainder, for positive numbers. Each subtraction is exact, and gives one bit."""
    k = cast(Builder, dividend.k)
    rest, multiple = k.variable(dividend), k.variable(divisor)
    with k.forever("double") as leave_if:
        fits = multiple.get() * 2 <= dividend
        leave_if(fits.any().equals(0))
        multiple.set((multiple.get() * 2).where(fits, multiple.get()))
    with k.forever("halve") as leave_if:
        leave_if((rest.get() >= divisor).any().equals(0))
        rest.set((rest.get() - multiple.get()).where(rest.get() >= multiple.get(), rest.get()))
        multiple.set((multiple.get() * 0.5).where(multiple.get() > divisor, divisor))
    return rest.get()
