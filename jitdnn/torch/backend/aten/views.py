"""Views, and the copies that change no element's place."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from jitdnn.torch import private
from jitdnn.torch.backend.translation import translates

aten = torch.ops.aten


@translates(aten.alias.default, aten.detach.default, aten.clone.default, private.aten("to_copy"))
@translates(aten.lift_fresh_copy.default, torch.ops.prims.convert_element_type.default)
def same(x: Any, _: object = None) -> Any:
    return x


@translates(aten.sym_size.int)
def size(x: Any, dim: int) -> Any:
    return x.shape[dim]


@translates(aten.sym_numel.default)
def numel(x: Any) -> Any:
    return x.size


@translates(aten.view.default, private.aten("unsafe_view"), aten.reshape.default)
def view(x: Any, shape: Sequence[int]) -> Any:
    return x.reshape(shape)


@translates(aten.permute.default)
def permute(x: Any, dims: Sequence[int]) -> Any:
    return np.transpose(x, dims)


@translates(aten.transpose.int, aten.t.default)
def transpose(x: Any, first: int = 0, second: int = -1) -> Any:
    return x.swapaxes(first, second) if x.ndim else x


@translates(aten.expand.default)
def expand(x: Any, sizes: Sequence[int], *, implicit: bool = False) -> Any:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return np.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


@translates(aten.unsqueeze.default)
def unsqueeze(x: Any, dim: int) -> Any:
    return np.expand_dims(x, dim)


@translates(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Any, dims: Any = None) -> Any:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    return x.squeeze(tuple(dim for dim in dims if x.ndim and x.shape[dim] == 1))


def along(x: Any, dim: int, part: Any) -> tuple[Any, ...]:
    """The key that has this part for one axis, and takes all of the others."""
    return *[slice(None)] * (dim % x.ndim), part


@translates(aten.select.int)
def select(x: Any, dim: int, index: int) -> Any:
    return x[along(x, dim, index)]


@translates(aten.slice.Tensor)
def sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[along(x, dim, slice(start, end, step))]


@translates(aten.split_with_sizes.default)
def split_with_sizes(x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    ends = accumulate(sizes)
    return [sliced(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@translates(aten.unfold.default)
def unfold(x: Any, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim, count = dim % x.ndim, (x.shape[dim] - size) // step + 1
    if size == step:
        shape = *x.shape[:dim], count, size, *x.shape[dim + 1 :]
        windows = sliced(x, dim, 0, count * size).reshape(shape)
    else:
        starts = np.arange(0, count * step, step, like=x)
        windows = np.take(x, starts[:, None] + np.arange(size, like=x), dim)
    return np.moveaxis(windows, dim + 1, -1)


def diagonal_key(x: Any, offset: int) -> tuple[Any, ...]:
    """That of a diagonal of the last two axes."""
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(x.shape[-2] - row, x.shape[-1] - column), like=x)
    return ..., steps + row, steps + column


@translates(aten.diagonal.default)
def diagonal(x: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    moved = np.moveaxis(x, (first, second), (-2, -1))
    return moved[diagonal_key(moved, offset)]
