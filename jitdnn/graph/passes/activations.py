"""Recognises activations that are spelled out.

Their own definitions take fewer instructions, and their gradients keep only the input and stay
finite where an exponential overflows.
"""

from math import pi, sqrt

from jitdnn.core.activations import softplus
from jitdnn.core.traced_math import erf, erfc, exp, log, log1p, logistic, tanh
from jitdnn.core.tracing import Traced
from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.patterns import Matcher, Pattern, may_hold
from jitdnn.graph.rewriting import Rewrite, applied, rewritten
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.elementwise import Elementwise

_SLOPE, _CUBIC = sqrt(2 / pi), 0.044715


def _tanh_gelu(x: Traced, inner: Traced) -> Traced:
    return 0.5 * x * (1 + tanh(inner))


_SPELLINGS = {
    Elementwise("sigmoid"): Pattern(lambda x: 1 / (1 + exp(-x))),
    Elementwise("silu"): Pattern(lambda x: x * logistic(x), lambda x: x / (1 + exp(-x))),
    Elementwise("gelu", ("none",)): Pattern(
        lambda x: 0.5 * x * (1 + erf(x / sqrt(2))),
        lambda x: x * (0.5 + 0.5 * erf(x / sqrt(2))),
        lambda x: 0.5 * x * erfc(-x / sqrt(2)),
    ),
    Elementwise("gelu", ("tanh",)): Pattern(
        lambda x: _tanh_gelu(x, _SLOPE * (x + _CUBIC * x**3)),
        lambda x: _tanh_gelu(x, _SLOPE * x * (1 + _CUBIC * x**2)),
        lambda x: _tanh_gelu(x, x * (_SLOPE + _SLOPE * _CUBIC * x**2)),
        lambda x: _tanh_gelu(x, _SLOPE * x + _SLOPE * _CUBIC * x**3),
    ),
    Elementwise("mish"): Pattern(
        lambda x: x * tanh(softplus(x)),
        lambda x: x * tanh(log1p(exp(x))),
        lambda x: x * tanh(log(1 + exp(x))),
    ),
}


def recognise_activations(graph: Graph) -> Graph:
    return rewritten(graph, _recognised) if may_hold(graph, _SPELLINGS.values()) else graph


def _recognised(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    if not isinstance(equation.operator, Compute):
        return None
    matcher = Matcher(trace, equation)
    for operator, pattern in _SPELLINGS.items():
        if match := matcher.first(pattern):
            source = match["x"].astype(equation.result.dtype, copy=False)
            return [applied(operator, {"src": source}, name=str(operator.function))]
    return None
