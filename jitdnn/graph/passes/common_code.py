"""Computes once what a graph computes several times."""

from collections.abc import Hashable

from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.rewriting import rewritten
from jitdnn.graph.tracer import Trace, Tracer


def share_common_code(graph: Graph) -> Graph:
    seen: dict[Hashable, Equation] = {}

    def rule(trace: Trace, equation: Equation) -> list[Tracer] | None:
        first = seen.setdefault(_meaning(equation), equation)
        return None if first is equation else [Tracer(trace, v) for v in first.results.values()]

    return rewritten(graph, rule)


def _meaning(equation: Equation) -> Hashable:
    inputs = [(name, _identity(value)) for name, value in equation.inputs.items()]
    results = [(name, value.dtype) for name, value in equation.results.items()]
    return equation.operator.key, equation.then, *inputs, *results


def _identity(value: Value) -> Hashable:
    return value.constant or (value if value.size is None else repr(value.size))
