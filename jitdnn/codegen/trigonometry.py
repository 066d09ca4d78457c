"""Sines, cosines and angles of vectors, within a few units in the last place for any argument."""

import math
import struct
from fractions import Fraction
from functools import cache
from typing import cast

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.functions import halves, larger, polynomial, rint, smaller
from jitdnn.codegen.value import Type, Value

# Up to here a count of quarter turns has 20 bits, so its product with 33 bits of pi is exact.
_LARGE = 1.5e6
# The largest f64 needs so many digits of 2 / pi, each of so many bits.
_DIGITS, _DIGIT_BITS = 48, 24


def sin(x: Value) -> Value:
    return _turned_sine(*_quarter_turns(x))


def cos(x: Value) -> Value:
    turns, rest = _quarter_turns(x)
    return _turned_sine(turns + 1, rest)


def arctan2(y: Value, x: Value) -> Value:
    near, far = smaller(abs(x), abs(y)), larger(abs(x), abs(y))
    slope = x.like(1).where(near.equals(far), near / far)
    slope = far.where(far.equals(0), slope)
    is_steep = slope > math.tan(math.pi / 8)
    small = ((slope - 1) / (slope + 1)).where(is_steep, slope)
    series = [(-1) ** n / (2 * n + 1) for n in range(9 if x.type.bits == 32 else 20)]
    angle = small * polynomial(small * small, series)
    angle = (angle + math.pi / 4).where(is_steep, angle)
    angle = (math.pi / 2 - angle).where(abs(y) > abs(x), angle)
    angle = (math.pi - angle).where(x.like(1).intrinsic("copysign", x) < 0, angle)
    return angle.intrinsic("copysign", y)


def _turned_sine(turns: Value, rest: Value) -> Value:
    terms = range(6 if rest.type.bits == 32 else 9)
    square, quadrant = rest * rest, _modulo_four(turns)
    sine = rest * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    result = cosine.where(abs(quadrant).equals(1), sine)
    return (-result).where((quadrant < 0) | (quadrant > 1), result)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """The whole n, less any multiple of 4, and the small r for which x = n * pi / 2 + r."""
    k, wide = x.k, x.cast("fpext", "double")
    count, rest, left = rint(wide * (2 / math.pi)), wide, _pi() / 2
    for bits in 32, 65, 118:
        part = Fraction(int(left * 2**bits), 2**bits)
        rest, left = rest.add_product(count, -float(part)), left - part
    results = k.variable(count), k.variable(wide.where(count.equals(0), rest))
    with k.when((is_large := abs(wide) > _LARGE).any()):
        for result, value in zip(results, _many_quarter_turns(wide), strict=True):
            result.set(value.where(is_large, result.get()))
    count, rest = (result.get().cast("fptrunc", x.type.element) for result in results)
    return count, rest


def _many_quarter_turns(x: Value) -> tuple[Value, Value]:
    """Multiplies by 2 / pi digit by digit. Every product is exact, and whole turns drop out."""
    k, fraction = cast(Builder, x.k), 2 / _pi()
    digits = [int(fraction * 2 ** (_DIGIT_BITS * (n + 1))) % 2**_DIGIT_BITS for n in range(_DIGITS)]
    k.bind(table := k.fresh("digits"), k.data(struct.pack(f"={_DIGITS}d", *digits)))
    parts = [k.variable(half) for half in halves(x)]
    count, high, low = (k.variable(x.like(0)) for _ in range(3))
    for place in k.range("digit", _DIGITS):
        digit = k.define(Type("double"), f"load double, {k.address(table, 8 * place)}")
        for part in parts:
            part.set(part.get() * 2.0**-_DIGIT_BITS)
            old, term = high.get(), _modulo_four(part.get() * digit.broadcast(x.type.lanes))
            total = old + term
            added = total - old
            low.set(low.get() + ((old - (total - added)) + (term - added)))
            count.set(count.get() + rint(total))
            high.set(total - rint(total))
    return count.get(), (high.get() + low.get()) * (math.pi / 2)


def _modulo_four(x: Value) -> Value:
    """From -2 to 2."""
    return x - rint(x * 0.25) * 4


@cache
def _pi() -> Fraction:
    """By Machin's formula, to more bits than the digits need."""
    one = 1 << (_DIGITS + 2) * _DIGIT_BITS

    def arccotangent(x: int) -> int:
        terms = range(one.bit_length() // 4)
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in terms)

    return Fraction(16 * arccotangent(5) - 4 * arccotangent(239), one)
