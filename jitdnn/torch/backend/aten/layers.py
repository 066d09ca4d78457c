"""Products, convolutions, pooling and attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.operators.attention import Attention
from jitdnn.operators.matmul import MatMul
from jitdnn.torch.backend.decompositions import max_pool_backward
from jitdnn.torch.backend.translation import translates, wide

aten = torch.ops.aten


@translates(aten.mm.default, aten.bmm.default)
def mm(a: Any, b: Any) -> Any:
    return a.trace.apply(MatMul(), {"src": a, "weights": b})["dst"]


@translates(aten.addmm.default, aten.baddbmm.default)
def addmm(addend: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if alpha == beta == 1 and b.ndim == 2 and addend.shape == b.shape[1:]:
        return ops.linear(a, b.T, addend)
    return alpha * (a @ b) + beta * wide(addend) if beta else alpha * (a @ b)


def _per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(values) * (axes if len(values) == 1 else 1)


@translates(aten.convolution.default)
def convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    *sizes, transposed, extra, groups = settings
    stride, padding, dilation, extra = (_per_axis(each, x.ndim - 2) for each in (*sizes, extra))
    if transposed:
        return ops.conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


@translates(aten.convolution_backward.default)
def convolution_backward(dy: Any, x: Any, weight: Any, _: Any, *settings: Any) -> Any:
    *settings, wanted = settings  # type: ignore[assignment]
    bias = np.zeros_like(dy, shape=dy.shape[1:2]) if wanted[2] else None
    positions = [number for number in range(3) if wanted[number]]
    return ops.vjp(convolution, x, weight, bias, *settings, wrt=positions)[1](dy)[:3]


def _max_pool(
    axes: int,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    kernel, stride, padding, dilation = (
        _per_axis(n, axes) for n in (kernel, stride, padding, dilation)
    )
    return ops.max_pool(x, kernel, stride, padding, dilation, ceil_mode), None


def _avg_pool(
    axes: int, x: Any, kernel: Any, stride: Any = (), padding: Any = (0,), *settings: Any
) -> Any:
    kernel, stride, padding = (_per_axis(each, axes) for each in (kernel, stride, padding))
    return ops.avg_pool(x, kernel, stride, padding, *settings)


def _gradient(function: Callable[..., Any], dy: Any, x: Any, *settings: Any) -> Any:
    return ops.vjp(lambda x: function(x, *settings), x)[1](dy)[0]


@translates(max_pool_backward._opoverload)
def _max_pool_backward(dy: Any, x: Any, kernel: Any, *settings: Any) -> Any:
    return _gradient(lambda x: _max_pool(len(kernel), x, kernel, *settings)[0], dy, x)


def _adaptive_backward(axes: int, dy: Any, x: Any) -> Any:
    return _gradient(ops.adaptive_avg_pool, dy, x, dy.shape[-axes:])


def _enter_pooling(axes: int) -> None:
    functions: dict[str, Callable[..., Any]] = {
        f"max_pool{axes}d_with_indices": partial(_max_pool, axes),
        f"avg_pool{axes}d": partial(_avg_pool, axes),
        f"avg_pool{axes}d_backward": partial(_gradient, partial(_avg_pool, axes)),
        f"_adaptive_avg_pool{axes}d": ops.adaptive_avg_pool,
        f"_adaptive_avg_pool{axes}d_backward": partial(_adaptive_backward, axes),
    }
    for name, function in functions.items():
        translates(getattr(aten, name).default)(function)


_enter_pooling(2)
_enter_pooling(3)


def _attention(
    q: Any, k: Any, v: Any, is_causal: bool, mask: Any, scale: float | None
) -> tuple[Attention, dict[str, Any]]:
    factor = int(q.shape[-1]) ** -0.5 if scale is None else scale
    tensors = {"query": q, "key": k, "value": v}
    if mask is not None:
        tensors["mask"] = mask.reshape((1,) * (q.ndim - mask.ndim) + mask.shape)
    return Attention(factor, "top_left" if is_causal else None), tensors


@translates(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    q: Any,
    k: Any,
    v: Any,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    operator, tensors = _attention(q, k, v, is_causal, attn_mask, scale)
    y, maximum, total = q.trace.apply(operator, tensors, ("dst", *operator.saved)).values()
    return y, np.where(total == 0, 0, maximum + np.log(total))


@translates(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    dy: Any,
    q: Any,
    k: Any,
    v: Any,
    y: Any,
    log_total: Any,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    operator, tensors = _attention(q, k, v, is_causal, attn_mask, scale)
    tensors |= {"dst": y, "diff_dst": dy, "maximum": log_total, "total": np.ones_like(log_total)}
    return [*operator.gradient(q.trace.apply, tensors, ["diff_query"]).values()]
