"""New tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jitdnn.torch.backend.translation import lifted, translates

aten = torch.ops.aten


@translates(aten.full.default, aten.empty.memory_format)
def full(shape: Sequence[int], value: Any = 0, *, dtype: Any) -> Any:
    return np.broadcast_to(lifted(value).astype(dtype), tuple(shape))


@translates(aten.full_like.default)
def full_like(x: Any, value: Any, *, dtype: Any) -> Any:
    return full(x.shape, value, dtype=dtype)


@translates(aten.scalar_tensor.default)
def scalar_tensor(value: Any) -> Any:
    return value


@translates(aten.arange.default)
def arange_to(end: Any) -> Any:
    return arange(0, end)


@translates(aten.arange.start, aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1) -> Any:
    return np.arange(start, end, step, like=lifted(0))
