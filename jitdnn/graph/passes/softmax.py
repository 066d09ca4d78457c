"""Recognises a softmax that is spelled out, or its logarithm.

The operator takes one exponential for each element, and its gradient needs only the result. It
always subtracts the maximum, so it is right even where a spelling that does not would overflow.
"""

from jitdnn.core import traced_reductions as along
from jitdnn.core.traced_math import exp, log
from jitdnn.core.tracing import Traced
from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.patterns import ROW, Matcher, Pattern, may_hold, stop_gradient
from jitdnn.graph.rewriting import Rewrite, applied, rewritten
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.softmax import Softmax


def _largest(x: Traced) -> Traced:
    return along.maximum(x, ROW)


def _log_sum_exp(x: Traced) -> Traced:
    return log(along.sum(exp(x), ROW))


def _shifted_log_softmax(x: Traced, shift: Traced) -> Traced:
    return x - (shift + _log_sum_exp(x - shift))


_SOFTMAX = Pattern(lambda x: exp(x) / along.sum(exp(x), ROW))
_LOG_SOFTMAX = Pattern(
    lambda x: x - _log_sum_exp(x),
    lambda x: _shifted_log_softmax(x, _largest(x)),
    lambda x: _shifted_log_softmax(x, stop_gradient(_largest(x))),
)
_SHIFTED = Pattern(
    lambda x: x - _largest(x),
    lambda x: x - stop_gradient(_largest(x)),
    lambda x: x - _largest(stop_gradient(x)),
)


def recognise_softmax(graph: Graph) -> Graph:
    return rewritten(graph, _recognised) if may_hold(graph, [_SOFTMAX, _LOG_SOFTMAX]) else graph


def _recognised(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    if not isinstance(equation.operator, Compute):
        return None
    matcher = Matcher(trace, equation)
    for is_log, pattern in enumerate([_SOFTMAX, _LOG_SOFTMAX]):
        match = matcher.first(pattern)
        if match and len(match.axes) == 1:
            source = match["x"]
            producer = trace.producers.get(source.value)
            shifted = Matcher(trace, producer).first(_SHIFTED) if producer else None
            if shifted and shifted.axes == match.axes:
                source = shifted["x"]
            source = source.astype(equation.result.dtype, copy=False)
            name = "log_softmax" if is_log else "softmax"
            return [applied(Softmax(*match.axes, bool(is_log)), {"src": source}, name=name)]
    return None
