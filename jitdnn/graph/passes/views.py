"""Joins runs of reshapes and of transposes, and drops the views that change nothing.

Those that remain cost nothing when they run: `layouts.py` turns each into strides.
"""

from functools import partial

from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.rewriting import rewritten
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.views import Alias, Broadcast, Reshape, Slice, Transpose, Viewing


def simplify_views(graph: Graph, for_gradient: bool = False) -> Graph:
    return rewritten(graph, partial(_simplified, for_gradient))


def _simplified(for_gradient: bool, trace: Trace, equation: Equation) -> list[Tracer] | None:
    view = equation.operator
    if not isinstance(view, Viewing):
        return None
    if for_gradient and isinstance(view, Alias) and not view.passes_gradient:
        return None
    src = equation.inputs["src"]
    before = trace.producers.get(src)
    if before and isinstance(view, Reshape | Broadcast) and type(before.operator) is type(view):
        src = before.inputs["src"]
    elif before and isinstance(view, Transpose) and isinstance(before.operator, Transpose):
        src, view = before.inputs["src"], Transpose(view.permuted(before.operator.axes))
    # Comparing the types as text ties the graph to no symbolic size.
    if _keeps_order(view) and src.type == equation.result.type:
        return [Tracer(trace, src)]
    if src is equation.inputs["src"]:
        return None
    return [trace.apply(view, {"src": Tracer(trace, src)})["dst"]]


def _keeps_order(view: Viewing) -> bool:
    if isinstance(view, Transpose):
        return list(view.axes) == sorted(view.axes)
    if isinstance(view, Slice):
        return all(step == 1 for step in view.steps)
    return isinstance(view, Alias | Reshape | Broadcast)
