"""Computes only the part of a value that is read, such as the one token that a classifier takes.

A walk backwards finds the window of each value that all its readers share. It passes through the
equations that treat rows alike, and ends at sizes that vary.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from jitdnn.core.layout import Ints
from jitdnn.core.tracing import Reduce
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.rewriting import Rewrite, rewritten
from jitdnn.graph.sizes import is_symbolic
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.attention import Attention
from jitdnn.operators.compute import Compute
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.normalization import Normalization
from jitdnn.operators.quantized_product import QuantizedProduct
from jitdnn.operators.views import Reshape, Slice, Transpose, merged_runs

# The positions along each axis, in rising order.
Window = tuple[range, ...]
# The window of each input that an equation reads only in part.
Reads = dict[str, Window]


def narrow_to_slices(graph: Graph) -> Graph:
    narrowed = _narrowed(graph)
    parts: dict[Value, Tracer] = {}

    def part_of(trace: Rewrite, value: Value, window: Window | None) -> Tracer:
        whole = Tracer(trace, value)
        if window is None:
            return whole
        if value in parts:
            return parts[value]
        starts, steps = (*(own.start for own in window),), (*(own.step for own in window),)
        return trace.apply(Slice(starts, _shape(window), steps), {"src": whole})["dst"]

    def rule(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
        operator, result = equation.operator, equation.result
        if isinstance(operator, Slice) and equation.inputs["src"] in parts:
            return [parts[equation.inputs["src"]]]
        if result in narrowed:
            window, reads = narrowed[result]
            if isinstance(operator, Reshape):
                operator = Reshape(_shape(window))
            inputs = {n: part_of(trace, own, reads.get(n)) for n, own in equation.inputs.items()}
            found = trace.apply(operator, inputs, dtype=result.dtype, name=equation.names[0])
            parts[result] = found["dst"]
        return None  # The equation for the whole of a narrowed value is left dead.

    return rewritten(graph, rule) if narrowed else graph


def _narrowed(graph: Graph) -> dict[Value, tuple[Window, Reads]]:
    """The results of which only a window need be computed, with what that reads."""
    # None stands for the whole.
    wanted: dict[Value, Window | None] = dict.fromkeys(graph.needed)
    narrowed = {}
    for equation in reversed(graph.equations):
        reads, window = None, wanted.get(equation.result)
        if isinstance(equation.operator, Slice):
            reads = _sliced(equation.operator, equation.inputs["src"].shape)
        elif window and (reads := _reads(equation, window)):
            narrowed[equation.result] = window, reads
        for name, value in equation.inputs.items():
            own = reads.get(name) if reads else None
            wanted[value] = own if wanted.get(value, own) == own else None
    return narrowed


def _sliced(view: Slice, whole: Ints) -> Reads | None:
    """Leaving out less than half would not repay the gaps."""
    if is_symbolic((view, whole)) or min(view.steps, default=0) < 1:
        return None
    if not 0 < prod(view.shape) <= prod(whole) // 2:
        return None
    axes = zip(view.starts, view.shape, view.steps, strict=True)
    return {"src": tuple(range(start, start + size * step, step) for start, size, step in axes)}


def _reads(equation: Equation, window: Window) -> Reads | None:
    """None if the equation cannot give that window alone."""
    operator, shapes = equation.operator, {n: own.shape for n, own in equation.inputs.items()}
    if len(equation.results) > 1 or is_symbolic((*shapes.values(), operator)):
        return None
    if isinstance(operator, Transpose):
        return {"src": tuple(window[axis] for axis in operator.inverse.axes)}
    if isinstance(operator, Reshape):
        source = _before_reshape(window, operator.shape, shapes["src"])
        return {"src": source} if source else None
    cut = {axis for axis, size in enumerate(equation.result.shape) if len(window[axis]) < size}
    return {
        name: tuple(
            window[axis] if axis in cut and n > 1 else range(n) for axis, n in enumerate(own)
        )
        for name, own in shapes.items()
        if name in _followers(equation, cut) and any(own[axis] > 1 for axis in cut)
    }


def _followers(equation: Equation, cut: set[int]) -> list[str]:
    """The inputs that are cut along these axes as the result is; none if it mixes along them."""
    operator, rank = equation.operator, len(equation.result.shape)
    if isinstance(operator, Compute):
        reductions = [step[0] for step in operator.formula.steps if isinstance(step[0], Reduce)]
        if not any(any_axes(rank)[axis] in each.axes for axis in cut for each in reductions):
            return [*equation.inputs]
    if type(operator) in (InnerProduct, QuantizedProduct) and cut == {0}:
        return ["src"]
    if isinstance(operator, Normalization) and not operator.is_given and not operator.groups:
        return ["src"] if cut <= {*operator.statistics_dims} - {*operator.weights_dims} else []
    if isinstance(operator, Attention) and not operator.causal and cut == {rank - 2}:
        return ["query", "mask"]
    return []


def _before_reshape(window: Window, shape: Ints, source: Ints) -> Window | None:
    """The same elements of the source, if they are a window there too."""
    found = [range(size) for size in source]
    for old, new in merged_runs(source, shape):
        if all(len(window[axis]) == shape[axis] for axis in new):
            continue
        places = np.ix_(*(window[axis] for axis in new))
        flat = np.ravel_multi_index(places, [shape[axis] for axis in new])
        for axis, taken in zip(old, np.unravel_index(flat, [source[a] for a in old]), strict=True):
            positions = np.unique(taken).tolist()
            step = positions[1] - positions[0] if positions[1:] else 1
            found[axis] = range(positions[0], positions[-1] + 1, step)
            if [*found[axis]] != positions:
                return None
    return tuple(found) if prod(_shape(found)) == prod(_shape(window)) else None


def _shape(window: Sequence[range]) -> Ints:
    return tuple(map(len, window))
