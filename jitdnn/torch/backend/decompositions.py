"""The operators that PyTorch should rewrite as others before a graph reaches us."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from jitdnn.torch import private
from jitdnn.torch.backend import randomness, strides
from jitdnn.torch.backend.translation import TABLE

aten = torch.ops.aten


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's usual ones, but for the operators that the table takes whole."""
    usual = private.core_decompositions()
    table = {op: rule for op, rule in usual.items() if op not in TABLE}
    table[aten.max_pool2d_with_indices_backward.default] = _without_indices
    table[aten.max_pool3d_with_indices_backward.default] = _without_indices
    table[aten.max_unpool2d.default] = table[aten.max_unpool3d.default] = _unpooled
    # An exported model has one for each cast. Dynamo has checked it, and its guards keep it true.
    table[private.aten("assert_tensor_metadata")] = lambda *arguments, **settings: None
    for operator in aten.linspace.default, aten.logspace.default:
        table[operator] = partial(_for_floats, table[operator])
    return table | randomness.DECOMPOSITIONS | strides.DECOMPOSITIONS


def _for_floats(rule: Callable[..., Any], *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """With integers, the rule would round otherwise than eager PyTorch does."""
    is_float = dtype is None or dtype.is_floating_point
    return rule(*args, dtype=dtype, **kwargs) if is_float else NotImplemented


def _unpooled(x: Tensor, indices: Tensor, sizes: list[int], *settings: Any) -> Tensor:
    """PyTorch's own rule checks no index, and forgets that images may have channels last."""
    axes = len(sizes)
    zeros = x.new_zeros(*x.shape[:-axes], prod(sizes))
    y = zeros.scatter(-1, indices.flatten(-axes), x.flatten(-axes)).view(*x.shape[:-axes], *sizes)
    return y.contiguous(memory_format=private.suggest_memory_format(x)) if axes == 2 else y


def _without_indices(gradient: Tensor, x: Tensor, *settings: Any) -> Any:
    """Finding the maxima again costs less than saving 64-bit indices."""
    return max_pool_backward(gradient, x, *settings[:-1])


@torch.library.custom_op("jitdnn::max_pool_backward_from_input", mutates_args=())
def max_pool_backward(
    gradient: Tensor,
    x: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    name, settings = f"max_pool{len(kernel)}d_with_indices", (kernel, stride, padding, dilation)
    _, indices = getattr(aten, name)(x, *settings, ceil_mode)
    found = getattr(aten, f"{name}_backward")(gradient, x, *settings, ceil_mode, indices)
    return torch.empty_like(x).copy_(found)


max_pool_backward.register_fake(lambda gradient, x, *settings: torch.empty_like(x))
