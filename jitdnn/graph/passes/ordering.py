"""Moves an equation up to where its inputs are ready, if that costs no memory.

Fusion leaves a kernel where the last of its parts was. A weight's gradient with the optimizer's
update in it would then wait for the whole backward pass, and keep two activations alive till then.
"""

from dataclasses import replace
from math import prod

from jitdnn.graph.graph import Graph, Value
from jitdnn.graph.queries import with_viewed
from jitdnn.graph.sizes import examples_of
from jitdnn.operators.views import Viewing


def hoist_equations(graph: Graph) -> Graph:
    # Outputs have their arrays from the start of a call, and views need none.
    free = with_viewed(graph, graph.outputs)
    # For each value that a kernel computes, or that views one, the place after which it is ready.
    ready: dict[Value, int] = {}
    places = {}
    for place, equation in enumerate(graph.equations):
        computed = [value for value in equation.inputs.values() if value in ready]
        earliest = max((ready[value] for value in computed), default=-1)
        is_view = isinstance(equation.operator, Viewing)
        written = sum(_bytes(value) for value in equation.results.values() if value not in free)
        may_move = is_view or written < max(map(_bytes, computed), default=0)
        places[equation] = earliest if may_move else place
        if computed or not is_view:
            ready.update(dict.fromkeys(equation.results.values(), places[equation]))
    return replace(graph, equations=tuple(sorted(graph.equations, key=places.__getitem__)))


def _bytes(value: Value) -> int:
    return prod(examples_of(value.shape)) * value.dtype.itemsize
