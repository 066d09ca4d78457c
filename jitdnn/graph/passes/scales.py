"""Folds constant scales and shifts by channel into the convolution or linear layer before them.

An inference batch norm is one such, since `formulas.py` has written it out. What does not fold here
becomes an epilogue.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from jitdnn.core.data_types import data_type_of
from jitdnn.core.tracing import Formula, Reduce, Traced
from jitdnn.graph.arrays.shaping import reshape
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.rewriting import Rewrite, after_views, before_views, inputs_of, rewritten
from jitdnn.graph.sizes import is_symbolic
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute, computed
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.inner_product import InnerProduct

# Times more than this, weights might overflow where the scaled result does not.
_LARGEST_SCALE = 2.0**40


def fold_scales(graph: Graph) -> Graph:
    layers = Counter(e.inputs["weights"].constant for e in graph.equations if "weights" in e.inputs)
    return rewritten(graph, partial(_folded, layers))


def _folded(
    layers: Counter[Constant | None], trace: Rewrite, work: Equation
) -> list[Tracer] | None:
    """`layers` counts those that read each constant as their weights."""
    varying = {value for value in work.inputs.values() if not value.constant}
    if not isinstance(work.operator, Compute) or len(varying) != 1:
        return None
    main = varying.pop()
    chain = trace.chain_to(main)
    if not chain or main.type != work.result.type or not _is_layer(chain[0], work.operator):
        return None
    layer, *views = chain
    others = [value for value in work.inputs.values() if value.constant]
    line = _with_first(main, others, work, work.operator.formula)
    if not _is_affine(line):
        return None
    channels, tensors = layer.result.shape[1], inputs_of(trace, layer)
    operands = [_by_channel(views, Tracer(trace, value)) for value in others]
    if any(each is None for each in operands):
        return None

    if _has_scale(line):
        weights = tensors["weights"]
        # Shared weights stay one copy, which the caches can hold.
        if not weights.value.constant or layers[weights.value.constant] > 1:
            return None
        ones = np.ones(channels, main.dtype)
        scale = computed(trace.apply, partial(_scaled, line), ones, *operands, like=main)
        if not (np.abs(scale.value.constant.array) <= _LARGEST_SCALE).all():
            return None
        rows = weights.reshape(channels, -1), scale.reshape(channels, 1)
        scaled = computed(trace.apply, Traced.__mul__, *rows, like=main)
        tensors["weights"] = scaled.reshape(weights.shape)
    bias = tensors.get("bias", np.zeros(channels, main.dtype))
    tensors["bias"] = computed(trace.apply, line, bias, *operands, like=main)
    result = trace.apply(layer.operator, tensors, name=layer.names[0])["dst"]
    return [after_views(views, result)]


def _is_layer(layer: Equation, work: Compute) -> bool:
    """Narrow types are left alone, as their weights and bias would be rounded again."""
    if type(layer.operator) not in (Convolution, InnerProduct) or layer.then:
        return False
    shape, bias = layer.inputs["weights"].shape, layer.inputs.get("bias")
    if is_symbolic(shape) or not prod(shape) or (bias and not bias.constant):
        return False
    tensors = [*layer.inputs.values(), layer.result]
    return all(data_type_of(value.dtype) is work.arithmetic for value in tensors)


def _with_first(main: Value, others: Sequence[Value], work: Equation, formula: Formula) -> Formula:
    def function(*elements: Traced) -> Traced:
        at = dict(zip([main, *others], elements, strict=True))
        return formula(*(at[value] for value in work.inputs.values()))

    return Formula.of(function, 1 + len(others))


def _is_affine(formula: Formula) -> bool:
    """Whether it is a multiple of its first input, plus something that does not depend on that."""
    varies: list[bool] = []
    for operation, *operands in formula.steps:
        if operation in ("input", "constant"):
            varies.append((operation, *operands) == ("input", 0))
            continue
        varying = [varies[number] for number in operands]
        is_linear = (
            operation in ("add", "subtract", "negate")
            or (operation == "multiply" and not all(varying))
            or (operation == "divide" and not varying[1])
        )
        if isinstance(operation, Reduce) or (any(varying) and not is_linear):
            return False
        varies.append(any(varying))
    return varies[-1]


def _has_scale(line: Formula) -> bool:
    arity = 1 + max(step[1] for step in line.steps if step[0] == "input")
    return Formula.of(line.derivative, arity) != Formula.of(lambda: 1, 0)


def _scaled(line: Formula, x: Traced, *operands: Traced) -> Traced:
    return x * line.derivative(x, *operands)


def _by_channel(views: Sequence[Equation], operand: Tracer) -> Tracer | None:
    """As a vector, if it varies along no other axis of the layer's result."""
    moved = before_views(views, operand)
    if moved is None or not moved.value.constant or moved.size != moved.shape[1]:
        return None
    return reshape(moved, -1)
