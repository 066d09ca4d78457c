"""Copies: joining, padding, repeating, and replacing a part of a tensor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from jitdnn.graph.arrays.indexing import updated
from jitdnn.graph.arrays.rearranging import padded_or_cropped
from jitdnn.torch.backend.aten.views import along, diagonal_key, sliced
from jitdnn.torch.backend.translation import gradient_of, overloads, translates

aten = torch.ops.aten


@translates(aten.copy.default)
def copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    return np.broadcast_to(source, x.shape)


@translates(aten.cat.default)
def cat(parts: Sequence[Any], dim: int = 0, *, dtype: Any) -> Any:
    # An empty vector joins tensors of any rank.
    joined = [each.astype(dtype, copy=False) for each in parts if each.shape != (0,)]
    return np.concatenate(joined, axis=dim) if joined else parts[0]


@translates(aten.slice_scatter.default)
def slice_scatter(
    x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    source = source.astype(x.dtype, copy=False)
    if step != 1:
        return updated(x, along(x, dim, slice(start, end, step)), source, "set")
    before = sliced(x, dim, 0, start or 0)
    after = sliced(x, dim, before.shape[dim] + source.shape[dim])
    return np.concatenate([before, source, after], axis=dim)


@translates(aten.slice_backward.default)
def slice_backward(dy: Any, shape: Sequence[int], *settings: Any) -> Any:
    return gradient_of(sliced, dy, np.zeros_like(dy, shape=shape), *settings)


@translates(aten.select_scatter.default)
def select_scatter(x: Any, source: Any, dim: int, index: int) -> Any:
    return slice_scatter(x, np.expand_dims(source, dim), dim, index)


@translates(aten.diagonal_scatter.default)
def diagonal_scatter(x: Any, source: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    moved = np.moveaxis(x, (first, second), (-2, -1))
    found: Any = updated(moved, diagonal_key(moved, offset), source.astype(x.dtype), "set")
    return np.moveaxis(found, (-2, -1), (first, second))


def pad(mode: str, x: Any, widths: Sequence[int], value: float = 0) -> Any:
    """The widths start at the last axis."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True)]
    return padded_or_cropped(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1], mode, value)


translates(aten.constant_pad_nd.default)(partial(pad, "constant"))
for _name, _mode in ("reflection_pad", "reflect"), ("replication_pad", "edge"):
    for _axes in 1, 2, 3:
        translates(*overloads(f"{_name}{_axes}d"))(_pad := partial(pad, _mode))
        translates(*overloads(f"{_name}{_axes}d_backward"))(partial(gradient_of, _pad))


@translates(aten.flip.default)
def flip(x: Any, dims: Sequence[int]) -> Any:
    return np.flip(x, tuple(dims)) if x.ndim else x


@translates(aten.roll.default)
def roll(x: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    return np.roll(x, tuple(shifts), tuple(dims) or None) if x.size > 1 else x


@translates(aten.repeat.default)
def repeat(x: Any, counts: Sequence[int]) -> Any:
    return np.tile(x, tuple(counts))


translates(aten.tril.default)(np.tril)
translates(aten.triu.default)(np.triu)
