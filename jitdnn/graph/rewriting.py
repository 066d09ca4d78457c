"""What the passes share: a walk that copies a graph, and lets a rule replace any equation."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod

from jitdnn.core.layout import Ints
from jitdnn.graph.folding import folded
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.tracer import Trace, Tracer, trace_of
from jitdnn.operators.operator import Operator
from jitdnn.operators.views import Reshape, Transpose, merged_runs

# A rule looks back through no more views than this, so that its work for one equation is bounded.
MOST_VIEWS = 16


class Rewrite(Trace):
    """The new graph so far. What a rule computes from constants alone is a constant at once."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        # How many live equations read each value, with those yet to be copied, and the caller.
        self.uses = Counter(graph.needed)
        self.uses.update(v for each in graph.equations for v in set(each.inputs.values()))

    def add(self, equation: Equation) -> None:
        equation.result.constant = folded(equation)
        if not equation.result.constant:
            self.keep(equation)
            self.uses.update(set(equation.inputs.values()))

    def keep(self, equation: Equation) -> None:
        """Copies one of the old graph's equations, whose reads are counted already."""
        self._append(equation)

    def release(self, equations: Iterable[Equation]) -> None:
        """Stops counting the reads of dead equations, and of those that only they kept alive."""
        pending = list(equations)
        while pending:
            for value in set(pending.pop().inputs.values()):
                self.uses[value] -= 1
                if value in self.producers and self.is_dead(self.producers[value]):
                    pending.append(self.producers[value])

    def is_dead(self, equation: Equation) -> bool:
        return not any(self.uses[value] for value in equation.results.values())

    def chain_to(self, value: Value) -> list[Equation]:
        """A kernel and the reshapes and transposes from its result to this value.

        It is empty unless each of those values is read only once, and the views are few.
        """
        chain: list[Equation] = []
        while self.uses[value] == 1 and value in self.producers and len(chain) <= MOST_VIEWS:
            chain.append(self.producers[value])
            if not isinstance(chain[-1].operator, Reshape | Transpose):
                return chain[::-1]
            value = chain[-1].inputs["src"]
        return []


# It adds any equations that it needs to the trace, and gives a tracer in place of each result.
# With None, the equation stays.
Rule = Callable[[Rewrite, Equation], Sequence[Tracer] | None]


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """The rule sees each equation in turn, with its inputs as earlier replacements left them."""
    trace, new = Rewrite(graph), dict[Value, Value]()
    for old in graph.equations:
        equation, start = old.substituted(new), len(trace.equations)
        results = rule(trace, equation)
        added = trace.equations[start:]
        if results is None:
            trace.keep(equation)
        else:
            for value, result in zip(old.results.values(), results, strict=True):
                new[value] = result.value
                trace.uses[result.value] += trace.uses[value]
        trace.release([*filter(trace.is_dead, added), *([equation] if results else [])])
    if not new and tuple(trace.equations) == graph.equations:
        return graph
    return replace(
        graph,
        equations=tuple(trace.equations),
        outputs=tuple(new.get(value, value) for value in graph.outputs),
        checks=tuple(c._replace(offender=new.get(c.offender, c.offender)) for c in graph.checks),
    )


def inputs_of(trace: Trace, equation: Equation) -> dict[str, Tracer]:
    """As tracers, so that a rule can write NumPy with them."""
    return {name: Tracer(trace, value) for name, value in equation.inputs.items()}


def applied(operator: Operator, tensors: Mapping[str, Tracer | None], name: str = "") -> Tracer:
    """Its result. It also saves what a gradient would need, which is dropped if none does."""
    trace = trace_of(*tensors.values())
    return trace.apply(operator, tensors, ("dst", *operator.saved), name=name)["dst"]


def after_views(views: Sequence[Equation], source: Tracer) -> Tracer:
    """The same views, of another source."""
    for view in views:
        source = source.trace.apply(view.operator, {"src": source})["dst"]
    return source


def before_views(views: Sequence[Equation], operand: Tracer) -> Tracer | None:
    """An operand that broadcasts to the views' result, as one that broadcasts to their source."""
    for view in reversed(views):
        if isinstance(view.operator, Transpose):
            operand = operand.transpose(view.operator.inverse.axes)
            continue
        shape = _unreshaped(operand.shape, view.result.shape, view.inputs["src"].shape)
        if shape is None:
            return None
        operand = operand.reshape(shape)
    return operand


def _unreshaped(operand: Ints, whole: Ints, source: Ints) -> Ints | None:
    """None if the operand broadcasts along only a part of what is one axis in the source."""
    if not prod(whole):
        return None
    shape = [1] * len(source)
    for old, new in merged_runs(source, whole):
        varies = [operand[axis] != 1 for axis in new]
        if any(varies) and not all(varies):
            return None
        for axis in old if all(varies) else ():
            shape[axis] = source[axis]
    return tuple(shape)
