"""Writes activations and inference batch norms as formulas, which are all that fusion knows.

A norm whose result nothing reads only finds its statistics.
"""

from dataclasses import asdict
from functools import partial

from jitdnn.codegen.conversion import compute_type
from jitdnn.core.data_types import data_type_of
from jitdnn.core.traced_math import sqrt
from jitdnn.core.tracing import Number, Traced
from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.rewriting import Rewrite, inputs_of, rewritten
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import computed
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.normalization import STATISTICS, Normalization, Statistics
from jitdnn.operators.operator import Apply


def write_as_formulas(graph: Graph) -> Graph:
    return rewritten(graph, _as_formula)


def _as_formula(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    operator = equation.operator
    apply = partial(trace.apply, name=equation.names[0])
    if isinstance(operator, Elementwise):
        sources = inputs_of(trace, equation).values()
        return [computed(apply, operator.formula, *sources, like=equation.result)]
    if type(operator) is Normalization and not trace.uses[equation.result] and not operator.relu:
        src = inputs_of(trace, equation)["src"]
        found = trace.apply(
            Statistics(**asdict(operator)), {"src": src}, STATISTICS, name="moments"
        )
        return [found.get(name, src) for name in equation.results]
    if isinstance(operator, Normalization) and operator.is_given:
        is_plain = (
            not operator.relu and not operator.groups and "scale_shift" not in equation.inputs
        )
        if is_plain and operator.statistics_dims == operator.weights_dims:
            return [_normalized(apply, operator, **inputs_of(trace, equation))]
    return None


def _normalized(apply: Apply, norm: Normalization, src: Tracer, **given: Tracer) -> Tracer:
    """The scale is an equation of its own, so that it is computed once for each channel."""

    def scale_of(variance: Traced, weight: Number = 1) -> Traced:
        return weight / sqrt(variance + norm.epsilon)

    def shifted(x: Traced, mean: Traced, scale: Traced, *bias: Traced) -> Traced:
        return sum(bias, (x - mean) * scale)

    wide = compute_type(data_type_of(src.dtype)).numpy_dtype.type()
    factors = [given[name] for name in ("variance", "weights") if name in given]
    vectors = [given["mean"], computed(apply, scale_of, *factors, like=wide)]
    vectors += [given["bias"]] if "bias" in given else []
    shape = [size if dim in norm.weights_dims else 1 for dim, size in enumerate(src.shape)]
    result: Tracer = computed(apply, shifted, src, *(v.reshape(shape) for v in vectors), like=src)
    return result
