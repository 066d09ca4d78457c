"""Elementwise operators, with PyTorch's rules for types."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.core import traced_math
from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.graph.tracer import Tracer
from jitdnn.torch.backend.translation import gradient_of, lifted, overloads, translates
from jitdnn.torch.tensors import numpy_type

aten = torch.ops.aten


def _in_type(dtype: Any, operands: Any) -> list[Any]:
    return [x.astype(dtype, copy=False) if type(x) is Tracer else x for x in operands]


def _arithmetic(function: Callable[..., Any], *operands: Any, dtype: Any, **settings: Any) -> Any:
    """Tensors take the result's type, and are then widened."""
    if Tracer not in map(type, operands):
        operands = lifted(operands[0]), *operands[1:]
    return function(*_in_type(wide_type(dtype), _in_type(dtype, operands)), **settings)


def _comparison(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """A tensor with no axes, like a number, counts only by its kind."""
    stand_ins = [
        torch.empty((1,) * min(x.ndim, 1), dtype=getattr(torch, x.dtype.name), device="meta")
        if type(x) is Tracer
        else x.__class__()
        for x in (a, b)
    ]
    dtype = numpy_type(torch.result_type(*stand_ins))
    if type(b) is int and dtype.kind in "iu":  # It wraps if it is too large for the type.
        b = int(np.int64(b).astype(dtype))
    return function(*_in_type(dtype, (a, b)))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    steps = [(np.maximum, low), (np.minimum, high)]
    return reduce(lambda x, step: x if step[1] is None else step[0](x, step[1]), steps, x)


def _formula(name: str) -> Callable[[Any], Any]:
    return lambda x: compute(name, getattr(traced_math, name), x, dtype=x.dtype)


def _dividing(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """Integers cannot be divided by 0."""
    if lifted(a).dtype.kind != "f" and lifted(b).dtype.kind != "f":
        if type(b) is Tracer:
            check_range(b == 0, 0, 0, 0, RuntimeError, "ZeroDivisionError")
        elif b == 0:
            raise UnimplementedError("an integer is divided by 0")
    return function(a, b)


def _truncated_quotient(a: Any, b: Any) -> Any:
    if "f" in (lifted(a).dtype.kind, lifted(b).dtype.kind):
        return np.trunc(a / b)
    return (a - np.fmod(a, b)) // b


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    return _dividing(np.floor_divide if rounding_mode == "floor" else _truncated_quotient, a, b)


def _power(base: Any, exponent: Any) -> Any:
    """PyTorch takes this one for `rsqrt`, which differs at minus zero and minus infinity."""
    return 1 / np.sqrt(base) if type(exponent) is float and exponent == -0.5 else base**exponent


def _hardtanh(x: Any, low: float = -1, high: float = 1) -> Any:
    return ops.hardtanh(x, low, high) if x.dtype.kind == "f" else _clamp(x, int(low), int(high))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return np.where(x > 0, _scaled(x, scale), np.expm1(_scaled(x, input_scale)) * (alpha * scale))


_AS_IN_NUMPY = (
    "abs ceil cos cosh exp exp2 expm1 floor fmax fmin log log10 log1p log2 maximum minimum "
    "reciprocal sin sinh sqrt tan trunc copysign hypot logaddexp acos acosh asin asinh atan "
    "atanh atan2 round bitwise_and bitwise_or bitwise_xor "
    "bitwise_left_shift bitwise_right_shift"
)
_ACTIVATIONS = "leaky_relu gelu silu mish hardswish hardsigmoid sigmoid tanh softplus"
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(ops, name) for name in _ACTIVATIONS.split()},
    **{
        f"{name}_backward": partial(gradient_of, getattr(ops, name))
        for name in ("gelu", "silu", "mish", "hardtanh", "hardswish", "hardsigmoid", "softplus")
    },
    **{
        name: partial(_dividing, getattr(np, name))
        for name in ("floor_divide", "fmod", "remainder")
    },
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": np.multiply,
    "div": _divide,
    "true_divide": np.divide,
    "neg": np.negative,
    "bitwise_not": np.invert,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "pow": _power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": lambda x: x if x.dtype == np.bool_ else np.where(x == x, np.sign(x), 0),
    "erf": _formula("erf"),
    "erfc": _formula("erfc"),
    "clamp": _clamp,
    "relu": lambda x: ops.relu(x) if x.dtype.kind == "f" else np.maximum(x, 0),
    "hardtanh": _hardtanh,
    "elu": _elu,
    "threshold_backward": lambda dy, x, threshold: np.where(x <= threshold, 0, dy),
    "tanh_backward": lambda dy, y: dy * (1 - y * y),
    "sigmoid_backward": lambda dy, y: dy * (y * (1 - y)),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_LOGIC = "logical_and logical_or logical_xor logical_not isnan isinf signbit"

for _name, _function in _ARITHMETIC.items():
    translates(*overloads(_name))(partial(_arithmetic, _function))
for _name, _function in _COMPARISONS.items():
    translates(*overloads(_name))(partial(_comparison, _function))
for _name in _LOGIC.split():
    translates(*overloads(_name))(partial(lambda ufunc, *x: ufunc(*x), getattr(np, _name)))
translates(aten.div.Tensor_mode, aten.div.Scalar_mode)(partial(_arithmetic, _divide))
translates(aten.round.decimals)(partial(_arithmetic, np.round))


@translates(aten.where.self)
def where(condition: Any, a: Any, b: Any, *, dtype: Any) -> Any:
    return np.where(condition, *_in_type(dtype, (a, b)))
