"""Sums, extremes and scans along axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from jitdnn.graph.arrays import reductions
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


translates(aten.prod.default, aten.prod.dim_int)(partial(_reduced, np.prod))


def _truth(function: Callable[..., Any], x: Any, dims: Any = None, keepdim: bool = False) -> Any:
    """Here, an empty list of dims stands for none."""
    return function(x, () if dims == [] else _axes(x, dims), keepdims=keepdim)


translates(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, np.any))
translates(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, np.all))


@translates(aten.var.correction)
def var(x: Any, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    lost = 1 if correction is None else correction
    return np.var(wide(x), _axes(x, dims), ddof=lost, keepdims=keepdim)


@translates(aten.var_mean.correction)
def var_mean(x: Any, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    mean = np.mean(x, _axes(x, dims), keepdims=keepdim)
    return var(x, dims, correction=correction, keepdim=keepdim), mean


@translates(aten.linalg_vector_norm.default)
def vector_norm(
    x: Any, order: Any = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any
) -> Any:
    return reductions.vector_norm(
        x.astype(dtype, copy=False), axis=_axes(x, dims), keepdims=keepdim, ord=order
    )


def _position(find: Callable[..., Any], x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return find(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme(
    function: Callable[..., Any], find: Callable[..., Any], x: Any, dim: int, keepdim: bool = False
) -> Any:
    return function(x, _axes(x, dim), keepdims=keepdim), _position(find, x, dim, keepdim)


translates(aten.argmax.default)(partial(_position, np.argmax))
translates(aten.argmin.default)(partial(_position, np.argmin))
translates(aten.max.dim)(partial(_extreme, np.max, np.argmax))
translates(aten.min.dim)(partial(_extreme, np.min, np.argmin))


@translates(aten.cumsum.default)
def cumsum(x: Any, dim: int, *, dtype: Any) -> Any:
    return np.cumsum(x.astype(dtype, copy=False), dim) if x.ndim else x
