"""Rounds the factors of f32 products to bf16, for a CPU with dot products of that type.

Sums and results stay in f32. Only a caller who asks for it gets this pass.
"""

from dataclasses import replace
from math import prod

import numpy as np

from jitdnn.core.data_types import data_type
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.rewriting import inputs_of, rewritten
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.kernels.rounding import rounding_pays
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Backward
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import host

_BF16 = data_type.bf16
_FACTORS = "src", "diff_dst", "weights"


def round_factors(graph: Graph) -> Graph:
    return rewritten(graph, _with_rounded_factors)


def _with_rounded_factors(trace: Trace, equation: Equation) -> list[Tracer] | None:
    if not _gains(equation):
        return None
    inputs = {
        name: (each.astype(_BF16.numpy_dtype) if name in _FACTORS else each).value
        for name, each in inputs_of(trace, equation).items()
    }
    results = {name: replace(value) for name, value in equation.results.items()}
    trace.add(replace(equation, inputs=inputs, results=results))
    return [Tracer(trace, value) for value in results.values()]


def _gains(equation: Equation) -> bool:
    operator, result = equation.operator, equation.result
    forward = operator.forward if isinstance(operator, Backward) else operator
    # The gradient of a convolution's weights uses no dot products.
    if not isinstance(forward, MatMul | Weighted) or "diff_weights" in equation.results:
        return False
    factors = [value for name, value in equation.inputs.items() if name in _FACTORS]
    if any(value.dtype != np.float32 or not _size(value) for value in (*factors, result)):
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
