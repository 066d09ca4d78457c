"""The activations, as functions that can be traced.

An `@activation` here becomes a function of `jitdnn.ops`, with PyTorch's parameters and gradient,
and a name for `epilogue=`. Eltwise primitives and post-ops take that function. DNNL's own
algorithms, which have other parameters and other slopes at their kinks, follow at the end.
"""

from collections.abc import Callable
from math import inf, pi, sqrt
from typing import NamedTuple, TypeVar

from jitdnn.core import traced_math as m
from jitdnn.core.enums import algorithm
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.tracing import Number, Traced, apply

Function = TypeVar("Function", bound=Callable[..., Number])


class Activation(NamedTuple):
    """A function of x and of some parameters, which it checks."""

    function: Callable[..., Number]
    # The derivative, where tracing would miss a convention at a kink or find NaN for a limit.
    slope: Callable[..., Number] | None = None
    # Whether a slope of 0 stops even a gradient that is not finite.
    stops_gradient: bool = False
    # Whether PyTorch's function has the parameter `inplace`.
    inplace: bool = False
    # The derivative as a function of the result, if that shows it. Then x need not be kept.
    slope_by_result: Callable[..., Number] | None = None


ACTIVATIONS: dict[str, Activation] = {}


def activation(
    slope: Callable[..., Number] | None = None,
    stops_gradient: bool = False,
    inplace: bool = False,
    slope_by_result: Callable[..., Number] | None = None,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ACTIVATIONS[function.__name__] = Activation(
            function, slope, stops_gradient, inplace, slope_by_result
        )
        return function

    return register


def _gated(x: Traced, gate: Traced) -> Traced:
    """x * gate, which is 0 where the gate has closed on an infinite x."""
    return m.where(gate == 0, 0, x * gate)


def _relu_slope(x: Traced) -> Traced:
    return m.where(x <= 0, 0, 1)


@activation(_relu_slope, stops_gradient=True, inplace=True, slope_by_result=_relu_slope)
def relu(x: Traced) -> Traced:
    """max(input, 0)."""
    return m.relu(x)


@activation(lambda x, negative_slope: m.where(x > 0, 1, negative_slope), inplace=True)
def leaky_relu(x: Traced, negative_slope: float = 0.01) -> Traced:
    """input where it is positive, and elsewhere negative_slope * input."""
    return m.where(x > 0, x, x * negative_slope) if negative_slope else m.relu(x)


def _hardtanh_slope(x: Traced, low: float = 0, high: float = 6) -> Traced:
    return ~((x <= low) | (x >= high))


@activation(_hardtanh_slope, stops_gradient=True, inplace=True, slope_by_result=_hardtanh_slope)
def hardtanh(x: Traced, min_val: float = -1.0, max_val: float = 1.0) -> Traced:
    """input, clipped to between `min_val` and `max_val`."""
    if min_val > max_val:
        raise InvalidArgumentsError(f"min_val is {min_val}, which is above max_val {max_val}")
    return m.minimum(m.maximum(x, min_val), max_val)


@activation(_hardtanh_slope, stops_gradient=True, inplace=True, slope_by_result=_hardtanh_slope)
def relu6(x: Traced) -> Traced:
    """input, clipped to between 0 and 6."""
    return hardtanh(x, 0, 6)


@activation(inplace=True)
def elu(x: Traced, alpha: float = 1.0) -> Traced:
    """input where it is positive, and elsewhere alpha * (exp(input) - 1)."""
    return m.where(x > 0, x, alpha * m.expm1(x))


def _widened_elu(x: Traced, alpha: float, width: float) -> Traced:
    return m.where(x > 0, x, alpha * m.expm1(x / width))


@activation(inplace=True)
def celu(x: Traced, alpha: float = 1.0) -> Traced:
    """input where it is positive, and elsewhere alpha * (exp(input / alpha) - 1)."""
    if not alpha:
        raise InvalidArgumentsError("alpha is a divisor, so it must not be 0")
    return _widened_elu(x, alpha, alpha)


@activation(inplace=True)
def selu(x: Traced) -> Traced:
    """1.0507 * elu(input, 1.6733), which keeps activations normalized."""
    return 1.0507009873554805 * _widened_elu(x, 1.6732632423543772, 1)


def _gelu_gate(x: Traced, approximate: str) -> Traced:
    if approximate == "none":
        return m.erfc(x * -sqrt(0.5)) * 0.5
    if approximate == "tanh":  # (1 + tanh(u)) / 2, without the cancellation.
        return m.logistic(2 * sqrt(2 / pi) * (x + 0.044715 * x * x * x))
    raise InvalidArgumentsError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")


def _gelu_slope(x: Traced, approximate: str) -> Traced:
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        return gate + _gated(x, m.exp(x * x * -0.5) * (1 / sqrt(2 * pi)))
    return gate + _gated(x * (2 * sqrt(2 / pi)) * (1 + 0.134145 * x * x), gate * (1 - gate))


@activation(_gelu_slope)
def gelu(x: Traced, approximate: str = "none") -> Traced:
    """input * the normal distribution function of input; `approximate="tanh"` estimates that."""
    return _gated(x, _gelu_gate(x, approximate))


def _swish_gate(x: Traced, alpha: float) -> Traced:
    return m.logistic(x * alpha if alpha else 0)


def _swish_slope(x: Traced, alpha: float = 1.0) -> Traced:
    gate = _swish_gate(x, alpha)
    return gate + _gated(x * alpha, gate * (1 - gate)) if alpha else gate


@activation(_swish_slope, inplace=True)
def silu(x: Traced) -> Traced:
    """input * sigmoid(input)."""
    return _gated(x, _swish_gate(x, 1.0))


def _mish_gate(x: Traced) -> Traced:
    # tanh(softplus(x)) with one exponential. It is 1 long before the square overflows.
    e = m.exp(m.minimum(x, 20))
    return e * (e + 2) / (e * (e + 2) + 2)


def _mish_slope(x: Traced) -> Traced:
    gate = _mish_gate(x)
    return gate + _gated(x, (1 - gate * gate) * m.logistic(x))


@activation(_mish_slope, inplace=True)
def mish(x: Traced) -> Traced:
    """input * tanh(softplus(input))."""
    return _gated(x, _mish_gate(x))


def _hardswish_slope(x: Traced) -> Traced:
    return m.where(x <= -3, 0, m.where(x >= 3, 1, x * (1 / 3) + 0.5))


@activation(_hardswish_slope, stops_gradient=True, inplace=True)
def hardswish(x: Traced) -> Traced:
    """input * hardsigmoid(input)."""
    return _gated(x, relu6(x + 3) * (1 / 6))


@activation(lambda x: m.where(abs(x) < 3, 1 / 6, 0), stops_gradient=True, inplace=True)
def hardsigmoid(x: Traced) -> Traced:
    """relu6(input + 3) / 6."""
    return relu6(x + 3) / 6


def _sigmoid_slope_by_result(y: Traced) -> Traced:
    return y * (1 - y)


@activation(slope_by_result=_sigmoid_slope_by_result)
def sigmoid(x: Traced) -> Traced:
    """1 / (1 + exp(-input))."""
    return m.logistic(x)


@activation()
def logsigmoid(x: Traced) -> Traced:
    """log(sigmoid(input)), without overflow."""
    return -m.softplus(-x)


def _tanh_slope_by_result(y: Traced) -> Traced:
    return 1 - y * y


@activation(slope_by_result=_tanh_slope_by_result)
def tanh(x: Traced) -> Traced:
    """The hyperbolic tangent."""
    return m.tanh(x)


@activation()
def softplus(x: Traced, beta: float = 1.0, threshold: float = 20.0) -> Traced:
    """log(1 + exp(beta * input)) / beta, or input where beta * input is above `threshold`."""
    if not beta:
        raise InvalidArgumentsError("beta is a divisor, so it must not be 0")
    return m.where(x * beta > threshold, x, m.softplus(x * beta) / beta)


@activation(lambda x: (1 + abs(x)) ** -2)
def softsign(x: Traced) -> Traced:
    """input / (1 + abs(input))."""
    return x / (1 + abs(x))


# DNNL's parameters are alpha and beta. Left at 0, they stand for the usual hardswish.
_USUAL_HARDSWISH = (0, 0), (1 / 6, 0.5)


def _line(x: Traced, slope: float, offset: float) -> Traced:
    """A level one stays level at the infinities."""
    return x * slope + offset if slope else m.where(x == x, offset, x)


def _any_hardsigmoid(x: Traced, alpha: float, beta: float) -> Traced:
    return hardtanh(_line(x, alpha, beta), 0, 1)


def _any_hardswish(x: Traced, alpha: float, beta: float) -> Traced:
    if (alpha, beta) in _USUAL_HARDSWISH:
        return hardswish(x)
    return _gated(x, _any_hardsigmoid(x, alpha, beta))


def _any_hardswish_slope(x: Traced, alpha: float, beta: float) -> Traced:
    if (alpha, beta) in _USUAL_HARDSWISH:
        return _hardswish_slope(x)
    gate = _line(x, alpha, beta)
    return m.where(gate <= 0, 0, m.where(gate >= 1, 1, _line(x, 2 * alpha, beta)))


def _any_relu_slope(x: Traced, alpha: float, beta: float) -> Traced:
    return m.where(x > 0, 1, alpha) if alpha else _relu_slope(x)


def _is_inside(x: Traced, low: float, high: float) -> Traced:
    return (x > low) & (x < high)


def _power(x: Traced, factor: float, exponent: float) -> Traced:
    """A few products and a root are much quicker than the general function, and as accurate."""
    is_simple = abs(exponent) <= 4 and exponent % 0.5 == 0
    return factor * (x**exponent if is_simple else apply("power", x, exponent))


ALGORITHMS = {
    algorithm.eltwise_relu: Activation(lambda x, a, b: leaky_relu(x, a), _any_relu_slope),
    algorithm.eltwise_elu: Activation(lambda x, a, b: elu(x, a)),
    algorithm.eltwise_tanh: Activation(lambda x, a, b: tanh(x)),
    algorithm.eltwise_logistic: Activation(lambda x, a, b: sigmoid(x)),
    algorithm.eltwise_square: Activation(lambda x, a, b: x * x),
    algorithm.eltwise_abs: Activation(lambda x, a, b: abs(x)),
    algorithm.eltwise_exp: Activation(lambda x, a, b: m.exp(x)),
    algorithm.eltwise_linear: Activation(lambda x, a, b: a * x + b),
    algorithm.eltwise_sqrt: Activation(lambda x, a, b: m.sqrt(x)),
    algorithm.eltwise_log: Activation(lambda x, a, b: m.log(x)),
    # Past 40 the result rounds to x, whereas the product may overflow.
    algorithm.eltwise_soft_relu: Activation(
        lambda x, a, b: m.softplus(x) if a in (0, 1) else softplus(x, a, 40)
    ),
    algorithm.eltwise_bounded_relu: Activation(
        lambda x, a, b: hardtanh(x, 0, a), lambda x, a, b: (x > 0) & (x <= a)
    ),
    algorithm.eltwise_clip: Activation(hardtanh, lambda x, a, b: (x > a) & (x <= b)),
    algorithm.eltwise_gelu: Activation(
        lambda x, a, b: gelu(x, "tanh"), lambda x, a, b: _gelu_slope(x, "tanh")
    ),
    algorithm.eltwise_gelu_erf: Activation(
        lambda x, a, b: gelu(x), lambda x, a, b: _gelu_slope(x, "none")
    ),
    algorithm.eltwise_swish: Activation(
        lambda x, a, b: _gated(x, _swish_gate(x, a)), lambda x, a, b: _swish_slope(x, a)
    ),
    algorithm.eltwise_mish: Activation(lambda x, a, b: mish(x), lambda x, a, b: _mish_slope(x)),
    algorithm.eltwise_hardswish: Activation(_any_hardswish, _any_hardswish_slope),
    algorithm.eltwise_hardsigmoid: Activation(
        _any_hardsigmoid, lambda x, a, b: m.where(_is_inside(_line(x, a, b), 0, 1), a, 0)
    ),
    algorithm.eltwise_pow: Activation(_power, lambda x, a, b: _power(x, a * b, b - 1) if b else 0),
    algorithm.eltwise_round: Activation(lambda x, a, b: apply("rint", x)),
    algorithm.eltwise_clip_v2: Activation(hardtanh, _is_inside),
}

# Each of these has a second algorithm, whose backward pass reads dst. This is its slope there.
_SLOPES_BY_RESULT: dict[algorithm, Callable[..., Number]] = {
    algorithm.eltwise_relu: _any_relu_slope,
    algorithm.eltwise_elu: lambda y, a, b: m.where(y > 0, 1, y + a),
    algorithm.eltwise_tanh: lambda y, a, b: _tanh_slope_by_result(y),
    algorithm.eltwise_logistic: lambda y, a, b: _sigmoid_slope_by_result(y),
    algorithm.eltwise_sqrt: lambda y, a, b: 0.5 / y,
    algorithm.eltwise_exp: lambda y, a, b: y,
    algorithm.eltwise_clip_v2: _is_inside,
}
USING_DST = {
    algorithm[f"{kind.name}_use_dst_for_bwd"]: ALGORITHMS[kind]._replace(slope_by_result=slope)
    for kind, slope in _SLOPES_BY_RESULT.items()
}
ALGORITHMS |= USING_DST
# Their bounds are alpha and beta.
CLIPS = (
    algorithm.eltwise_clip,
    algorithm.eltwise_clip_v2,
    algorithm.eltwise_clip_v2_use_dst_for_bwd,
)

COMPARISONS: dict[algorithm, Callable[..., Traced]] = {
    algorithm.binary_ge: lambda a, b: a >= b,
    algorithm.binary_gt: lambda a, b: a > b,
    algorithm.binary_le: lambda a, b: a <= b,
    algorithm.binary_lt: lambda a, b: a < b,
    algorithm.binary_eq: lambda a, b: a == b,
    algorithm.binary_ne: lambda a, b: a != b,
}
BINARY: dict[algorithm, Callable[..., Traced]] = {
    algorithm.binary_add: lambda a, b: a + b,
    algorithm.binary_sub: lambda a, b: a - b,
    algorithm.binary_mul: lambda a, b: a * b,
    algorithm.binary_div: lambda a, b: a / b,
    algorithm.binary_min: m.minimum,
    algorithm.binary_max: m.maximum,
    **COMPARISONS,
    algorithm.binary_select: lambda a, b, condition: m.where(condition, a, b),
}


def check_activation(subject: str, kind: object, alpha: float, beta: float) -> None:
    if not isinstance(kind, algorithm) or kind not in ALGORITHMS:
        raise InvalidArgumentsError(f"{subject}: expected an eltwise algorithm, but got {kind!r}")
    bounds = {**dict.fromkeys(CLIPS, (alpha, beta)), algorithm.eltwise_bounded_relu: (0, alpha)}
    low, high = bounds.get(kind, (-inf, inf))
    if high < low:
        raise InvalidArgumentsError(
            f"{subject}: {kind.name} has the upper bound {high}, below its lower bound {low}"
        )
    needs_sign = algorithm.eltwise_relu_use_dst_for_bwd, algorithm.eltwise_elu_use_dst_for_bwd
    if kind in needs_sign and alpha < 0:
        raise InvalidArgumentsError(
            f"{subject}: {kind.name} has alpha {alpha}, but needs 0 or more, "
            "so that dst shows the sign of src"
        )
