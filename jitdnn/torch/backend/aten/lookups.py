"""Lookups by tensors of indices, and updates at such positions."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays import lookups
from jitdnn.graph.arrays.indexing import updated
from jitdnn.graph.arrays.shaping import with_size
from jitdnn.torch import private
from jitdnn.torch.backend.aten.views import along
from jitdnn.torch.backend.translation import lifted, translates

aten = torch.ops.aten


def _checked(indices: Any, length: int, error: type[Exception]) -> Any:
    """Most of PyTorch's lookups refuse a negative index."""
    if indices.size and not length:
        raise UnimplementedError("every index is out of range")
    message = "index {index} is out of range for a dimension of size {length}"
    lookups.check_range(indices, 0, length - 1, length, error, message)
    return indices


def _with_an_axis(x: Any) -> Any:
    return x if x.ndim else x.reshape(1)


@translates(aten.embedding.default)
def embedding(weight: Any, indices: Any, *settings_of_the_gradient: Any) -> Any:
    return weight[_checked(indices, weight.shape[0], IndexError)]


@translates(aten.embedding_dense_backward.default)
def embedding_backward(dy: Any, indices: Any, rows: int, padding: int, by_frequency: bool) -> Any:
    settings = None if padding < 0 else padding, None, 2.0, by_frequency
    table = np.zeros_like(dy, shape=(rows, dy.shape[-1]))
    return ops.vjp(ops.embedding, indices, table, *settings)[1](dy)[1]


def _slices_at(x: Any, dim: int, indices: Any) -> tuple[Any, ...]:
    """The key of whole slices along one axis."""
    return along(x, dim, _checked(indices, x.shape[dim], IndexError).reshape(indices.size))


@translates(aten.index_select.default)
def index_select(x: Any, dim: int, indices: Any) -> Any:
    table = _with_an_axis(x)
    found = table[_slices_at(table, dim, indices)]
    return found if x.ndim else found.reshape(())


def _with_slices(method: str, x: Any, dim: int, indices: Any, source: Any) -> Any:
    table = _with_an_axis(x)
    if _with_an_axis(source).shape != with_size(table.shape, dim % table.ndim, indices.size):
        raise UnimplementedError("the source does not have a slice for each index")
    return updated(table, _slices_at(table, dim, indices), source, method).reshape(x.shape)


translates(aten.index_copy.default)(partial(_with_slices, "set"))


@translates(aten.index_add.default)
def index_add(x: Any, dim: int, indices: Any, source: Any, *, alpha: Any = 1) -> Any:
    terms = source if alpha == 1 else (source * alpha).astype(x.dtype)
    return _with_slices("add", x, dim, indices, terms)


@translates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Any, dim: int, indices: Any, value: Any) -> Any:
    table, value = _with_an_axis(x), lifted(value).astype(x.dtype)
    return updated(table, along(table, dim, indices), value, "set").reshape(x.shape)


@translates(aten.take.default)
def take(x: Any, indices: Any) -> Any:
    return np.take(x, indices)


@translates(aten.put.default)
def put(x: Any, indices: Any, source: Any, accumulate: bool = False) -> Any:
    method = "add" if accumulate else "set"
    return updated(x.ravel(), indices.ravel(), source.ravel(), method).reshape(x.shape)


def _corner(x: Any, shape: Sequence[int]) -> Any:
    """The first so many elements along each axis."""
    return x[*map(slice, shape)]


@translates(aten.gather.default)
def gather(x: Any, dim: int, indices: Any, *, sparse_grad: bool = False) -> Any:
    if not indices.size:
        return np.zeros_like(x, shape=indices.shape)
    x, positions = _with_an_axis(x), _with_an_axis(indices)
    shape = list(positions.shape)
    shape[dim] = x.shape[dim]
    positions = _checked(positions, x.shape[dim], RuntimeError)
    return lookups.gather(_corner(x, shape), {dim % x.ndim: positions}).reshape(indices.shape)


def scatter(method: str, x: Any, dim: int, indices: Any, source: Any) -> Any:
    if not indices.size:
        return x
    table, indices, source = _with_an_axis(x), _with_an_axis(indices), lifted(source)
    positions = {dim % table.ndim: _checked(indices, table.shape[dim], RuntimeError)}
    for axis, size in enumerate(indices.shape):
        if axis not in positions and size != table.shape[axis]:
            shape = [size if each == axis else 1 for each in range(table.ndim)]
            positions[axis] = np.arange(size, like=x).reshape(shape)
    updates = _corner(source, indices.shape) if source.ndim else source
    found = lookups.scatter(table, dict(sorted(positions.items())), updates, method)
    return found.reshape(x.shape)


translates(aten.scatter.src, aten.scatter.value)(partial(scatter, "set"))
translates(aten.scatter_add.default)(partial(scatter, "add"))


@translates(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_and_reduce(*arguments: Any, reduce: str) -> Any:
    if reduce != "add":
        raise UnimplementedError(f"jitdnn lacks scattering with {reduce!r}")
    return scatter("add", *arguments)


@translates(aten.scatter_reduce.two)
def scatter_reduce(
    x: Any, dim: int, indices: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce != "sum":
        raise UnimplementedError(f"jitdnn lacks scattering with {reduce!r}")
    start = x if include_self else scatter("set", x, dim, indices, 0)
    return scatter("add", start, dim, indices, source)


def _ranks(mask: Any, shape: Sequence[int]) -> tuple[Any, Any]:
    """The mask in this shape, and for each element that it selects, how many come before."""
    if mask.dtype != np.bool_:
        raise UnimplementedError("the mask is not boolean")
    mask = np.broadcast_to(mask, shape)
    return mask, np.where(mask, np.cumsum(mask).reshape(shape) - 1, 0)


@translates(aten.masked_scatter.default)
def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    mask, ranks = _ranks(mask, np.where(mask, x, x).shape)
    return np.where(mask, source.ravel()[_checked(ranks, source.size, RuntimeError)], x)


@translates(aten.masked_scatter_backward.default)
def masked_scatter_backward(dy: Any, mask: Any, shape: Sequence[int]) -> Any:
    mask, ranks = _ranks(mask, dy.shape)
    zeros: Any = np.zeros_like(dy, shape=prod(shape))
    return updated(zeros, ranks, np.where(mask, dy, 0), "add").reshape(shape)


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    if any(map(_is_mask, indices)):
        raise UnimplementedError("the number of elements that a mask selects depends on the data")
    return tuple(slice(None) if each is None else each for each in indices)


def _is_mask(indices: Any) -> bool:
    return indices is not None and indices.dtype in (np.bool_, np.uint8)


@translates(aten.index.Tensor, private.aten("unsafe_index"))
def index(x: Any, indices: Sequence[Any]) -> Any:
    return x[_key(indices)]


@translates(aten.index_put.default, private.aten("unsafe_index_put"))
def index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    values = values.astype(x.dtype, copy=False)
    *before, mask = indices
    if _is_mask(mask) and values.size == 1 and all(each is None for each in before):
        mask = mask.reshape(*mask.shape, *(1,) * (x.ndim - len(before) - mask.ndim))
        return np.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    while values.ndim and values.shape[0] == 1:  # It may have more axes than its place.
        values = values[0]
    return updated(x, _key(indices), values, "add" if accumulate else "set")
