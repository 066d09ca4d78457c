"""Recognises a layer norm that is spelled out, along any axes, before its gradient is taken.

The operator's gradient is one kernel, which needs only the input and two numbers for each row.
With no gradient the fused formula is as fast, and it can take in the work before it too.
"""

from dataclasses import replace
from math import inf

import numpy as np

from jitdnn.core import traced_reductions as along
from jitdnn.core.tags import MAX_RANK
from jitdnn.core.traced_math import sqrt
from jitdnn.core.tracing import Traced
from jitdnn.graph.arrays.arithmetic import elementwise
from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.patterns import ROW, Matcher, Pattern
from jitdnn.graph.queries import is_same, number_in
from jitdnn.graph.rewriting import Rewrite, after_views, applied, before_views, inputs_of, rewritten
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.normalization import Normalization


def _mean(x: Traced) -> Traced:
    return along.moments(x, ROW)[0]


def _by_gaps(x: Traced, epsilon: Traced) -> Traced:
    return (x - _mean(x)) / sqrt(_mean((x - _mean(x)) ** 2) + epsilon)


def _by_squares(x: Traced, epsilon: Traced) -> Traced:
    return (x - _mean(x)) / sqrt(_mean(x**2) - _mean(x) ** 2 + epsilon)


_NORM = Pattern(
    _by_gaps,
    _by_squares,
    lambda x, epsilon, weight: weight * _by_gaps(x, epsilon),
    lambda x, epsilon, weight: weight * _by_squares(x, epsilon),
)
_PARAMETERS = {
    "weights": Pattern(lambda x, operand: x * operand),
    "bias": Pattern(lambda x, operand: x + operand),
}


def recognise_norms(graph: Graph) -> Graph:
    return rewritten(rewritten(graph, _recognised), _with_parameter)


def _recognised(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    if not isinstance(equation.operator, Compute):
        return None
    match, dtype = Matcher(trace, equation).first(_NORM), equation.result.dtype
    if match is None:
        return None
    x, epsilon = match["x"], number_in(match["epsilon"].value)
    kept = tuple(dim for dim in range(x.ndim) if dim not in match.axes)
    if epsilon is None or not 0 <= epsilon < inf:
        return None
    if not kept or x.ndim >= MAX_RANK or not all(examples_of(x.shape)):
        return None
    operator = Normalization(kept, match.axes, epsilon, kind="layer_norm")
    result = applied(operator, {"src": x.astype(dtype, copy=False)})
    if "weight" in match:
        result = elementwise(np.multiply, result, match["weight"], dtype=dtype)
    return [result]


def _with_parameter(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    """Makes a factor or a term after a norm its weights or its bias."""
    chains = {value: trace.chain_to(value) for value in equation.inputs.values()}
    norms = {value: chain for value, chain in chains.items() if chain and _is_open(trace, chain[0])}
    for name, pattern in _PARAMETERS.items() if norms else ():
        for match in Matcher(trace, equation).all(pattern):
            x, operand = match["x"].value, match["operand"]
            is_alike = x.type == equation.result.type and operand.dtype == x.dtype
            if x in norms and is_alike and operand.value in chains and operand.value is not x:
                norm, *views = norms[x]
                result = _given(trace, norm, name, before_views(views, operand))
                return None if result is None else [after_views(views, result)]
    return None


def _is_open(trace: Rewrite, norm: Equation) -> bool:
    """Whether it is a norm that could take another parameter."""
    operator = norm.operator
    if not isinstance(operator, Normalization) or operator.is_given or operator.relu or norm.then:
        return False
    is_saved = any(trace.uses[value] for name, value in norm.results.items() if name != "dst")
    is_alike = all(value.dtype == norm.result.dtype for value in norm.inputs.values())
    return is_alike and not is_saved and norm.inputs.keys() <= {"src", "weights"}


def _given(trace: Rewrite, norm: Equation, name: str, operand: Tracer | None) -> Tracer | None:
    operator, tensors = norm.operator, inputs_of(trace, norm)
    assert isinstance(operator, Normalization)
    if operand is None or name in tensors:
        return None
    dims = tuple(dim for dim, size in enumerate(operand.shape) if not is_same(size, 1))
    if dims != operator.weights_dims:
        # With no weights yet, it may as well have them by channel.
        if len(dims) != 1 or "weights" in tensors or operator.groups:
            return None
        operator = replace(operator, weights_dims=dims)
    tensors[name] = operand.reshape([operand.shape[dim] for dim in dims])
    return applied(operator, tensors, name=norm.names[0])
