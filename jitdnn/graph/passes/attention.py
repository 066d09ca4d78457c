"""Recognises attention that is spelled out: a product, scales and masks, a softmax and a product.

The scores and the probabilities must have no other use, since the operator never stores them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod
from typing import NamedTuple

from jitdnn.core.data_types import is_float
from jitdnn.core.layout import Ints
from jitdnn.core.traced_math import where
from jitdnn.core.tracing import Formula
from jitdnn.graph.arrays import arithmetic
from jitdnn.graph.arrays.shaping import broadcast_to, reshape, swapaxes, with_size
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.masks import Mask, Masking, corner_of, masking_for
from jitdnn.graph.patterns import Matcher, Pattern
from jitdnn.graph.queries import is_cast, is_same, number_in, widens
from jitdnn.graph.rewriting import Rewrite, after_views, applied, inputs_of, rewritten
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.attention import Attention
from jitdnn.operators.compute import Compute
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.softmax import Softmax
from jitdnn.operators.views import Broadcast, Reshape, Transpose

# What may be done to scores `x`, each in an equation of its own.
_STEPS = {
    "multiply": Pattern(lambda x, operand: x * operand),
    "divide": Pattern(lambda x, operand: x / operand),
    "add": Pattern(lambda x, operand: x + operand),
    "subtract": Pattern(lambda x, operand: x - operand),
    "keep": Pattern(lambda x, operand, fill: where(operand, x, fill)),
    "hide": Pattern(lambda x, operand, fill: where(operand, fill, x)),
}
_MOST_STEPS = 12
_IS_NAN = Formula.of(lambda x: x != x, 1)


@dataclass(frozen=True)
class _Scores:
    """scale * query @ keys, and then each mask in turn."""

    product: Equation
    scale: float = 1.0
    # Scales that are known only at run time, each with whether it divides.
    factors: tuple[tuple[Tracer, bool], ...] = ()
    masks: tuple[Mask, ...] = ()
    # The shape that those tensors broadcast to. Its batch axes may differ from the product's.
    shape: Ints | None = None


def recognise_attention(graph: Graph, for_gradient: bool = False) -> Graph:
    return rewritten(rewritten(graph, _with_less_to_read), partial(_recognised, for_gradient))


def _with_less_to_read(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    """Where the operator is named, its heads may still be repeated and its causal mask spelled."""
    operator = equation.operator
    if not isinstance(operator, Attention):
        return None
    tensors = inputs_of(trace, equation)
    tensors["key"], tensors["value"] = _ungrouped(tensors["key"], tensors["value"])
    if "mask" in tensors and not operator.causal:
        mask = Mask(tensors["mask"], -inf if tensors["mask"].dtype == bool else None)
        if causal := corner_of(mask, (tensors["query"].shape[-2], tensors["key"].shape[-2])):
            operator = replace(operator, causal=causal)
            del tensors["mask"]
    if operator is equation.operator and tensors["key"].value is equation.inputs["key"]:
        return None
    names, dtype = (*equation.results,), equation.result.dtype
    return [*trace.apply(operator, tensors, names, dtype, equation.names[0]).values()]


def _recognised(for_gradient: bool, trace: Rewrite, last: Equation) -> list[Tracer] | None:
    if not _is_product(last) or not is_same(last.inputs["src"].shape[:-1], last.result.shape[:-1]):
        return None
    matrix = last.inputs["src"].shape[-2:]
    cleared = _before_clearing(trace, last.inputs["src"])
    softmax = _softmax_for(trace, cleared or last.inputs["src"], uses=2 if cleared else 1)
    scores = softmax and _scores(trace, softmax.inputs["src"], matrix, _MOST_STEPS)
    if not scores:
        return None
    first = scores.product
    (query, query_scale), (keys, key_scale) = map(_unscaled, inputs_of(trace, first).values())
    scale, value = scores.scale * query_scale * key_scale, inputs_of(trace, last)["weights"]
    dtype = max([last.result.dtype, query.dtype, keys.dtype], key=lambda each: each.itemsize)
    if not 0 < scale < inf or not all(widens(each.dtype, dtype) for each in (query, keys, value)):
        return None
    masking = masking_for(scores.masks, matrix, dtype, for_gradient)
    if masking is None:
        return None

    batch = scores.shape[:-2] if scores.shape else _batch_of(query, first.result.shape[:-2])
    query, keys = (_in_batch(each, first.result.shape[:-2], batch) for each in (query, keys))
    key, value = _ungrouped(swapaxes(keys, -1, -2), _in_batch(value, last.result.shape[:-2], batch))
    query, key, value = (each.astype(dtype, copy=False) for each in (query, key, value))
    for factor, divides in scores.factors:
        query = (query / factor if divides else query * factor).astype(dtype, copy=False)
    result = _attention(query, key, value, scale, masking, hidden_rows_are_nan=not cleared)
    return [reshape(result, last.result.shape).astype(last.result.dtype, copy=False)]


def _attention(
    query: Tracer,
    key: Tracer,
    value: Tracer,
    scale: float,
    masking: Masking,
    hidden_rows_are_nan: bool,
) -> Tracer:
    if masking.sees_any is not None:  # A query of zeros weighs all keys alike.
        query = arithmetic.where(masking.sees_any, query, 0)
    operator = Attention(scale, masking.causal, hidden_rows_are_nan=hidden_rows_are_nan)
    return applied(operator, {"query": query, "key": key, "value": value, "mask": masking.mask})


def _is_product(equation: Equation) -> bool:
    """Not one with constant weights, which do better packed."""
    if not isinstance(equation.operator, MatMul) or "bias" in equation.inputs:
        return False
    sizes = [size for each in equation.inputs.values() for size in examples_of(each.shape)]
    return (
        is_float(equation.result.dtype) and all(sizes) and not equation.inputs["weights"].constant
    )


def _sole_producer(trace: Rewrite, value: Value, uses: int = 1) -> Equation | None:
    return trace.producers.get(value) if trace.uses[value] == uses else None


def _before_clearing(trace: Rewrite, probabilities: Value) -> Value | None:
    """What they were before each NaN was made 0. That has two uses: the test, and the choice.

    It is how PyTorch's exporters give zeros to a query that sees no key. The operator does that
    too, but lets a NaN among the scores through.
    """
    equation = _sole_producer(trace, probabilities)
    if not equation or not any(value.dtype == bool for value in equation.inputs.values()):
        return None
    for match in Matcher(trace, equation).all(_STEPS["hide"]):
        x, test = match["x"].value, _sole_producer(trace, match["operand"].value)
        if test and isinstance(test.operator, Compute) and test.operator.formula == _IS_NAN:
            is_cleared = (
                test.inputs[test.operator.inputs[0]] is x and x.dtype == probabilities.dtype
            )
            return x if is_cleared and number_in(match["fill"].value) == 0 else None
    return None


def _softmax_for(trace: Rewrite, probabilities: Value, uses: int) -> Equation | None:
    """The softmax along their last axis, before any reshapes and casts."""
    value = probabilities
    while equation := _sole_producer(trace, value, uses if value is probabilities else 1):
        operator, (value, *_) = equation.operator, equation.inputs.values()
        if isinstance(operator, Softmax) and not operator.is_log:
            length, *inner = value.shape[operator.axis :]
            is_last = is_same((length, prod(inner)), (probabilities.shape[-1], 1))
            return equation if is_last else None
        if not isinstance(operator, Reshape) and not (is_cast(equation) and is_float(value.dtype)):
            break
    return None


def _scores(trace: Rewrite, value: Value, matrix: Ints, steps: int) -> _Scores | None:
    """`matrix` has the numbers of queries and of keys."""
    equation = _sole_producer(trace, value)
    if equation is None or not steps:
        return None
    sources = [*equation.inputs.values()]
    is_widening = is_cast(equation) and widens(sources[0].dtype, value.dtype)
    if is_widening or isinstance(equation.operator, Reshape):
        return _scores(trace, sources[0], matrix, steps - 1)
    if _is_product(equation):
        return _Scores(equation) if is_same(value.shape[-2:], matrix) else None
    for kind, x, operand, fill in _readings(trace, equation):
        if earlier := _scores(trace, x.value, matrix, steps - 1):
            return _extended(earlier, kind, operand, fill, value.shape, matrix)
    return None


class _Reading(NamedTuple):
    kind: str
    x: Tracer
    operand: Tracer
    fill: Tracer | None


def _readings(trace: Rewrite, equation: Equation) -> list[_Reading]:
    """The ways to take it as one of `_STEPS`, with one for each input that may be the scores."""
    matcher, result, found = Matcher(trace, equation), equation.result, dict[Value, _Reading]()
    for kind, pattern in _STEPS.items():
        for match in matcher.all(pattern):
            x, *others = (match[name].value for name in sorted(match, key="x".__ne__))
            is_alike = is_same(x.shape, result.shape) and widens(x.dtype, result.dtype)
            if is_alike and x in equation.inputs.values() and x not in others:
                found.setdefault(x, _Reading(kind, match["x"], match["operand"], match.get("fill")))
    return [*found.values()]


def _extended(
    scores: _Scores, kind: str, operand: Tracer, fill: Tracer | None, shape: Ints, matrix: Ints
) -> _Scores | None:
    if scale := _positive_scale(kind, operand):
        masks = tuple(mask.times(scale) for mask in scores.masks)
        return replace(scores, scale=scores.scale * scale, masks=masks)
    if not is_same(shape[-2:], matrix):
        return None
    if scores.shape and not is_same(scores.shape, shape):
        if scores.factors:
            return None
        masks = tuple(_regrouped(mask, scores.shape, shape) for mask in scores.masks)
        scores = replace(scores, masks=masks)
    scores = replace(scores, shape=shape)
    if kind in ("multiply", "divide"):
        if scores.masks or not is_same(operand.shape[-1], 1):
            return None
        return replace(scores, factors=(*scores.factors, (operand, kind == "divide")))
    if fill is None:
        mask = Mask(operand if kind == "add" else operand * -1.0)
    elif (number := number_in(fill.value)) is not None:
        mask = Mask(operand.astype(bool, copy=False) if kind == "keep" else operand == 0, number)
    else:
        return None
    return replace(scores, masks=(*scores.masks, mask))


def _regrouped(mask: Mask, old: Ints, new: Ints) -> Mask:
    """For scores whose batch axes were reshaped after it was applied."""
    tensor = mask.tensor
    if not is_same(prod(tensor.shape[:-2]), 1):
        tensor = broadcast_to(tensor, old[:-2] + tensor.shape[-2:])
        return mask._replace(tensor=reshape(tensor, new[:-2] + tensor.shape[-2:]))
    return mask._replace(tensor=reshape(tensor, (1,) * (len(new) - 2) + tensor.shape[-2:]))


def _positive_scale(kind: str, operand: Tracer) -> float | None:
    number = number_in(operand.value) if kind in ("multiply", "divide") else None
    if number is None or not 0 < number < inf:
        return None
    return number if kind == "multiply" else 1 / number


def _unscaled(factor: Tracer) -> tuple[Tracer, float]:
    """A factor of the first product, less a constant scale that nothing else needs; and that."""
    trace = factor.trace
    assert isinstance(trace, Rewrite)
    chain = trace.chain_to(factor.value)
    for kind, x, operand, _ in _readings(trace, chain[0]) if chain else ():
        if (scale := _positive_scale(kind, operand)) and x.dtype == factor.dtype:
            return after_views(chain[1:], x), scale
    return factor, 1.0


def _unreshaped(x: Tracer) -> Tracer:
    while (view := x.trace.producers.get(x.value)) and isinstance(view.operator, Reshape):
        x = Tracer(x.trace, view.inputs["src"])
    return x


def _batch_of(query: Tracer, batch: Ints) -> Ints:
    """Batch axes that were merged for the product come apart again, which spares a copy."""
    own = _unreshaped(query).shape
    is_merged = is_same(query.shape, (*batch, *own[-2:])) and len(own) > query.ndim
    return own[:-2] if is_merged else batch


def _in_batch(x: Tracer, own: Ints, batch: Ints) -> Tracer:
    """A factor of a product whose batch axes are `own`, with those reshaped to `batch`."""
    matrix = x.shape[-2:]
    x = _unreshaped(broadcast_to(x, own + matrix))
    return x if is_same(x.shape, batch + matrix) else reshape(x, batch + matrix)


def _ungrouped(*tensors: Tracer) -> Sequence[Tracer]:
    """The keys and values with each head once, if they repeat their heads alike."""
    if tensors[0].ndim < 3:
        return tensors
    key, value = map(_distinct_heads, tensors)
    return (key, value) if is_same(key.shape[:-1], value.shape[:-1]) else tensors


def _distinct_heads(x: Tracer) -> Tracer:
    """A repeat is a broadcast along a new axis after the heads, and a reshape that merges them."""
    producers, axis = x.trace.producers, x.ndim - 3
    transposes: list[Equation] = []
    repeated = x.value
    while (view := producers.get(repeated)) and isinstance(view.operator, Transpose):
        transposes.insert(0, view)
        repeated, axis = view.inputs["src"], view.operator.axes[axis]
    broadcast = producers.get(_unreshaped(Tracer(x.trace, repeated)).value)
    if broadcast is None or not isinstance(broadcast.operator, Broadcast):
        return x
    source, whole = Tracer(x.trace, broadcast.inputs["src"]), broadcast.result.shape
    if broadcast.result is repeated:
        once = broadcast_to(source, with_size(whole, axis, source.shape[axis]))
        return after_views(transposes, once)
    if len(whole) != x.ndim + 1 or not is_same(source.shape, with_size(whole, axis + 1, 1)):
        return x
    shape = (*whole[: axis + 1], *whole[axis + 2 :])
    if not is_same(repeated.shape, with_size(shape, axis, whole[axis] * whole[axis + 1])):
        return x
    return after_views(transposes, reshape(source, shape))
