"""Attention, with the whole matrix of scores. A boolean mask is True where a key takes part."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, mask: ArrayLike | None = None, **how: Any
) -> Values:
    q = widen(query)
    return widen(_weights(q, _repeated(key, q), mask, **how) @ _repeated(value, q))


def backward(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None,
    diff_dst: ArrayLike,
    **how: Any,
) -> tuple[Values, ...]:
    """The gradients of query, key and value, and that of the mask if it is added."""
    q, dy = widen(query), widen(diff_dst)
    k, v = _repeated(key, q), _repeated(value, q)
    weights, diff_weights = _weights(q, k, mask, **how), dy @ v.mT
    diff_scores = weights * (diff_weights - (weights * diff_weights).sum(-1, keepdims=True))
    found = [
        how["scale"] * diff_scores @ k,
        _grouped(how["scale"] * diff_scores.mT @ q, np.shape(key)),
        _grouped(weights.mT @ dy, np.shape(value)),
    ]
    if mask is not None and np.asarray(mask).dtype != bool:
        summed = tuple(axis for axis, size in enumerate(np.shape(mask)) if size == 1)
        found.append(diff_scores.sum(summed, keepdims=True))
    return tuple(found)


def _weights(
    query: Values,
    key: Values,
    mask: ArrayLike | None,
    *,
    scale: float,
    causal: str | None = None,
    hidden_rows_are_nan: bool = False,
) -> Values:
    scores = scale * query @ key.mT
    if mask is not None:
        is_boolean = np.asarray(mask).dtype == bool
        scores = np.where(mask, scores, -np.inf) if is_boolean else scores + widen(mask)
    if causal:
        queries, keys = scores.shape[-2:]
        diagonal = 0 if causal == "top_left" else keys - queries
        scores = np.where(np.tri(queries, keys, diagonal, bool), scores, -np.inf)
    with np.errstate(all="ignore"):
        greatest = scores.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp(scores - greatest)
        weights = powers / powers.sum(-1, keepdims=True)
    return widen(weights if hidden_rows_are_nan else np.where(greatest == -np.inf, 0, weights))


def _repeated(tensor: ArrayLike, query: Values) -> Values:
    """With a copy of each head for each of the query's heads that shares it."""
    values = widen(tensor)
    if values.shape[:-2] == query.shape[:-2]:
        return values
    return values.repeat(query.shape[-3] // values.shape[-3], axis=-3)


def _grouped(gradient: Values, shape: tuple[int, ...]) -> Values:
    """The gradient of `_repeated`."""
    if gradient.shape == shape:
        return gradient
    members = gradient.shape[-3] // shape[-3]
    return widen(gradient.reshape(*shape[:-2], members, *shape[-2:]).sum(-3))
