"""Removes work that changes nothing, of which gradients and exported models have much.

Every result keeps its bits. So `x + 0.0` stays, since it turns -0.0 into 0.0.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from math import prod

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.core.layout import Ints
from jitdnn.core.tracing import LEAVES
from jitdnn.graph.arrays.shaping import broadcast_to, reshape, viewed, with_size
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.queries import is_cast, is_same, number_in, widens
from jitdnn.graph.rewriting import Rewrite, inputs_of, rewritten
from jitdnn.graph.sizes import examples_of, index_of, is_symbolic
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.copies import Concat
from jitdnn.operators.eager import DType
from jitdnn.operators.views import Broadcast, Reshape, Slice, Transpose

# For each operation, the number that leaves the other operand alone, and where that may stand.
_NEUTRAL = {
    "multiply": (1.0, (1, 0)),
    "divide": (1.0, (1,)),
    "add": (-0.0, (1, 0)),
    "subtract": (0.0, (1,)),
}


def simplify_algebra(graph: Graph) -> Graph:
    return rewritten(graph, partial(_simplified, cache(_offsets)))


def _simplified(
    offsets: Callable[[Equation], tuple[Ints, Ints]], trace: Rewrite, equation: Equation
) -> list[Tracer] | None:
    operator, result = equation.operator, None
    if isinstance(operator, Compute) and not operator.reduces:
        result = _formula(trace, equation, operator)
        if result is None:
            result = _with_kept_dims(trace, equation)
    elif isinstance(operator, Reshape | Slice | Transpose):
        before = trace.producers.get(equation.inputs["src"])
        if before and isinstance(before.operator, Broadcast):
            result = _view_of_a_number(Tracer(trace, before.inputs["src"]), equation.result.shape)
        elif before and isinstance(before.operator, Concat) and isinstance(operator, Slice):
            result = _slice_of_a_piece(trace, operator, before, *offsets(before))
    return None if result is None else [result]


def _formula(trace: Rewrite, equation: Equation, operator: Compute) -> Tracer | None:
    """A formula broadcasts its operands anyway, and may then have fewer elements to compute."""
    result, sources = equation.result, inputs_of(trace, equation)
    for name, source in sources.items():
        view = trace.producers.get(source.value)
        if view and isinstance(view.operator, Broadcast):
            sources[name] = Tracer(trace, view.inputs["src"])
    if is_cast(equation):
        new = _shorter_cast(sources[operator.inputs[0]], result.dtype)
    else:
        new = _beside_neutral(operator, [*sources.values()], result.dtype)
    if new is None:
        if all(sources[name].value is value for name, value in equation.inputs.items()):
            return None
        new = trace.apply(operator, sources, name=equation.names[0])["dst"]
    return new if is_same(new.shape, result.shape) else viewed(new, Broadcast(result.shape))


def _with_kept_dims(trace: Rewrite, equation: Equation) -> Tracer | None:
    """Work on sums goes before their dims of 1 are dropped, as though they had been kept."""
    sources: dict[str, Tracer] = {}
    for name, value in equation.inputs.items():
        view = trace.producers.get(value)
        if view is None or not isinstance(view.operator, Reshape):
            return None
        sources[name] = Tracer(trace, view.inputs["src"])
    shape, *others = (source.shape for source in sources.values())
    dropped = equation.result.shape
    if len(shape) <= len(dropped) or not all(is_same(shape, other) for other in others):
        return None
    sizes = (tuple(n for n in each if not is_same(n, 1)) for each in (shape, dropped))
    if not is_same(*sizes):
        return None
    return reshape(trace.apply(equation.operator, sources, name=equation.names[0])["dst"], dropped)


def _shorter_cast(x: Tracer, dtype: DType) -> Tracer | None:
    if x.dtype == dtype:
        return x
    earlier = x.trace.producers.get(x.value)
    if earlier is None or not is_cast(earlier):
        return None
    (source,) = inputs_of(x.trace, earlier).values()
    are_integers = source.dtype.kind in "biu" and x.dtype.kind in "iu"
    if widens(source.dtype, x.dtype) or (are_integers and np.can_cast(source.dtype, x.dtype)):
        shorter: Tracer = source.astype(dtype, copy=False)
        return shorter
    return None


def _beside_neutral(operator: Compute, sources: list[Tracer], dtype: DType) -> Tracer | None:
    """The x of `x * 1`, `x / 1` or `x - 0`."""
    steps = operator.formula.steps
    if len(steps) != 3 or steps[-1][0] not in _NEUTRAL:
        return None
    operation, *operands = steps[-1]
    neutral, places = _NEUTRAL[operation]
    for place in places:
        (kind, own), (other_kind, other) = (steps[operands[n]][:2] for n in (place, 1 - place))
        if other_kind != "input" or sources[other].dtype != dtype or kind not in LEAVES:
            continue
        number = number_in(sources[own].value) if kind == "input" else float.fromhex(own)
        if number == neutral and (is_same(number, neutral) or not is_float(dtype)):
            return sources[int(other)]
    return None


def _view_of_a_number(source: Tracer, shape: Ints) -> Tracer | None:
    if is_symbolic(source.shape) or prod(source.shape) != 1:
        return None
    return broadcast_to(reshape(source, (1,) * len(shape)), shape)


def _offsets(concat: Equation) -> tuple[Ints, Ints]:
    """Where each piece starts, and the same in the example's sizes."""
    assert isinstance(concat.operator, Concat)
    lengths = [value.shape[concat.operator.axis] for value in concat.inputs.values()]
    starts = tuple(accumulate(lengths[:-1], initial=0))
    return starts, examples_of(starts)


def _slice_of_a_piece(
    trace: Rewrite, view: Slice, concat: Equation, starts: Ints, examples: Ints
) -> Tracer | None:
    """If the slice lies in one piece of the concatenation, whatever the symbols are."""
    assert isinstance(concat.operator, Concat)
    axis = concat.operator.axis
    number = bisect_right(examples, examples_of(view.starts)[axis]) - 1
    piece: Value = concat.inputs[concat.operator.inputs[number]]
    first = view.starts[axis] - starts[number]
    last = first + (view.shape[axis] - 1) * view.steps[axis]
    low, high = (first, last) if view.steps[axis] > 0 else (last, first)
    margins = index_of(low), index_of(piece.shape[axis] - 1 - high)
    if not all(isinstance(margin, int) and margin >= 0 for margin in margins):
        return None
    within = Slice(with_size(view.starts, axis, first), view.shape, view.steps)
    return viewed(Tracer(trace, piece), within)
