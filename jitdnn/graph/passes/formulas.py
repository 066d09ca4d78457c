"""Writes activations as plain formulas, which is all that fusion knows."""

from functools import partial

from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.rewriting import inputs_of, rewritten
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.compute import computed
from jitdnn.operators.elementwise import Elementwise


def write_as_formulas(graph: Graph) -> Graph:
    return rewritten(graph, _as_formula)


def _as_formula(trace: Trace, equation: Equation) -> list[Tracer] | None:
    operator = equation.operator
    if not isinstance(operator, Elementwise):
        return None
    sources = inputs_of(trace, equation).values()
    apply = partial(trace.apply, name=equation.names[0])
    return [computed(apply, operator.formula, *sources, like=equation.result)]
