"""New tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays import random
from jitdnn.torch.backend import randomness
from jitdnn.torch.backend.translation import lifted, translates

aten = torch.ops.aten


@translates(aten.full.default, aten.empty.memory_format)
def full(shape: Sequence[int], value: Any = 0, *, dtype: Any) -> Any:
    return np.broadcast_to(lifted(value).astype(dtype), tuple(shape))


@translates(aten.empty_permuted.default)
def empty_permuted(shape: Sequence[int], order: Sequence[int], *, dtype: Any) -> Any:
    return full(shape, dtype=dtype)


@translates(aten.empty_strided.default)
def empty_strided(shape: Sequence[int], strides: Sequence[int], *, dtype: Any) -> Any:
    span = 1
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step != span:
            raise UnimplementedError("the strides leave gaps or overlap")
        span *= size
    return full(shape, dtype=dtype)


@translates(aten.new_empty_strided.default)
def new_empty_strided(x: Any, shape: Sequence[int], strides: Sequence[int], *, dtype: Any) -> Any:
    return empty_strided(shape, strides, dtype=dtype)


@translates(aten.full_like.default, aten.empty_like.default)
def full_like(x: Any, value: Any = 0, *, dtype: Any) -> Any:
    return full(x.shape, value, dtype=dtype)


@translates(aten.scalar_tensor.default)
def scalar_tensor(value: Any) -> Any:
    return value


@translates(aten.arange.default)
def arange_to(end: Any, *, dtype: Any) -> Any:
    return arange(0, end, dtype=dtype)


@translates(aten.arange.start, aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any) -> Any:
    if dtype.kind in "iu" and float in (type(start), type(step)) and (start % 1 or step % 1):
        raise UnimplementedError("a range of integers has a fractional start or step")
    return np.arange(start, end, step, like=lifted(0))


@translates(torch.ops.prims.iota.default)
def iota(length: int, *, start: int, step: int, requires_grad: bool, dtype: Any) -> Any:
    return arange(start, start + length * step, step, dtype=dtype)


@translates(randomness.random_bits)
def random_bits(keys: Any, number: int, shape: Sequence[int]) -> Any:
    return random.random_bits(keys[number], tuple(shape))
