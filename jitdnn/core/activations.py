"""DNNL's elementwise algorithms, as functions that can be traced."""

from collections.abc import Callable
from math import inf, pi, sqrt
from typing import NamedTuple

from jitdnn.core import traced_math as m
from jitdnn.core.enums import algorithm
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.tracing import Number, Traced

Function = Callable[[Traced, float, float], Number]
# Parameters that are left at 0 stand for the usual function. Its own form has exact kinks.
_USUAL_HARDSWISH = (0, 0), (1 / 6, 0.5)


class Activation(NamedTuple):
    """Functions of x, alpha and beta. The derivative is stated only where tracing would miss it.

    That is at a kink, where DNNL has a convention, or where a limit would come out as NaN.
    """

    function: Function
    derivative: Function | None = None


def _gated(x: Traced, gate: Traced) -> Traced:
    """x * gate, which is 0 where the gate has closed on an infinite x."""
    return m.where(gate == 0, 0, x * gate)


def _gated_slope(x: Traced, gate: Traced, gate_slope: Traced) -> Traced:
    return gate + _gated(x, gate_slope)


def _gelu_gate(x: Traced) -> Traced:
    # (1 + tanh(u)) / 2, without the cancellation.
    return m.logistic(2 * sqrt(2 / pi) * (x + 0.044715 * x * x * x))


def _gelu_slope(x: Traced, alpha: float, beta: float) -> Traced:
    gate = _gelu_gate(x)
    return _gated_slope(x * (2 * sqrt(2 / pi)) * (1 + 0.134145 * x * x), gate, gate * (1 - gate))


def _normal_cdf(x: Traced) -> Traced:
    return m.erfc(x * -sqrt(0.5)) * 0.5


def _swish_gate(x: Traced, alpha: float) -> Traced:
    return m.logistic(x * alpha if alpha else 0)


def _swish_slope(x: Traced, alpha: float, beta: float) -> Traced:
    gate = _swish_gate(x, alpha)
    return _gated_slope(x * alpha, gate, gate * (1 - gate)) if alpha else gate


def _mish_gate(x: Traced) -> Traced:
    # tanh(softplus(x)) with one exponential. It is 1 long before the square overflows.
    e = m.exp(m.minimum(x, 20))
    return e * (e + 2) / (e * (e + 2) + 2)


def _mish_slope(x: Traced, alpha: float, beta: float) -> Traced:
    gate = _mish_gate(x)
    return _gated_slope(x, gate, (1 - gate * gate) * m.logistic(x))


def _clip(x: Traced, low: float, high: float) -> Traced:
    return m.minimum(m.maximum(x, low), high)


def _soft_relu(x: Traced, alpha: float, beta: float) -> Traced:
    if alpha in (0, 1):
        return m.softplus(x)
    # Past 40 the result rounds to x, whereas the product may overflow.
    return m.where(x * alpha > 40, x, m.softplus(x * alpha) / alpha)


def _hardswish(x: Traced, alpha: float, beta: float) -> Traced:
    if (alpha, beta) in _USUAL_HARDSWISH:
        return _gated(x, _clip(x + 3, 0, 6) * (1 / 6))
    return _gated(x, _clip(_line(x, alpha, beta), 0, 1))


def _hardswish_slope(x: Traced, alpha: float, beta: float) -> Traced:
    if (alpha, beta) in _USUAL_HARDSWISH:
        return m.where(x <= -3, 0, m.where(x >= 3, 1, x * (1 / 3) + 0.5))
    gate = _line(x, alpha, beta)
    return m.where(gate <= 0, 0, m.where(gate >= 1, 1, _line(x, 2 * alpha, beta)))


def _line(x: Traced, slope: float, offset: float) -> Traced:
    """A level one stays level at the infinities."""
    return x * slope + offset if slope else m.where(x == x, offset, x)


ACTIVATIONS = {
    algorithm.eltwise_relu: Activation(
        lambda x, a, b: m.where(x > 0, x, x * a) if a else m.relu(x),
        lambda x, a, b: m.where(x > 0, 1, a) if a else m.where(x <= 0, 0, 1),
    ),
    algorithm.eltwise_elu: Activation(lambda x, a, b: m.where(x > 0, x, a * m.expm1(x))),
    algorithm.eltwise_tanh: Activation(lambda x, a, b: m.tanh(x)),
    algorithm.eltwise_logistic: Activation(lambda x, a, b: m.logistic(x)),
    algorithm.eltwise_square: Activation(lambda x, a, b: x * x),
    algorithm.eltwise_abs: Activation(lambda x, a, b: abs(x)),
    algorithm.eltwise_exp: Activation(lambda x, a, b: m.exp(x)),
    algorithm.eltwise_linear: Activation(lambda x, a, b: a * x + b),
    algorithm.eltwise_sqrt: Activation(lambda x, a, b: m.sqrt(x)),
    algorithm.eltwise_log: Activation(lambda x, a, b: m.log(x)),
    algorithm.eltwise_soft_relu: Activation(_soft_relu),
    algorithm.eltwise_bounded_relu: Activation(
        lambda x, a, b: _clip(x, 0, a), lambda x, a, b: (x > 0) & (x <= a)
    ),
    algorithm.eltwise_clip: Activation(_clip, lambda x, a, b: (x > a) & (x <= b)),
    algorithm.eltwise_gelu: Activation(lambda x, a, b: _gated(x, _gelu_gate(x)), _gelu_slope),
    algorithm.eltwise_gelu_erf: Activation(
        lambda x, a, b: _gated(x, _normal_cdf(x)),
        lambda x, a, b: _gated_slope(x, _normal_cdf(x), m.exp(x * x * -0.5) * (1 / sqrt(2 * pi))),
    ),
    algorithm.eltwise_swish: Activation(lambda x, a, b: _gated(x, _swish_gate(x, a)), _swish_slope),
    algorithm.eltwise_mish: Activation(lambda x, a, b: _gated(x, _mish_gate(x)), _mish_slope),
    algorithm.eltwise_hardswish: Activation(_hardswish, _hardswish_slope),
}

BINARY: dict[algorithm, Callable[[Traced, Traced], Traced]] = {
    algorithm.binary_add: lambda a, b: a + b,
    algorithm.binary_sub: lambda a, b: a - b,
    algorithm.binary_mul: lambda a, b: a * b,
    algorithm.binary_div: lambda a, b: a / b,
    algorithm.binary_min: m.minimum,
    algorithm.binary_max: m.maximum,
}


def check_activation(subject: str, kind: object, alpha: float, beta: float) -> None:
    if not isinstance(kind, algorithm) or kind not in ACTIVATIONS:
        raise InvalidArgumentsError(f"{subject}: expected an eltwise algorithm, but got {kind!r}")
    bounds = {algorithm.eltwise_clip: (alpha, beta), algorithm.eltwise_bounded_relu: (0, alpha)}
    low, high = bounds.get(kind, (-inf, inf))
    if high < low:
        raise InvalidArgumentsError(
            f"{subject}: {kind.name} has the upper bound {high}, below its lower bound {low}"
        )
