"""Each of NumPy's ufuncs as a formula of elements, for each kind of type that it takes."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.core.traced_math import exp, expm1, log, log1p, sqrt, where
from jitdnn.core.tracing import Traced, apply
from jitdnn.operators.eager import DType

Function = Callable[..., Traced]


def formula_of(ufunc: np.ufunc, dtype: DType) -> Function:
    """For operands of a type that NumPy has the ufunc for."""
    tables = [_INTEGERS, _ANY]
    if is_float(dtype):
        tables = [_FLOATS, _ANY]
    elif dtype == np.bool_:
        tables.insert(0, _BOOLEANS)
    elif dtype == np.uint64:
        tables.insert(0, _LONG_UNSIGNED)
    return next(table[ufunc] for table in tables if ufunc in table)


def in_signed_order(x: Traced) -> Traced:
    """Kernels hold a u64's bits in an s64. This maps the order of each type onto the other's."""
    return apply("bitwise_xor", x, -(2**63))


def _steps(*ufuncs: np.ufunc) -> dict[np.ufunc, Function]:
    """Those that are one operation of a formula, by the same name."""
    return {ufunc: partial(apply, ufunc.__name__) for ufunc in ufuncs}


def _copysign(a: Traced | float, b: Traced) -> Traced:
    return apply("copysign", a, b)


def _trunc(x: Traced) -> Traced:
    return _copysign(apply("floor", abs(x)), x)


def _sinh(x: Traced) -> Traced:
    """By the half angle, which neither cancels near 0 nor overflows early."""
    rise = expm1(abs(x) * 0.5)
    growth = rise + 1
    small = rise * (rise + 2) * (1 + 1 / (growth * growth)) * 0.5
    return where(x == 0, x, _copysign(where(rise > 1e9, growth * 0.5 * growth, small), x))


def _cosh(x: Traced) -> Traced:
    growth, decay = exp(x * 0.5), exp(x * -0.5)
    return growth * 0.5 * growth + decay * 0.5 * decay


def _arcsinh(x: Traced) -> Traced:
    size = abs(x)
    small = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return where(x == 0, x, _copysign(where(size > 1e9, log(size) + math.log(2), small), x))


def _arccosh(x: Traced) -> Traced:
    return where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def _hypot(a: Traced, b: Traced) -> Traced:
    """With no square that could overflow."""
    is_first = abs(a) >= abs(b)
    near, far = abs(where(is_first, b, a)), abs(where(is_first, a, b))
    length = where(near == 0, far, far * sqrt(1 + (near / far) ** 2))
    return where((far == math.inf) | (near == math.inf), math.inf, length)


def _cbrt(x: Traced) -> Traced:
    """A step of Newton's method makes up for the rounding of the exponent."""
    root = _copysign(apply("power", abs(x), 1 / 3), x)
    return where((x == 0) | (abs(x) == math.inf), root, root + (x / (root * root) - root) / 3)


def _in_unsigned_order(function: Function, a: Traced, b: Traced) -> Traced:
    return function(in_signed_order(a), in_signed_order(b))


COMPARISONS: dict[np.ufunc, Function] = {
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}
_ANY: dict[np.ufunc, Function] = {
    **COMPARISONS,
    **_steps(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.fmod),
    **_steps(np.maximum, np.minimum),
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.conjugate: operator.pos,
    np.absolute: abs,
    np.square: lambda x: x * x,
    np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, x))),
    np.fmax: lambda a, b: where(a != a, b, where(b != b, a, apply("maximum", a, b))),
    np.fmin: lambda a, b: where(a != a, b, where(b != b, a, apply("minimum", a, b))),
    np.isnan: lambda x: x != x,
    np.logical_and: operator.and_,
    np.logical_or: operator.or_,
    np.logical_xor: lambda a, b: (a & ~b) | (~a & b),
    np.logical_not: operator.invert,
}
_FLOATS: dict[np.ufunc, Function] = {
    **_steps(np.divide, np.power, np.sqrt, np.exp, np.log, np.log2, np.logaddexp, np.copysign),
    **_steps(np.sin, np.cos, np.tanh, np.arctan2, np.rint, np.floor),
    np.float_power: partial(apply, "power"),
    np.expm1: expm1,
    np.log1p: log1p,
    np.exp2: partial(apply, "power", 2),
    np.log10: lambda x: log(x) / math.log(10),
    np.reciprocal: lambda x: 1 / x,
    np.fabs: abs,
    np.ceil: lambda x: -apply("floor", -x),
    np.trunc: _trunc,
    np.tan: lambda x: apply("sin", x) / apply("cos", x),
    np.arctan: lambda x: apply("arctan2", x, 1),
    np.arcsin: lambda x: apply("arctan2", x, sqrt((1 - x) * (1 + x))),
    np.arccos: lambda x: apply("arctan2", sqrt((1 - x) * (1 + x)), x),
    np.sinh: _sinh,
    np.cosh: _cosh,
    np.arcsinh: _arcsinh,
    np.arccosh: _arccosh,
    np.arctanh: lambda x: (log1p(x) - log1p(-x)) * 0.5,
    np.hypot: _hypot,
    np.cbrt: _cbrt,
    np.heaviside: lambda x, at_zero: where(x == 0, at_zero, where(x == x, x > 0, x)),
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: x * (180 / math.pi)),
    np.isinf: lambda x: abs(x) == math.inf,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.signbit: lambda x: _copysign(1, x) < 0,
}
_INTEGERS: dict[np.ufunc, Function] = {
    **_steps(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift),
    **dict.fromkeys([np.floor, np.ceil, np.trunc], operator.pos),
    np.invert: lambda x: -1 - x,
    np.power: lambda a, b: where((b < 0) & (abs(a) != 1), 0, apply("integer_power", a, b)),
    np.reciprocal: lambda x: where(abs(x) == 1, x, 0),
    np.isinf: lambda x: x != x,
    np.isfinite: lambda x: x == x,
}
_BOOLEANS: dict[np.ufunc, Function] = {
    **dict.fromkeys([np.add, np.bitwise_or, np.maximum, np.fmax], operator.or_),
    **dict.fromkeys([np.multiply, np.bitwise_and, np.minimum, np.fmin], operator.and_),
    np.bitwise_xor: _ANY[np.logical_xor],
    np.invert: operator.invert,
}
_LONG_UNSIGNED: dict[np.ufunc, Function] = {
    **{ufunc: partial(_in_unsigned_order, function) for ufunc, function in COMPARISONS.items()},
    **dict.fromkeys(
        [np.maximum, np.fmax], lambda a, b: where(_in_unsigned_order(operator.gt, a, b), a, b)
    ),
    **dict.fromkeys(
        [np.minimum, np.fmin], lambda a, b: where(_in_unsigned_order(operator.lt, a, b), a, b)
    ),
    **dict.fromkeys([np.remainder, np.fmod], partial(apply, "unsigned_remainder")),
    np.floor_divide: partial(apply, "unsigned_floor_divide"),
    np.right_shift: partial(apply, "unsigned_right_shift"),
    np.power: partial(apply, "integer_power"),
    np.absolute: operator.pos,
    np.sign: lambda x: x != 0,
    np.reciprocal: lambda x: x == 1,
}
UFUNCS = [*{**_ANY, **_FLOATS, **_INTEGERS}]
