"""Sums, extremes and scans along axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from jitdnn.torch.backend.translation import translates, wide

aten = torch.ops.aten


def _axes(x: Any, dims: Any) -> tuple[int, ...] | None:
    """No dims stands for all, and a tensor with no axes accepts dim 0."""
    if dims is None or not x.ndim:
        return None
    return (dims,) if isinstance(dims, int) else tuple(dims) or None


def _reduced(
    function: Callable[..., Any], x: Any, dims: Any = None, keepdim: bool = False, *, dtype: Any
) -> Any:
    return function(x.astype(dtype, copy=False), _axes(x, dims), keepdims=keepdim)


translates(aten.sum.default, aten.sum.dim_IntList)(partial(_reduced, np.sum))
translates(aten.mean.default, aten.mean.dim)(partial(_reduced, np.mean))
translates(aten.amax.default, aten.max.default)(partial(_reduced, np.max))
translates(aten.amin.default, aten.min.default)(partial(_reduced, np.min))


@translates(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(x: Any, dims: Any = None, keepdim: bool = False) -> Any:
    return np.any(x, () if dims == [] else _axes(x, dims), keepdims=keepdim)


@translates(aten.var.correction)
def var(x: Any, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    lost = 1 if correction is None else correction
    return np.var(wide(x), _axes(x, dims), ddof=lost, keepdims=keepdim)


@translates(aten.argmax.default)
def argmax(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return np.argmax(x, dim if x.ndim else None, keepdims=keepdim)


@translates(aten.cumsum.default)
def cumsum(x: Any, dim: int, *, dtype: Any) -> Any:
    return np.cumsum(x.astype(dtype, copy=False), dim) if x.ndim else x
