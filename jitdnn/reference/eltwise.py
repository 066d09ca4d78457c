"""Each eltwise algorithm and its derivative, by name without the `eltwise_`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen

_erfc = np.vectorize(math.erfc, otypes=[float])
_ROOT = math.sqrt(2 / math.pi)


def _logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _within(x: Any, low: float, high: float) -> Any:
    return np.where((x > low) & (x <= high), 1, 0)


def _gelu_gate(x: Any) -> Any:
    return _logistic(2 * _ROOT * (x + 0.044715 * x**3))


def _mish_gate(x: Any) -> Any:
    return np.tanh(np.logaddexp(x, 0))


# Each function of x, alpha and beta, and then its derivative.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "relu": (
        lambda x, a, b: np.where(x > 0, x, a * x),
        lambda x, a, b: np.where(x > 0, 1, a) if a else np.where(x <= 0, 0, 1),
    ),
    "elu": (
        lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
        lambda x, a, b: np.where(x > 0, 1, a * np.exp(x)),
    ),
    "tanh": (lambda x, a, b: np.tanh(x), lambda x, a, b: np.cosh(x) ** -2),
    "logistic": (lambda x, a, b: _logistic(x), lambda x, a, b: _logistic(x) * _logistic(-x)),
    "square": (lambda x, a, b: x * x, lambda x, a, b: 2 * x),
    "abs": (lambda x, a, b: np.abs(x), lambda x, a, b: np.sign(x)),
    "exp": (lambda x, a, b: np.exp(x), lambda x, a, b: np.exp(x)),
    "linear": (lambda x, a, b: a * x + b, lambda x, a, b: a),
    "sqrt": (lambda x, a, b: np.sqrt(x), lambda x, a, b: 0.5 / np.sqrt(x)),
    "log": (lambda x, a, b: np.log(x), lambda x, a, b: 1 / x),
    "soft_relu": (lambda x, a, b: np.logaddexp(a * x, 0) / a, lambda x, a, b: _logistic(a * x)),
    "bounded_relu": (lambda x, a, b: np.clip(x, 0, a), lambda x, a, b: _within(x, 0, a)),
    "clip": (lambda x, a, b: np.clip(x, a, b), lambda x, a, b: _within(x, a, b)),
    "gelu": (
        lambda x, a, b: x * _gelu_gate(x),
        lambda x, a, b: (
            _gelu_gate(x) * (1 + x * _gelu_gate(-x) * 2 * _ROOT * (1 + 0.134145 * x * x))
        ),
    ),
    "gelu_erf": (
        lambda x, a, b: x * _erfc(-x / math.sqrt(2)) / 2,
        lambda x, a, b: (_erfc(-x / math.sqrt(2)) + x * _ROOT * np.exp(-x * x / 2)) / 2,
    ),
    "swish": (
        lambda x, a, b: x * _logistic(a * x),
        lambda x, a, b: _logistic(a * x) * (1 + a * x * _logistic(-a * x)),
    ),
    "mish": (
        lambda x, a, b: x * _mish_gate(x),
        lambda x, a, b: _mish_gate(x) + x * (1 - _mish_gate(x) ** 2) * _logistic(x),
    ),
    "hardswish": (
        lambda x, a, b: x * np.clip(a * x + b, 0, 1),
        lambda x, a, b: np.select([a * x + b <= 0, a * x + b >= 1], [0, 1], 2 * a * x + b),
    ),
    "hardsigmoid": (
        lambda x, a, b: np.clip(a * x + b, 0, 1),
        lambda x, a, b: np.where((a * x + b > 0) & (a * x + b < 1), a, 0),
    ),
    "pow": (lambda x, a, b: a * x**b, lambda x, a, b: a * b * x ** (b - 1) if b else 0),
    "round": (lambda x, a, b: np.rint(x), lambda x, a, b: 0),
    "clip_v2": (lambda x, a, b: np.clip(x, a, b), lambda x, a, b: (x > a) & (x < b)),
}
NAMES = tuple(_FUNCTIONS)
# These have a second name with this suffix, for the same function and derivative.
USING_DST = "relu", "elu", "tanh", "logistic", "exp", "sqrt", "clip_v2"
SUFFIX = "_use_dst_for_bwd"


def parameters(name: str, alpha: float, beta: float) -> tuple[float, float]:
    """Alpha and beta as oneDNN 3 spells them: here, zeros stand for the usual function."""
    if name == "soft_relu" and alpha == 0:
        return 1.0, beta
    if name == "hardswish" and alpha == beta == 0:
        return 1 / 6, 0.5
    return alpha, beta


def forward(name: str, src: ArrayLike, alpha: float = 0, beta: float = 0) -> Values:
    with np.errstate(all="ignore"):
        function, _ = _FUNCTIONS[name.removesuffix(SUFFIX)]
        return widen(function(widen(src), *parameters(name, alpha, beta)))


def backward(
    name: str, src: ArrayLike, diff_dst: ArrayLike, alpha: float = 0, beta: float = 0
) -> Values:
    with np.errstate(all="ignore"):
        _, derivative = _FUNCTIONS[name.removesuffix(SUFFIX)]
        slope = derivative(widen(src), *parameters(name, alpha, beta))
        return widen(widen(diff_dst) * slope)
