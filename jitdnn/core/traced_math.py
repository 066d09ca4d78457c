"""Functions of traced values, most of which `jitdnn.math` offers. NaN passes through them."""

from jitdnn.core.data_types import data_type
from jitdnn.core.tracing import Cast, Number, Traced, apply


def where(condition: Number, a: Number, b: Number) -> Traced:
    """`a` where the condition holds, and `b` elsewhere. Both are computed."""
    return apply("where", condition, a, b)


def maximum(a: Number, b: Number) -> Traced:
    """The larger of the two. Where they are equal, the derivative is that of `b`."""
    return _choose(a, b, apply("at_most", a, b))


def minimum(a: Number, b: Number) -> Traced:
    """The smaller of the two. Where they are equal, the derivative is that of `b`."""
    return _choose(a, b, apply("at_most", b, a))


def _choose(a: Number, b: Number, takes_b: Traced) -> Traced:
    may_be_nan = isinstance(b, Traced) or b != b
    return where(takes_b | ~apply("equal", b, b) if may_be_nan else takes_b, b, a)


def cast(x: Number, dtype: data_type) -> Traced:
    """The nearest value that the type has. Integers saturate, and NaN becomes 0."""
    return apply(Cast(dtype), x)


def relu(x: Number) -> Traced:
    """The larger of x and 0."""
    return maximum(x, 0)


def sqrt(x: Number) -> Traced:
    """The square root."""
    return apply("sqrt", x)


def exp(x: Number) -> Traced:
    """e**x."""
    return apply("exp", x)


def exp_of_nonpositive(x: Number) -> Traced:
    """e**x for x up to 0, which takes fewer instructions."""
    return apply("exp_of_nonpositive", x)


def expm1(x: Number) -> Traced:
    """e**x - 1, accurate near 0."""
    return apply("expm1", x)


def log(x: Number) -> Traced:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Number) -> Traced:
    """log(1 + x), accurate near 0."""
    return apply("log1p", x)


def tanh(x: Number) -> Traced:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def logistic(x: Number) -> Traced:
    """1 / (1 + e**-x), also called the sigmoid."""
    return apply("logistic", x)


def softplus(x: Number) -> Traced:
    """log(1 + e**x), without overflow."""
    return apply("softplus", x)


def erf(x: Number) -> Traced:
    """The error function."""
    return apply("erf", x)


def erfc(x: Number) -> Traced:
    """1 - erf(x), accurate for large x."""
    return apply("erfc", x)
