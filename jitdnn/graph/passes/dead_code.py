"""Removes the equations whose results nothing needs."""

from dataclasses import replace

from jitdnn.graph.graph import Graph


def remove_dead_code(graph: Graph, for_gradient: bool = False) -> Graph:
    """A result that was saved for a gradient goes too, if none reads it and none is to come."""
    live, kept = set(graph.needed), []
    for equation in reversed(graph.equations):
        if live.isdisjoint(equation.results.values()):
            continue
        saved = () if for_gradient else equation.operator.saved
        results = {n: v for n, v in equation.results.items() if v in live or n not in saved}
        if len(results) < len(equation.results):
            equation = replace(equation, results=results)
        kept.append(equation)
        live.update(equation.inputs.values())
    return replace(graph, equations=tuple(reversed(kept)))
