"""Finds the operators that a function spells out, before its gradient is taken."""

from collections.abc import Sequence

from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes import recognised
from jitdnn.graph.tracer import Trace
from jitdnn.operators.views import Alias


def recognise(trace: Trace, start: int, results: Sequence[Value]) -> Sequence[Equation]:
    """Rewrites the end of a trace with the operators that it spells out, and gives its equations.

    Tracers stay valid: a value that is needed gets an alias, and any other keeps its old equation.
    """
    needed = [*results, *trace.updates.values(), *(check.offender for check in trace.checks)]
    own = {value for each in trace.equations[start:] for value in each.results.values()}
    outputs = dict.fromkeys(filter(own.__contains__, needed))
    old = Graph((), (*trace.equations[start:],), (*outputs,), ())
    new = recognised(old)
    equations = [*new.equations]
    for before, after in zip(old.outputs, new.outputs, strict=True):
        if before is not after:
            equations.append(Equation(Alias(), {"src": after}, {"dst": before}, ("alias",)))
    known = {value for each in equations for value in each.results.values()}
    others = [each for each in old.equations if known.isdisjoint(each.results.values())]
    del trace.equations[start:]
    for equation in (*equations, *others):
        trace.add(equation)
    return equations
