"""Decompositions for the calls whose results fake tensors lay out otherwise than eager PyTorch.

Each lays the inputs out as the result should be, and calls the operator again. To our graphs those
copies are nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jitdnn.torch import private
from jitdnn.torch.backend.fakes import layout_of

aten = torch.ops.aten


def _batch_norm(operator: Any, x: Tensor, *others: Any) -> Any:
    memory_format = private.suggest_memory_format(x)
    if free_unbacked_symbols(x) or x.is_contiguous(memory_format=memory_format):
        return NotImplemented
    return operator(x.clone(memory_format=memory_format), *others)


def _division(operator: Any, a: Any, b: Any, **settings: Any) -> Any:
    if not all(isinstance(x, Tensor) and x.ndim for x in (a, b)) or free_unbacked_symbols((a, b)):
        return NotImplemented
    wanted = torch.eq(a, b)
    if layout_of(a) == layout_of(b) or wanted.is_contiguous():
        return NotImplemented
    a, b = (aten.copy.default(torch.empty_like(wanted, dtype=x.dtype), x) for x in (a, b))
    return operator(a, b, **settings)


_BATCH_NORMS = (
    private.aten("native_batch_norm_legit_no_training"),
    private.aten("native_batch_norm_legit_functional"),
    private.aten("native_batch_norm_legit"),
)
_DIVISIONS = aten.floor_divide.default, aten.div.Tensor_mode

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{operator: partial(_batch_norm, operator) for operator in _BATCH_NORMS},
    **{operator: partial(_division, operator) for operator in _DIVISIONS},
}
