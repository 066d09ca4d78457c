"""Lookups by tensors of indices, and updates at such positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.torch.backend.translation import translates

aten = torch.ops.aten


def _checked(indices: Any, length: int, error: type[Exception]) -> Any:
    """Most of PyTorch's lookups refuse a negative index."""
    message = "index {index} is out of range for a dimension of size {length}"
    check_range(indices, 0, length - 1, length, error, message)
    return indices


@translates(aten.embedding.default)
def embedding(weight: Any, indices: Any, *settings_of_the_gradient: Any) -> Any:
    return weight[_checked(indices, weight.shape[0], IndexError)]


@translates(aten.embedding_dense_backward.default)
def embedding_backward(dy: Any, indices: Any, rows: int, padding: int, by_frequency: bool) -> Any:
    settings = None if padding < 0 else padding, None, 2.0, by_frequency
    table = np.zeros_like(dy, shape=(rows, dy.shape[-1]))
    return ops.vjp(ops.embedding, indices, table, *settings)[1](dy)[1]


@translates(aten.index_select.default)
def index_select(x: Any, dim: int, indices: Any) -> Any:
    if not x.ndim:
        raise UnimplementedError("the input has no axes")
    return np.take(x, _checked(indices, x.shape[dim], IndexError).reshape(-1), axis=dim)


@translates(aten.gather.default)
def gather(x: Any, dim: int, indices: Any, *, sparse_grad: bool = False) -> Any:
    if not x.ndim or x.ndim != indices.ndim:
        raise UnimplementedError("the input or the index has no axes")
    part = [slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(indices.shape)]
    return np.take_along_axis(x[*part], _checked(indices, x.shape[dim], RuntimeError), dim)


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Any, indices: Sequence[Any]) -> Any:
    return x[*(slice(None) if each is None else each for each in indices)]
