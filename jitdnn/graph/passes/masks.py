"""Turns the masks of spelled-out attention into what the operator takes."""

from collections.abc import Sequence
from functools import reduce
from math import inf, prod
from typing import Any, Literal, NamedTuple

import numpy as np

from jitdnn.core.layout import Ints
from jitdnn.graph.constants import Constant
from jitdnn.graph.folding import as_constant
from jitdnn.graph.graph import Value
from jitdnn.graph.queries import is_same
from jitdnn.graph.sizes import is_symbolic
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.eager import Array, DType
from jitdnn.operators.views import Slice

Corner = Literal["top_left", "bottom_right"]

# A key with a score this low is taken to get no weight beside one that is not masked. In float16,
# the lowest number serves.
_HIDDEN, _HIDDEN_IN_F16 = -1e7, -65504.0
# Adding a score to a number this low leaves it as it is.
_ABSORBING = -1e30
# How many equations on constants may lie behind a constant mask.
_DEEPEST = 6


class Mask(NamedTuple):
    """`scores + tensor` or, with a fill, `where(tensor, scores, fill)`."""

    tensor: Any
    fill: float | None = None

    def times(self, scale: float) -> "Mask":
        if self.fill is None:
            return Mask(self.tensor * scale)
        return Mask(self.tensor, self.fill * scale)

    def on(self, scores: Any) -> Any:
        if self.fill is None:
            return scores + self.tensor.astype(scores.dtype, copy=False)
        return np.where(self.tensor, scores, self.fill)


class Masking(NamedTuple):
    mask: Tracer | None = None
    causal: Corner | None = None
    # Whether each query sees a key, if one that sees none must weigh all keys alike.
    sees_any: Tracer | None = None


def masking_for(
    masks: Sequence[Mask], matrix: Ints, dtype: DType, for_gradient: bool
) -> Masking | None:
    """None if the operator cannot do the same. `matrix` has the numbers of queries and of keys."""
    fills = [mask.fill for mask in masks if mask.fill not in (None, -inf)]
    if not all(fill <= _hidden(dtype) for fill in fills):
        return None
    if fills and len(masks) > 1:
        # Added, they give the same result, but a query that sees no key would get a gradient.
        is_same_added = not for_gradient and max(fills) <= _ABSORBING
        return Masking(_as_one(masks, dtype)) if is_same_added else None

    corners = [corner_of(mask, matrix, is_alone=len(masks) == 1) for mask in masks]
    causal = next(filter(None, corners), None)
    masks = [mask for mask, own in zip(masks, corners, strict=True) if not own or own != causal]
    if not masks:
        return Masking(None, causal)
    if fills:
        sees_any = masks[0].tensor.any(-1, keepdims=True)
        return Masking(masks[0].tensor | ~sees_any, None, sees_any)
    return Masking(_as_one(masks, dtype), causal)


def _as_one(masks: Sequence[Mask], dtype: DType) -> Any:
    if all(mask.fill == -inf for mask in masks):
        return reduce(np.logical_and, [mask.tensor for mask in masks])
    first, *others = masks
    if not others and first.tensor.dtype == dtype:
        return first.tensor
    wide = np.float64 if dtype == np.float64 else np.float32
    total = first.tensor.astype(wide, copy=False) if first.fill is None else first.on(wide(0))
    for mask in others:
        total = mask.on(total)
    return total


def _hidden(dtype: DType) -> float:
    return _HIDDEN_IN_F16 if dtype == np.float16 else _HIDDEN


def corner_of(mask: Mask, matrix: Ints, is_alone: bool = True) -> Corner | None:
    """Where the diagonal runs from, if it is a constant that hides just the keys after that."""
    trace, value = mask.tensor.trace, mask.tensor.value
    if not is_same(value.shape, (1,) * (len(value.shape) - 2) + matrix):
        return None
    # The top left of a table that is large enough for any length.
    view = trace.producers.get(value)
    is_cut = is_symbolic(matrix) and view is not None and _is_top_left(view.operator)
    constant = _constant_behind(trace, view.inputs["src"] if is_cut else value, _DEEPEST)
    if constant is None:
        return None
    # Another mask may hide all that this one leaves, and then only -inf is sure to hide a key.
    hidden = _hidden(value.dtype) if is_alone else -inf
    limit = hidden if mask.fill is None else None
    corner = constant.prepared(("corner", limit), lambda: _corner_in(constant.array, limit))
    return None if is_cut and corner != "top_left" else corner


def _is_top_left(view: object) -> bool:
    rank = len(view.shape) if isinstance(view, Slice) else 0
    return isinstance(view, Slice) and is_same(
        (view.starts, view.steps), ((0,) * rank, (1,) * rank)
    )


def _corner_in(mask: Array, hidden: float | None) -> Corner | None:
    """Of a boolean mask, or of an added one in which `hidden` or less hides a key."""
    if prod(mask.shape[:-2]) != 1:
        return None
    is_seen = mask if hidden is None else mask == 0
    if hidden is not None and not (is_seen | (mask <= np.float64(hidden))).all():
        return None
    queries, keys = mask.shape[-2:]
    if (is_seen == np.tri(queries, keys, dtype=bool)).all():
        return "top_left"
    if queries < keys and (is_seen == np.tri(queries, keys, keys - queries, dtype=bool)).all():
        return "bottom_right"
    return None


def _constant_behind(trace: Trace, value: Value, depth: int) -> Constant | None:
    """It finds those too that are not folded, being larger than what they are computed from."""
    equation = trace.producers.get(value)
    if equation is None or not depth:
        return value.constant
    sources = [_constant_behind(trace, each, depth - 1) for each in equation.inputs.values()]
    return as_constant(equation, sources)
