"""Writes each matrix product as the operator that later passes do most with.

With constant weights that is the inner product, which packs them. A linear layer's gradients become
matmuls, which take epilogues. Batch axes that were merged for a product come apart again, since
merging them may need a copy.
"""

from functools import partial
from math import prod

from jitdnn.graph.graph import Equation, Graph
from jitdnn.graph.queries import is_same
from jitdnn.graph.rewriting import MOST_VIEWS, inputs_of, rewritten
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.compute import summed_to
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Backward
from jitdnn.operators.views import Reshape, Transpose


def choose_products(graph: Graph) -> Graph:
    return rewritten(graph, _chosen)


def _chosen(trace: Trace, equation: Equation) -> list[Tracer] | None:
    operator = equation.operator
    if isinstance(operator, MatMul) and "bias" not in equation.inputs:
        return _with_constant_weights(trace, equation) or _with_batch_axes_apart(trace, equation)
    if isinstance(operator, Backward) and isinstance(operator.forward, InnerProduct):
        return _linear_gradients(trace, equation)
    return None


def _with_constant_weights(trace: Trace, equation: Equation) -> list[Tracer] | None:
    src, weights = inputs_of(trace, equation).values()
    if not weights.value.constant or prod(weights.shape[:-2]) != 1 or not weights.size:
        return None
    rows = src.reshape(prod(src.shape[:-1]), src.shape[-1])
    tensors = {"src": rows, "weights": weights.reshape(weights.shape[-2:]).T}
    dst = trace.apply(InnerProduct(), tensors, dtype=equation.result.dtype)["dst"]
    return [dst.reshape(equation.result.shape)]


def _with_batch_axes_apart(trace: Trace, equation: Equation) -> list[Tracer] | None:
    factors, merged = inputs_of(trace, equation), equation.result.shape[:-2]
    if not merged or not all(is_same(each.shape[:-2], merged) for each in factors.values()):
        return None
    batch = max((_before_merging(each).shape[:-2] for each in factors.values()), key=len)
    if len(batch) <= len(merged):
        return None
    for name, factor in factors.items():
        factors[name] = _before_merging(factor).reshape(batch + factor.shape[-2:])
    dst = trace.apply(MatMul(), factors, dtype=equation.result.dtype)["dst"]
    return [dst.reshape(equation.result.shape)]


def _before_merging(x: Tracer, views: int = MOST_VIEWS) -> Tracer:
    """The same matrices, with the batch axes that they had before any reshapes."""
    view = x.trace.producers.get(x.value)
    if not views or view is None or not isinstance(view.operator, Reshape | Transpose):
        return x
    src = Tracer(x.trace, view.inputs["src"])
    if isinstance(view.operator, Reshape):
        return _before_merging(src, views - 1) if is_same(src.shape[-2:], x.shape[-2:]) else x
    swaps_last_two = view.operator.axes == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return _before_merging(src, views - 1).swapaxes(-1, -2) if swaps_last_two else x


def _linear_gradients(trace: Trace, equation: Equation) -> list[Tracer] | None:
    tensors, results = inputs_of(trace, equation), equation.results
    if any(each.ndim != 2 for each in tensors.values()):
        return None
    dy = tensors["diff_dst"]
    left, right = (dy, tensors["weights"]) if "diff_src" in results else (dy.T, tensors["src"])
    factors = {"src": left, "weights": right}
    found = [trace.apply(MatMul(), factors, dtype=equation.result.dtype)["dst"]]
    if bias := results.get("diff_bias"):
        total = summed_to(partial(trace.apply, name="sum"), dy.astype(bias.dtype), (1, *bias.shape))
        found.append(total.reshape(bias.shape))
    return found
