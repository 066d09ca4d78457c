"""Reverse-mode differentiation: it adds the equations of each operator's gradient to the trace."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

from jitdnn.core.data_types import is_float
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays.joining import unsliced
from jitdnn.graph.arrays.shaping import zeros_like
from jitdnn.graph.graph import Equation, Value
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.compute import computed
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.operator import Apply, Backward, Values
from jitdnn.operators.views import Alias, Slice

# Part of a value's gradient, or with a slice the gradient of that slice of the value.
_Term = tuple[Slice | None, Tracer]


def pull_back(
    trace: Trace,
    equations: Sequence[Equation],
    sources: Sequence[Value],
    seeds: Sequence[tuple[Value, Tracer]],
) -> list[Tracer]:
    """The gradient of each source, given those of some results of these equations."""
    varying = set(sources)
    for equation in equations:
        is_stopped = isinstance(equation.operator, Alias) and not equation.operator.passes_gradient
        if not is_stopped and not varying.isdisjoint(equation.inputs.values()):
            varying.update(value for value in equation.results.values() if is_float(value.dtype))

    terms: dict[Value, list[_Term]] = defaultdict(list)
    for value, gradient in seeds:
        terms[value].append((None, gradient))
    for equation in reversed(equations):
        wanted = {f"diff_{n}": value for n, value in equation.inputs.items() if value in varying}
        if wanted and any(each in terms and each in varying for each in equation.results.values()):
            if isinstance(equation.operator, Slice):
                term = equation.operator, _total(trace, equation.result, terms)
                terms[wanted["diff_src"]].append(term)
                continue
            found = _gradients(trace, equation, terms, [*wanted])
            for name, value in wanted.items():
                if found[name] is not None:
                    terms[value].append((None, found[name].astype(value.dtype, copy=False)))
    return [_laid_out_like(value, _total(trace, value, terms)) for value in sources]


def _gradients(
    trace: Trace, equation: Equation, terms: Mapping[Value, list[_Term]], wanted: list[str]
) -> Mapping[str, Tracer]:
    operator, name = equation.operator, equation.names[0]
    if isinstance(operator, Backward):
        raise UnimplementedError(f"{operator.kind} has no second derivative")
    tensors = {key: Tracer(trace, v) for key, v in {**equation.inputs, **equation.results}.items()}
    for key in equation.results.keys() & operator.results:
        tensors[f"diff_{key}"] = _total(trace, equation.results[key], terms)
    apply = partial(trace.apply, name=f"{name}_gradient")
    if isinstance(operator, Elementwise):
        found: Values = {"diff_src": _activation_gradient(apply, operator, tensors)}
    else:
        found = operator.gradient(apply, tensors, wanted)
    if missing := [key.removeprefix("diff_") for key in wanted if key not in found]:
        raise UnimplementedError(
            f"{name} has no gradient for its {missing[0]}; pass that through ops.stop_gradient"
        )
    return found


def _activation_gradient(apply: Apply, operator: Elementwise, tensors: Values) -> Any:
    """As formulas, which fuse and have gradients of their own."""
    dy, dst, *sources = (tensors[key] for key in ("diff_dst", "dst", *operator.inputs))
    if dst.dtype.itemsize < 4:  # A narrow type would round the slope.
        return computed(apply, operator.pulled_back, dy, *sources, like=sources[0])
    if by_result := operator.slope_by_result:
        slope = computed(apply, by_result, dst, like=dst)
    else:
        slope = computed(apply, operator.slope, *sources, like=dst)
    return computed(apply, operator.times_slope, dy, slope, like=sources[0])


def _total(trace: Trace, value: Value, terms: Mapping[Value, list[_Term]]) -> Tracer:
    if value not in terms:
        return zeros_like(Tracer(trace, value))
    whole = [gradient for view, gradient in terms[value] if view is None]
    if parts := [(view, gradient) for view, gradient in terms[value] if view]:
        whole.append(unsliced(parts, value.shape))
    return reduce(add, whole)


def _laid_out_like(source: Value, gradient: Tracer) -> Tracer:
    own = gradient.trace.apply(Alias(), {"src": gradient})["dst"]
    own.value.order = source.order
    return own
