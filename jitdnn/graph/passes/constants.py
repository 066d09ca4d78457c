"""Computes once, before the first call, whatever depends on constants alone."""

from dataclasses import replace

from jitdnn.graph.folding import folded
from jitdnn.graph.graph import Check, Equation, Graph
from jitdnn.graph.rewriting import rewritten
from jitdnn.graph.tracer import Trace, Tracer


def fold_constants(graph: Graph) -> Graph:
    graph = rewritten(graph, _as_constant)
    return replace(graph, checks=tuple(filter(_may_fail, graph.checks)))


def _may_fail(check: Check) -> bool:
    return check.offender.constant is None or bool(check.offender.constant.array)


def _as_constant(trace: Trace, equation: Equation) -> list[Tracer] | None:
    constant = folded(equation)
    return [Tracer(trace, replace(equation.result, constant=constant))] if constant else None
