"""Views and copies."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.torch.backend.translation import translates

aten = torch.ops.aten


@translates(aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default)
@translates(aten.lift_fresh_copy.default, torch.ops.prims.convert_element_type.default)
def same(x: Any, _: object = None) -> Any:
    return x


@translates(aten.sym_size.int)
def size(x: Any, dim: int) -> Any:
    return x.shape[dim]


@translates(aten.sym_numel.default)
def numel(x: Any) -> Any:
    return x.size


@translates(aten.view.default, aten._unsafe_view.default, aten.reshape.default)
def view(x: Any, shape: Sequence[int]) -> Any:
    return x.reshape(shape)


@translates(aten.permute.default)
def permute(x: Any, dims: Sequence[int]) -> Any:
    return np.transpose(x, dims)


@translates(aten.transpose.int, aten.t.default)
def transpose(x: Any, first: int = 0, second: int = -1) -> Any:
    return x.swapaxes(first, second) if x.ndim else x


@translates(aten.expand.default)
def expand(x: Any, sizes: Sequence[int], implicit: bool = False) -> Any:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return np.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


@translates(aten.copy.default)
def copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    return np.broadcast_to(source, x.shape)


@translates(aten.unsqueeze.default)
def unsqueeze(x: Any, dim: int) -> Any:
    return np.expand_dims(x, dim)


@translates(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Any, dims: Any = None) -> Any:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    return x.squeeze(tuple(dim for dim in dims if x.ndim and x.shape[dim] == 1))


def along(x: Any, dim: int, key: Any) -> Any:
    return x[(slice(None),) * (dim % x.ndim) + (key,)]


@translates(aten.select.int)
def select(x: Any, dim: int, index: int) -> Any:
    return along(x, dim, index)


@translates(aten.slice.Tensor)
def sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return along(x, dim, slice(start, end, step))


@translates(aten.split_with_sizes.default)
def split_with_sizes(x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    ends = accumulate(sizes)
    return [sliced(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@translates(aten.cat.default)
def cat(parts: Sequence[Any], dim: int = 0, *, dtype: Any) -> Any:
    # An empty vector joins tensors of any rank.
    joined = [each for each in parts if each.shape != (0,)] or parts[:1]
    return np.concatenate([each.astype(dtype, copy=False) for each in joined], axis=dim)


@translates(aten.slice_scatter.default)
def slice_scatter(
    x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if step != 1:
        whole = ops.vjp(lambda x: sliced(x, dim, start, end, step), x)[1]
        return np.where(whole(np.ones_like(source))[0] != 0, whole(source)[0], x)
    before = sliced(x, dim, 0, start or 0)
    after = sliced(x, dim, before.shape[dim] + source.shape[dim])
    return np.concatenate([before, source.astype(x.dtype, copy=False), after], axis=dim)


@translates(aten.select_scatter.default)
def select_scatter(x: Any, source: Any, dim: int, index: int) -> Any:
    return slice_scatter(x, np.expand_dims(source, dim), dim, index)


@translates(aten.constant_pad_nd.default)
def constant_pad(x: Any, pad: Sequence[int], value: float = 0) -> Any:
    return ops.pad(x, pad, value=value)


@translates(aten.flip.default)
def flip(x: Any, dims: Sequence[int]) -> Any:
    return np.flip(x, tuple(dims)) if x.ndim else x


@translates(aten.repeat.default)
def repeat(x: Any, counts: Sequence[int]) -> Any:
    return np.tile(x, tuple(counts))
