"""Elementwise operators. A result has the type of the first input, unless it is a condition."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from jitdnn import ops
from jitdnn.core import traced_math
from jitdnn.core.data_types import is_float, wide_type
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays.computing import compute
from jitdnn.onnx.translation import Role, choice, translates
from jitdnn.onnx.values import check_broadcast, type_of

_AS_IN_NUMPY = """
    Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Expm1 IsNaN Log Log1p Reciprocal Sign Sin Sinh Tan
"""
_LARGEST = float(np.finfo(np.float32).max)
_UNARY: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name.lower()) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(ops, name.lower()) for name in ("Sigmoid", "Tanh", "Softsign", "Mish")},
    "Round": np.rint,
    "BitwiseNot": np.invert,
    "HardSwish": ops.hardswish,
    "Softplus": lambda x: ops.softplus(x, threshold=40),
    "Relu": lambda x: ops.relu(x) if is_float(x.dtype) else np.maximum(x, 0),
}
# These also serve arithmetic on sizes.
_UNARY_ON_SIZES: dict[str, Callable[[Any], Any]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Sqrt": np.sqrt,
    "Not": np.logical_not,
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}


def _unary(function: Callable[[Any], Any], x: Any) -> Any:
    return function(x)


def _binary(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return function(a, b)


def _variadic(function: Callable[[Any, Any], Any], *inputs: Any) -> Any:
    return reduce(function, inputs)


for _name, _one in _UNARY.items():
    translates(_name)(partial(_unary, _one))
for _name, _one in _UNARY_ON_SIZES.items():
    translates(_name, role=Role.FOLDS)(partial(_unary, _one))
for _name, _two in _BINARY.items():
    translates(_name, role=Role.FOLDS)(partial(_binary, _two))
for _name, _two in ("Max", np.maximum), ("Min", np.minimum), ("Sum", np.add):
    translates(_name, role=Role.FOLDS)(partial(_variadic, _two))


@translates("Erf")
def erf(x: Any) -> Any:
    if not is_float(x.dtype):  # Opset 9 allowed them, and did not say how to round.
        raise UnimplementedError("jitdnn lacks Erf of integers")
    return compute("erf", traced_math.erf, x, dtype=x.dtype)


@translates("Mean")
def mean(*inputs: Any) -> Any:
    wide = (x.astype(wide_type(x.dtype), copy=False) for x in inputs)
    return (reduce(np.add, wide) / len(inputs)).astype(inputs[0].dtype, copy=False)


def _quotient_of_sizes(a: int, b: int) -> int:
    return abs(a) // abs(b) if (a < 0) == (b < 0) else -(abs(a) // abs(b))


@translates("Div", role=Role.FOLDS)
def divide(a: Any, b: Any) -> Any:
    """Integers round toward zero."""
    if is_float(a.dtype):
        return a / b
    if object in (a.dtype, b.dtype):
        return np.frompyfunc(_quotient_of_sizes, 2, 1)(a, b)
    return (a - remainder(a, b, fmod=1)) // b


@translates("Mod", role=Role.FOLDS)
def remainder(a: Any, b: Any, *, fmod: int = 0) -> Any:
    with np.errstate(divide="raise"):  # It concerns the integers that decide shapes.
        return np.fmod(a, b) if fmod else a % b


@translates("Pow")
def power(base: Any, exponent: Any) -> Any:
    dtype = base.dtype
    if is_float(dtype) and exponent.dtype != dtype:  # In 16 bits, an odd exponent may become even.
        base, exponent = (x.astype(wide_type(dtype), copy=False) for x in (base, exponent))
    return (base**exponent).astype(dtype, copy=False)


@translates("BitShift")
def shift(x: Any, bits: Any, *, direction: str) -> Any:
    return choice("direction", direction, {"LEFT": np.left_shift, "RIGHT": np.right_shift})(x, bits)


@translates("Where", role=Role.FOLDS)
def where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


@translates("Cast", role=Role.FOLDS)
def cast(x: Any, *, to: Any, saturate: int = 1, round_mode: str = "up") -> Any:
    """The last two concern only floats of 8 bits."""
    is_sizes = x.dtype == object and to == np.int64
    return x if is_sizes else x.astype(to, copy=False)


@translates("CastLike", role=Role.FOLDS)
def cast_like(x: Any, other: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, to=type_of(other))


@translates("IsInf")
def is_infinite(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@translates("Clip", since=11, role=Role.FOLDS)
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min.reshape(()))
    return x if max is None else np.minimum(x, max.reshape(()))


@translates("Clip")
def clip_to_attributes(x: Any, *, min: float = -_LARGEST, max: float = _LARGEST) -> Any:
    wide = x.astype(wide_type(x.dtype), copy=False)
    return np.minimum(np.maximum(wide, min), max).astype(x.dtype, copy=False)


@translates("LeakyRelu")
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return ops.leaky_relu(x, alpha)


@translates("PRelu")
def prelu(x: Any, slope: Any) -> Any:
    check_broadcast("slope", slope, x.shape)
    return np.where(x < 0, x * slope, x)


@translates("Elu")
def elu(x: Any, *, alpha: float = 1) -> Any:
    return ops.elu(x, alpha)


@translates("Selu")
def selu(
    x: Any, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Any:
    return gamma * ops.elu(x, alpha)


@translates("ThresholdedRelu")
def thresholded_relu(x: Any, *, alpha: float = 1) -> Any:
    """ONNX defines it as a function only from opset 18 on."""
    return np.where(x > alpha, x, np.zeros((), x.dtype))


@translates("Shrink")
def shrink(x: Any, *, bias: float = 0, lambd: float = 0.5) -> Any:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


@translates("HardSigmoid")
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.clip(alpha * x + beta, 0, 1).astype(x.dtype, copy=False)


@translates("Gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate)
