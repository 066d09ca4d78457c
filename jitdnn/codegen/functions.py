"""Elementary functions of vectors, as arithmetic: LLVM's own would call libm for each element.

All are within a few units in the last place, and right at the infinities and for NaN.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from jitdnn.codegen.conversion import FORMATS, FloatFormat
from jitdnn.codegen.erfc_fit import erfc_ratio
from jitdnn.codegen.value import Operand, Value

_LN2 = Fraction("0.69314718055994530941723212145817657")
# ln 2 is split in two. The high part has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = float(_LN2 - Fraction(LN2_HIGH))


def maximum(x: Value, floor: Operand) -> Value:
    """NaN in `x` passes through."""
    return x.like(floor).where(x < floor, x)


def minimum(x: Value, ceiling: Operand) -> Value:
    """NaN in `x` passes through."""
    return x.like(ceiling).where(x > ceiling, x)


def larger(a: Value, b: Value) -> Value:
    """NaN in either passes through. Of two zeros it gives `b`, as NumPy does."""
    return b.where((a <= b) | b.equals(b).equals(0), a)


def smaller(a: Value, b: Value) -> Value:
    return b.where((a >= b) | b.equals(b).equals(0), a)


def rint(x: Value) -> Value:
    """The nearest integer, or the even one of two. LLVM's own needs a library before SSE 4.1."""
    no_fraction = 2.0 ** _format(x).fraction_bits
    rounded = (abs(x) + no_fraction - no_fraction).intrinsic("copysign", x)
    return rounded.where(abs(x) < no_fraction, x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest - 1).where(nearest > x, nearest)


def exp(x: Value, excess: Value | None = None) -> Value:
    """`excess` is what rounding took from x, if that is known."""
    limit = _exp_limit(x)
    exponent, rest = _reduce(minimum(maximum(x, -limit), limit), excess)
    # 2**n is applied in two halves, since n may not fit an exponent field near 0 and infinity.
    half = exponent.signed_shift(1)
    return (rest + 1) * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def exp_of_nonpositive(x: Value) -> Value:
    """Quicker than `exp`. Nothing overflows, so adding 64 keeps the exponent in range."""
    exponent, rest = _reduce(maximum(x, -_exp_limit(x)))
    scale = _power_of_two(exponent + 64, x)
    return scale.add_product(scale, rest) * 2.0**-64


def expm1(x: Value) -> Value:
    # Below -bound the result rounds to -1, and above +bound it rounds to exp(x).
    bound = (_format(x).fraction_bits + 3) * math.log(2)
    result = _bounded_expm1(minimum(maximum(x, -bound), bound)).where(x < bound, exp(x))
    return result.intrinsic("copysign", x)


def tanh(x: Value) -> Value:
    growth = _bounded_expm1(minimum(abs(x) * 2, 2 * _format(x).fraction_bits))
    return (growth / (growth + 2)).intrinsic("copysign", x)


def logistic(x: Value) -> Value:
    decay = exp_of_nonpositive(-abs(x))
    return decay.where(x < 0, 1) / (decay + 1)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def log(x: Value) -> Value:
    n, f = exponent_and_rest(x)
    return with_special_logs(_small_log1p(f).add_product(n, LN2_LOW).add_product(n, LN2_HIGH), x)


def log2(x: Value) -> Value:
    """Exact at the powers of two."""
    n, f = exponent_and_rest(x)
    return with_special_logs(n.add_product(_small_log1p(f), 1 / math.log(2)), x)


def exponent_and_rest(x: Value) -> tuple[Value, Value]:
    """n and f for which x = 2**n * (1 + f), with 1 + f between the square roots of 1/2 and 2."""
    fraction, integer = _format(x).fraction_bits, f"i{x.type.bits}"
    is_tiny = x < 2.0 ** (1 - _format(x).bias)
    bits = (x * 2.0**fraction).where(is_tiny, x).cast("bitcast", integer)
    offset = bits - x.like(math.sqrt(0.5)).cast("bitcast", integer)
    exponent = offset.signed_shift(fraction)
    f = (bits - (exponent << fraction)).cast("bitcast", x.type.element) - 1
    n = exponent.cast("trunc", "i32").cast("sitofp", x.type.element)
    return (n - fraction).where(is_tiny, n), f


def with_special_logs(logarithm: Value, x: Value) -> Value:
    """Puts it right where x is not positive or not finite."""
    logarithm = logarithm.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))
    return x.where(x.equals(math.inf), logarithm)


def _small_log1p(f: Value) -> Value:
    """log(1 + f) = 2 atanh(s), arranged so that f itself is the leading term."""
    s = f / (f + 2)
    odd_powers = range(3, 11 if f.type.bits == 32 else 23, 2)
    series = s * s * polynomial(s * s, [2 / power for power in odd_powers])
    return f.add_product(s, series - f)


def log1p(x: Value) -> Value:
    return _log1p(x).intrinsic("copysign", x)


def _log1p(x: Value) -> Value:
    """It loses the sign of a zero."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + lost.where(lost.equals(lost), 0)


def softplus(x: Value) -> Value:
    return maximum(x, 0) + _log1p(exp_of_nonpositive(-abs(x)))


def logaddexp(a: Value, b: Value) -> Value:
    gap = a.like(0).where(a.equals(b), -abs(a - b))  # Equal infinities have no difference.
    return larger(a, b) + _log1p(exp_of_nonpositive(gap))


def erfc(x: Value) -> Value:
    limit = math.sqrt(_exp_limit(x))
    z = minimum(abs(x), limit)
    above, below = erfc_ratio(4 if x.type.bits == 32 else 10, limit)
    # Taking 2**64 from the ratio and giving it to the exponential keeps its exponent in range.
    ratio = _by_parity(z, [each * 2.0**-64 for each in above]) / _by_parity(z, below)
    # exp would magnify the rounding error of z * z, so that error is found and corrected for.
    square = z * z
    if x.k.has_fma:
        excess = square.add_product(-z, z)
    else:
        anchor = 1.5 * 2.0 ** (_format(x).fraction_bits - 6)
        head = z + anchor - anchor
        excess = (square - head * head) - (z - head) * (z + head)
    exponent, rest = _reduce(-square, excess)
    tail = ratio.add_product(ratio, rest) * _power_of_two(exponent + 64, x)
    return (2 - tail).where(x < 0, tail)


def erf(x: Value) -> Value:
    terms = range(10 if x.type.bits == 32 else 18)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in terms]
    far = (1 - erfc(abs(x))).intrinsic("copysign", x)
    return (x * polynomial(x * x, series)).where(abs(x) < 0.9, far)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The coefficients go from the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.like(coefficient).add_product(total, x)
    return total


def _by_parity(x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial as its even and its odd part. Their shorter chains gather less error."""
    even, odd = (polynomial(x * x, coefficients[first::2]) for first in range(2))
    return even.add_product(odd, x)


def halves(x: Value) -> tuple[Value, Value]:
    """Two numbers whose sum is x, each with half of its bits."""
    mask = -1 << (_format(x).fraction_bits // 2 + 1)
    high = (x.cast("bitcast", f"i{x.type.bits}") & mask).cast("bitcast", x.type.element)
    return high, x - high


def _bounded_expm1(x: Value) -> Value:
    exponent, rest = _reduce(x)
    scale = _power_of_two(exponent, x)
    return (scale - 1).add_product(scale, rest)


def _reduce(x: Value, excess: Value | None = None) -> tuple[Value, Value]:
    """The integer n and the number r for which e**x = 2**n * (1 + r), with r small."""
    # Adding this rounds to an integer, and leaves that in the lowest bits.
    anchor, integer = x.like(1.5 * 2.0 ** _format(x).fraction_bits), f"i{x.type.bits}"
    anchored = anchor.add_product(x, 1 / math.log(2))
    n = anchored - anchor
    small = x.add_product(n, -LN2_HIGH).add_product(n, -LN2_LOW)
    if excess is not None:
        small += excess
    series = [1 / math.factorial(power) for power in range(2, 8 if x.type.bits == 32 else 14)]
    rest = small.add_product(small * small, polynomial(small, series))
    return anchored.cast("bitcast", integer) - anchor.cast("bitcast", integer), rest


def _power_of_two(exponent: Value, like: Value) -> Value:
    bits = (exponent + _format(like).bias) << _format(like).fraction_bits
    return bits.cast("bitcast", like.type.element)


def _exp_limit(x: Value) -> float:
    """Beyond this magnitude of `x`, exp gives zero or infinity."""
    return (_format(x).bias + _format(x).fraction_bits + 3) * math.log(2)


def _format(x: Value) -> FloatFormat:
    return FORMATS[x.type.element]
