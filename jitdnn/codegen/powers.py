"""x**y for vectors of floats, with C's results for zeros, infinities and negative bases."""

import math

from jitdnn.codegen import functions
from jitdnn.codegen.functions import LN2_HIGH, LN2_LOW, halves, rint
from jitdnn.codegen.value import Value


def power(x: Value, y: Value) -> Value:
    """exp would magnify the rounding error of y * log(x), so that is kept in two parts."""
    high, low = _log_in_two_parts(abs(x))
    exponent = y * high
    excess = _product_error(y, high).add_product(y, low).where(abs(exponent) < 1000, 0)
    magnitude = x.like(1).where(abs(x).equals(1) | y.equals(0), functions.exp(exponent, excess))
    is_whole = rint(y).equals(y)
    is_odd = is_whole & (rint(y * 0.5) * 2).equals(y).equals(0)
    signed = magnitude.intrinsic("copysign", x).where(is_odd, magnitude)
    return x.like(math.nan).where((x < 0) & (x > -math.inf) & is_whole.equals(0), signed)


def _log_in_two_parts(x: Value) -> tuple[Value, Value]:
    """As `functions.log`, with about six more bits in the sum of the two."""
    n, f = functions.exponent_and_rest(x)
    s = f / (f + 2)
    s_error = (f - s * 2 - s * f - _product_error(s, f)) / (f + 2)
    series = [2 / odd for odd in range(3, 13 if x.type.bits == 32 else 25, 2)]
    tail = (s_error * 2).add_product(s * s * s, functions.polynomial(s * s, series))
    head = n * LN2_HIGH + s * 2
    tail = (n * LN2_HIGH - head + s * 2 + tail).add_product(n, LN2_LOW)
    high = head + tail
    return functions.with_special_logs(high, x), head - high + tail


def _product_error(a: Value, b: Value) -> Value:
    """What rounding took from a * b."""
    if a.k.has_fma:
        return (-(a * b)).add_product(a, b)
    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low
