"""What the passes share: a walk that copies a graph, and lets a rule replace any equation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.tracer import Trace, Tracer

# It adds any equations that it needs to the trace, and gives a tracer in place of each result.
# With None, the equation stays.
Rule = Callable[[Trace, Equation], Sequence[Tracer] | None]


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """The rule sees each equation in turn, with its inputs as earlier replacements left them."""
    trace, new = Trace(), dict[Value, Value]()
    for old in graph.equations:
        equation = old.substituted(new)
        if (results := rule(trace, equation)) is None:
            trace.add(equation)
        else:
            new.update(zip(old.results.values(), (each.value for each in results), strict=True))
    return replace(
        graph,
        equations=tuple(trace.equations),
        outputs=tuple(new.get(value, value) for value in graph.outputs),
        checks=tuple(c._replace(offender=new.get(c.offender, c.offender)) for c in graph.checks),
    )


def inputs_of(trace: Trace, equation: Equation) -> dict[str, Tracer]:
    """As tracers, so that a rule can write NumPy with them."""
    return {name: Tracer(trace, value) for name, value in equation.inputs.items()}
