"""Rounds the f32 factors of a product where the CPU's bf16 dot products repay it, and only there.

Both passes change results, so only a caller who asks for low precision gets them.
"""

from dataclasses import replace
from math import prod

import numpy as np

from jitdnn.core.data_types import data_type
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.queries import is_cast, is_same, widens
from jitdnn.graph.rewriting import Rewrite, after_views, inputs_of, rewritten
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.kernels.rounding import rounding_pays
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Backward
from jitdnn.operators.views import Viewing
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import host

_BF16 = data_type.bf16
_FACTORS = "src", "diff_dst", "weights"


def round_factors(graph: Graph) -> Graph:
    """Sums and results stay in f32."""
    return rewritten(graph, _with_rounded_factors)


def keep_weights_wide(graph: Graph) -> Graph:
    """Autocast rounds weights in every call, which may take longer than the product itself."""
    return rewritten(graph, _with_wide_weights)


def _with_rounded_factors(trace: Trace, equation: Equation) -> list[Tracer] | None:
    factors = {name: x for name, x in inputs_of(trace, equation).items() if name in _FACTORS}
    if any(x.dtype != np.float32 for x in factors.values()) or not _is_product(equation):
        return None
    if equation.result.dtype != np.float32 or not _gains(equation):
        return None
    rounded = {name: x.astype(_BF16.numpy_dtype).value for name, x in factors.items()}
    return _with_inputs(trace, equation, rounded)


def _with_wide_weights(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    if not _is_product(equation):
        return None
    weights = equation.inputs["weights"]
    chain = trace.chain_to(weights)
    if not chain or not is_cast(chain[0]):
        return None
    cast, *views = chain
    (wide,) = inputs_of(trace, cast).values()
    # The cast of a computed tensor costs nothing, since it joins the kernel before it.
    if _is_computed(trace, wide.value) or not is_same(wide.shape, cast.result.shape):
        return None
    if wide.dtype != np.float32 or not widens(weights.dtype, wide.dtype):
        return None
    if weights.dtype == _BF16.numpy_dtype and _gains(equation):
        return None
    return _with_inputs(trace, equation, {"weights": after_views(views, wide).value})


def _is_computed(trace: Trace, value: Value) -> bool:
    while (producer := trace.producers.get(value)) and isinstance(producer.operator, Viewing):
        value = producer.inputs["src"]
    return producer is not None


def _with_inputs(trace: Trace, equation: Equation, new: dict[str, Value]) -> list[Tracer]:
    inputs = {**equation.inputs, **new}
    results = {name: replace(value) for name, value in equation.results.items()}
    trace.add(replace(equation, inputs=inputs, results=results))
    return [Tracer(trace, value) for value in results.values()]


def _is_product(equation: Equation) -> bool:
    operator = equation.operator
    forward = operator.forward if isinstance(operator, Backward) else operator
    # The gradient of a convolution's weights uses no dot products.
    return isinstance(forward, MatMul | Weighted) and "diff_weights" not in equation.results


def _gains(equation: Equation) -> bool:
    operator, result = equation.operator, equation.result
    factors = [value for name, value in equation.inputs.items() if name in _FACTORS]
    if not all(map(_size, (*factors, result))):
        return False
    tensors = {**equation.inputs, **equation.results}
    shapes = {
        name.removeprefix("diff_"): examples_of(value.shape) for name, value in tensors.items()
    }
    multiply_adds = operator.operations(shapes) // 2
    # A word is made of neighbouring channels, so a filter's taps do not count.
    taps = prod(shapes["weights"][2 - len(result.shape) :]) if _has_taps(equation) else 1
    terms = multiply_adds // _size(result)
    sizes = [_size(each) for each in factors if not each.constant]
    return rounding_pays(host.host_target(), terms // taps, terms, _size(result), sizes)


def _has_taps(equation: Equation) -> bool:
    return equation.operator.kind in ("convolution", "deconvolution")


def _size(value: Value) -> int:
    """Sizes that vary count as they were when traced, with no guard on them."""
    return prod(examples_of(value.shape))
