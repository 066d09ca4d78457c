"""Fuses elementwise work into the product, convolution, norm or pooling whose result it reads.

The work is then done on each result while it is in a register. Reshapes and transposes between the
two are no obstacle: the work's other operands go back through them, and its result goes forward.
"""

from collections.abc import Sequence
from dataclasses import replace

from jitdnn.codegen.conversion import compute_type
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.tracing import Formula, Traced
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.fusion import MOST_INPUTS, MOST_STEPS, as_stored
from jitdnn.graph.queries import is_same
from jitdnn.graph.rewriting import Rewrite, after_views, before_views, rewritten
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.static_quantization import IntegerLayer
from jitdnn.operators.types import BYTES


def fuse_epilogues(graph: Graph) -> Graph:
    return rewritten(graph, _as_epilogue)


def _as_epilogue(trace: Rewrite, work: Equation) -> list[Tracer] | None:
    if not isinstance(work.operator, Compute) or work.operator.reduces:
        return None
    for value in work.inputs.values():
        chain = trace.chain_to(value)
        if chain and _suits(chain[0], value, work, work.operator):
            result = _fused(trace, chain[0], chain[1:], work, work.operator)
            if result is not None:
                return [result]
    return None


def _suits(kernel: Equation, value: Value, work: Equation, operator: Compute) -> bool:
    if not kernel.operator.takes_epilogue or len(kernel.results) > 1:
        return False
    is_alike, most_inputs = value.type == work.result.type, MOST_INPUTS
    if isinstance(kernel.operator, IntegerLayer):
        # It can store bytes too. Most of its operands are scales, which are single numbers.
        types = {data_type_of(each.dtype) for each in (value, work.result)}
        is_alike = is_same(value.shape, work.result.shape) and types <= {data_type.f32, *BYTES}
        most_inputs *= 2
    steps = len(operator.formula.steps) + (len(kernel.then.formula.steps) if kernel.then else 0)
    fits = steps <= MOST_STEPS and len(kernel.inputs) + len(work.inputs) <= most_inputs
    return is_alike and fits and operator.arithmetic is compute_type(data_type_of(value.dtype))


def _fused(
    trace: Trace, kernel: Equation, views: Sequence[Equation], work: Equation, operator: Compute
) -> Tracer | None:
    """Adds the kernel with the work as its epilogue, and the views."""
    main = [kernel, *views][-1].result
    others = [value for value in dict.fromkeys(work.inputs.values()) if value is not main]
    operands = [before_views(views, Tracer(trace, value)) for value in others]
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
    result = replace(kernel.result, dtype=work.result.dtype)
    results = dict.fromkeys(kernel.results, result)
    trace.add(Equation(kernel.operator, inputs, results, kernel.names + work.names, then))
    return after_views(views, Tracer(trace, result))
