"""Merges linear layers that read one input, such as attention's three, into one and its slices.

That packs the input once, and the threads wait once. It runs after epilogues are fused, and leaves
alone the layers that have one: a pass over their results would cost more than merging saves.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitdnn.graph.arrays.slicing import between
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.rewriting import Rewrite, rewritten
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.attention import Attention
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.views import Viewing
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
    returned = set(graph.needed)  # These are written straight to the caller's arrays.
    for equation in reversed(graph.equations):
        if isinstance(equation.operator, Viewing) and equation.result in returned:
            returned.add(equation.inputs["src"])
    groups: list[list[Equation]] = []
    source, open_groups = None, dict[object, list[Equation]]()
    for equation in graph.equations:
        if not isinstance(equation.operator, Weighted | MatMul | Attention):
            continue
        if equation.inputs.get("src") is not source:
            groups += open_groups.values()
            source, open_groups = equation.inputs.get("src"), {}
        if _can_merge(equation) and equation.result not in returned:
            types = [value.dtype for value in (equation.result, equation.inputs["weights"])]
            open_groups.setdefault((*types,), []).append(equation)
    return [*groups, *open_groups.values()]


def _can_merge(layer: Equation) -> bool:
    if type(layer.operator) is not InnerProduct or layer.then:
        return False
    weights, *bias = (value for name, value in layer.inputs.items() if name != "src")
    is_constant = all(each.constant and each.dtype == weights.dtype for each in (weights, *bias))
    return is_constant and all(examples_of(weights.shape))


def _merged(trace: Rewrite, source: Value, layers: Sequence[Equation]) -> Tracer:
    weights = [layer.inputs["weights"] for layer in layers]
    tensors = {"src": Tracer(trace, source), "weights": _joined(trace, weights)}
    if any("bias" in layer.inputs for layer in layers):
        zeros = [trace.lifted(np.zeros(each.shape[0], each.dtype)).value for each in weights]
        biases = [layer.inputs.get("bias", own) for layer, own in zip(layers, zeros, strict=True)]
        tensors["bias"] = _joined(trace, biases)
    first = layers[0]
    return trace.apply(first.operator, tensors, dtype=first.result.dtype, name=first.names[0])[
        "dst"
    ]


def _joined(trace: Rewrite, pieces: Sequence[Value]) -> Tracer:
    sources = [piece.constant for piece in pieces if piece.constant]
    constant = Constant.derived("concatenate", lambda *arrays: np.concatenate(arrays), *sources)
    shape = sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]
    return Tracer(trace, replace(pieces[0], shape=shape, constant=constant))
