"""Reductions, positions of extremes, and running sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitdnn.core.data_types import is_float, wide_type
from jitdnn.onnx.translation import Role, translates
from jitdnn.onnx.values import listed, number


def _wide(x: Any) -> Any:
    return x.astype(wide_type(x.dtype), copy=False)


def _extreme(is_largest: bool, x: Any, axis: Any, keepdims: bool) -> Any:
    """That of no elements is the opposite end of the type's range."""
    if x.size:
        return (np.max if is_largest else np.min)(x, axis, keepdims=keepdims)
    ends: Any = (-np.inf, np.inf) if is_float(x.dtype) else (False, True)
    if x.dtype.kind in "iu":
        ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return np.full_like(x.sum(axis, keepdims=keepdims), ends[not is_largest], x.dtype)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Mean": np.mean,
    "Max": partial(_extreme, True),
    "Min": partial(_extreme, False),
    "L1": lambda x, **how: np.sum(abs(x), **how),
    "L2": lambda x, **how: np.sqrt(np.sum(np.square(_wide(x)), **how)),
    "SumSquare": lambda x, **how: np.sum(np.square(_wide(x)), **how),
    "LogSum": lambda x, **how: np.log(np.sum(_wide(x), **how)),
    "LogSumExp": lambda x, **how: np.logaddexp.reduce(_wide(x), **how),
}


def _reduce(
    function: Callable[..., Any],
    x: Any,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    along = () if axes is None else tuple(listed(axes))
    if not along and not noop_with_empty_axes:
        along = tuple(range(x.ndim))
    found = function(x, axis=along, keepdims=bool(keepdims))
    return found if x.dtype == object else found.astype(x.dtype, copy=False)


for _name, _function in _REDUCTIONS.items():
    _role = Role.FOLDS if _name in ("Sum", "Prod", "Max", "Min") else Role.COMPUTES
    translates(f"Reduce{_name}", known="axes", role=_role)(partial(_reduce, _function))


def _position(
    find: Callable[..., Any],
    x: Any,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Any:
    if select_last_index:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return find(x, axis, keepdims=bool(keepdims))


translates("ArgMax")(partial(_position, np.argmax))
translates("ArgMin")(partial(_position, np.argmin))


@translates("CumSum", known="axis")
def cumulative_sum(x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    terms = np.moveaxis(x, number(axis), 0)
    terms = terms[::-1] if reverse else terms
    if exclusive:
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    sums = np.cumsum(terms, 0).astype(x.dtype, copy=False)
    return np.moveaxis(sums[::-1] if reverse else sums, 0, number(axis))
