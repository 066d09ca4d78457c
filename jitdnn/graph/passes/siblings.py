"""Merges linear layers that read one input, such as attention's three, into one and its slices.

That packs the input once, and the threads wait once. It runs after epilogues are fused, and leaves
alone the layers that have one: a pass over their results would cost more than merging saves.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from jitdnn.graph.arrays.slicing import between
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.queries import with_viewed
from jitdnn.graph.rewriting import Rewrite, rewritten
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Tracer
from jitdnn.kernels.product.quantized import PANEL
from jitdnn.operators.attention import Attention
from jitdnn.operators.eager import DType
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Operator
from jitdnn.operators.quantized_product import QuantizedProduct
from jitdnn.operators.weighted import Weighted


def merge_siblings(graph: Graph) -> Graph:
    groups = {group[0].result: group for group in _groups(graph) if len(group) > 1}
    slices: dict[Value, Tracer] = {}

    def rule(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
        if group := groups.get(equation.result):
            merged = _merged(trace, equation.inputs["src"], group)
            start = 0
            for layer in group:
                stop = start + layer.result.shape[1]
                slices[layer.result], start = between(merged, 1, start, stop), stop
        return [slices[equation.result]] if equation.result in slices else None

    return rewritten(graph, rule)


def _groups(graph: Graph) -> list[list[Equation]]:
    """Another input's product ends a group, so that no result is held long before its use."""
    # These are written straight to the caller's arrays.
    returned = with_viewed(graph, graph.needed)
    groups: list[list[Equation]] = []
    source, open_groups = None, dict[object, list[Equation]]()
    for equation in graph.equations:
        if not isinstance(equation.operator, Weighted | QuantizedProduct | MatMul | Attention):
            continue
        if equation.inputs.get("src") is not source:
            groups += open_groups.values()
            source, open_groups = equation.inputs.get("src"), {}
        if _can_merge(equation) and equation.result not in returned:
            open_groups.setdefault(_kind(equation), []).append(equation)
    return [*groups, *open_groups.values()]


def _can_merge(layer: Equation) -> bool:
    if type(layer.operator) not in (InnerProduct, QuantizedProduct) or layer.then:
        return False
    if not all(value.constant for name, value in layer.inputs.items() if name != "src"):
        return False
    if isinstance(layer.operator, QuantizedProduct):  # A padded panel would lie between two layers.
        return layer.operator.quantization.outputs % PANEL == 0
    return all(examples_of(layer.inputs["weights"].shape))


def _kind(layer: Equation) -> Hashable:
    """It is equal for the layers that may be merged. One with no bias can be given zeros."""
    types = {name: value.dtype for name, value in layer.inputs.items()}
    types["bias"] = _bias_type(layer)
    return _with_outputs(layer.operator, 0), layer.result.dtype, frozenset(types.items())


def _bias_type(layer: Equation) -> DType:
    like = "src" if isinstance(layer.operator, QuantizedProduct) else "weights"
    return layer.inputs.get("bias", layer.inputs[like]).dtype


def _with_outputs(operator: Operator, outputs: int) -> Operator:
    if isinstance(operator, QuantizedProduct):
        return replace(operator, quantization=operator.quantization._replace(outputs=outputs))
    return operator


def _merged(trace: Rewrite, source: Value, layers: Sequence[Equation]) -> Tracer:
    first, widths = layers[0], [layer.result.shape[1] for layer in layers]
    tensors = {"src": Tracer(trace, source)}
    for name in first.inputs:
        if name not in ("src", "bias"):
            tensors[name] = _joined(trace, [layer.inputs[name] for layer in layers])
    if any("bias" in layer.inputs for layer in layers):
        dtype = _bias_type(first)
        zeros = [trace.lifted(np.zeros(width, dtype)).value for width in widths]
        biases = [layer.inputs.get("bias", own) for layer, own in zip(layers, zeros, strict=True)]
        tensors["bias"] = _joined(trace, biases)
    operator = _with_outputs(first.operator, sum(widths))
    return trace.apply(operator, tensors, dtype=first.result.dtype, name=first.names[0])["dst"]


def _joined(trace: Rewrite, pieces: Sequence[Value]) -> Tracer:
    sources = [piece.constant for piece in pieces if piece.constant]
    constant = Constant.derived("concatenate", lambda *arrays: np.concatenate(arrays), *sources)
    shape = sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]
    return Tracer(trace, replace(pieces[0], shape=shape, constant=constant))
