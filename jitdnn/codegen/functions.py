"""Elementary functions of vectors, as arithmetic: LLVM's own would call libm for each element.

All are within a few units in the last place, and right at the infinities and for NaN.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from jitdnn.codegen.value import Operand, Value

_LN2 = Fraction("0.69314718055994530941723212145817657")
# So few bits that its product with any exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = float(_LN2 - Fraction(_LN2_HIGH))


def maximum(x: Value, floor: Operand) -> Value:
    """NaN in `x` passes through."""
    return x.like(floor).where(x < floor, x)


def minimum(x: Value, ceiling: Operand) -> Value:
    """NaN in `x` passes through."""
    return x.like(ceiling).where(x > ceiling, x)


def exp(x: Value) -> Value:
    limit = (_bias(x) + _fraction_bits(x) + 3) * math.log(2)
    exponent, rest = _reduce(minimum(maximum(x, -limit), limit))
    # Two factors reach the subnormals and infinity, where one exponent field would wrap.
    half = exponent.k.define(exponent.type, f"ashr {exponent}, {exponent.like(1).name}")
    return (rest + 1) * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def expm1(x: Value) -> Value:
    # Past these bounds the 1 is all of the result, or none of it.
    bound = (_fraction_bits(x) + 3) * math.log(2)
    return _bounded_expm1(minimum(maximum(x, -bound), bound)).where(x < bound, exp(x))


def tanh(x: Value) -> Value:
    rise = _bounded_expm1(minimum(abs(x) * 2, (_fraction_bits(x) + 3) * math.log(2)))
    return (rise / (rise + 2)).intrinsic("copysign", x)


def logistic(x: Value) -> Value:
    decay = exp(-abs(x))
    return decay.where(x < 0, 1) / (decay + 1)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.like(coefficient).add_product(total, x)
    return total


def _bounded_expm1(x: Value) -> Value:
    exponent, rest = _reduce(x)
    scale = _power_of_two(exponent, x)
    return (scale - 1).add_product(scale, rest)


def _reduce(x: Value) -> tuple[Value, Value]:
    """The integer n and the number r for which e**x = 2**n * (1 + r), with r small."""
    # Adding this rounds to an integer, and leaves that in the lowest bits.
    anchor, integer = x.like(1.5 * 2.0 ** _fraction_bits(x)), f"i{x.type.bits}"
    anchored = anchor.add_product(x, 1 / math.log(2))
    n = anchored - anchor
    small = x.add_product(n, -_LN2_HIGH).add_product(n, -_LN2_LOW)
    series = [1 / math.factorial(power) for power in range(2, 8 if x.type.bits == 32 else 14)]
    rest = small.add_product(small * small, polynomial(small, series))
    return anchored.cast("bitcast", integer) - anchor.cast("bitcast", integer), rest


def _power_of_two(exponent: Value, like: Value) -> Value:
    return (exponent + _bias(like) << _fraction_bits(like)).cast("bitcast", like.type.element)


def _fraction_bits(x: Value) -> int:
    return 23 if x.type.bits == 32 else 52


def _bias(x: Value) -> int:
    return 127 if x.type.bits == 32 else 1023
