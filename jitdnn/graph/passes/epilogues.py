"""Fuses elementwise work into the product, convolution, norm or pooling whose result it reads.

The work is then done on each result while it is in a register. Reshapes and transposes between the
two are no obstacle: the work's other operands go back through them, and its result goes forward.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from jitdnn.codegen.conversion import compute_type
from jitdnn.core.data_types import data_type_of
from jitdnn.core.layout import Ints
from jitdnn.core.tracing import Formula, Traced
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.fusion import MOST_INPUTS, MOST_STEPS, as_stored
from jitdnn.graph.rewriting import rewritten
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.views import Reshape, Transpose, merged_runs


def fuse_epilogues(graph: Graph) -> Graph:
    uses = {value: len(users) for value, users in graph.users().items()}

    def rule(trace: Trace, work: Equation) -> list[Tracer] | None:
        if not isinstance(work.operator, Compute) or work.operator.reduces:
            return None
        for value in work.inputs.values():
            chain = _chain_to(value, trace.producers, uses)
            if chain and _suits(chain[0], value, work, work.operator):
                results = _fused(trace, chain[0], chain[1:], work, work.operator)
                if results:
                    uses.update(dict.fromkeys(results, 1))
                    uses[results[-1]] = uses[work.result]
                    return [Tracer(trace, results[-1])]
        return None

    return rewritten(graph, rule)


def _chain_to(
    value: Value, producers: Mapping[Value, Equation], uses: Mapping[Value, int]
) -> list[Equation]:
    """A kernel and the views from its result to this value, if nothing else reads any of them."""
    chain: list[Equation] = []
    while uses.get(value) == 1 and value in producers:
        chain.insert(0, producers[value])
        if not isinstance(chain[0].operator, Reshape | Transpose):
            return chain
        value = chain[0].inputs["src"]
    return []


def _suits(kernel: Equation, value: Value, work: Equation, operator: Compute) -> bool:
    if not kernel.operator.takes_epilogue or len(kernel.results) > 1:
        return False
    is_alike = value.type == work.result.type
    steps = len(operator.formula.steps) + (len(kernel.then.formula.steps) if kernel.then else 0)
    fits = steps <= MOST_STEPS and len(kernel.inputs) + len(work.inputs) <= MOST_INPUTS
    return is_alike and fits and operator.arithmetic is compute_type(data_type_of(value.dtype))


def _fused(
    trace: Trace, kernel: Equation, views: Sequence[Equation], work: Equation, operator: Compute
) -> list[Value] | None:
    """Adds the kernel with the work as its epilogue, and the views. It gives their results."""
    main = [kernel, *views][-1].result
    others = [value for value in dict.fromkeys(work.inputs.values()) if value is not main]
    operands = [_before(views, Tracer(trace, value)) for value in others]
    moved = [each.value for each in operands if each is not None]
    if len(moved) < len(others):
        return None
    earlier = [kernel.inputs[name] for name in kernel.then.inputs[1:]] if kernel.then else []

    def function(result: Traced, *elements: Traced) -> Traced:
        if kernel.then:
            result = kernel.then.formula(result, *elements[: len(earlier)])
        at = dict(zip(others, elements[len(earlier) :], strict=True))
        at[main] = as_stored(result, main, operator.arithmetic)
        return operator.formula(*(at[value] for value in work.inputs.values()))

    count = len(earlier) + len(moved)
    then = Elementwise(Formula.of(function, 1 + count), operand_count=count)
    inputs = {**kernel.inputs, **dict(zip(then.inputs[1:], earlier + moved, strict=True))}
    results = [replace(kernel.result)]
    trace.add(
        Equation(kernel.operator, inputs, {"dst": results[0]}, kernel.names + work.names, then)
    )
    for view in views:
        results.append(trace.apply(view.operator, {"src": Tracer(trace, results[-1])})["dst"].value)
    return results


def _before(views: Sequence[Equation], operand: Tracer) -> Tracer | None:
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
