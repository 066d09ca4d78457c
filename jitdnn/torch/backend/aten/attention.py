"""Attention, and the layers of `torch.nn` that arrive as one operator in inference."""

from typing import Any

import numpy as np

from jitdnn import ops
from jitdnn.operators.attention import Attention
from jitdnn.torch import private
from jitdnn.torch.backend.translation import translates, wide

# ATen's number for a mask of shape (batch, keys). The others broadcast to the scores.
_PADDING_MASK = 1


def _attention(
    q: Any, k: Any, v: Any, is_causal: bool, mask: Any, scale: float | None
) -> tuple[Attention, dict[str, Any]]:
    factor = int(q.shape[-1]) ** -0.5 if scale is None else scale
    tensors = {"query": q, "key": k, "value": v}
    if mask is not None:
        tensors["mask"] = mask.reshape((1,) * (q.ndim - mask.ndim) + mask.shape)
    return Attention(factor, "top_left" if is_causal else None), tensors


@translates(private.aten("scaled_dot_product_flash_attention_for_cpu"))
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


@translates(private.aten("scaled_dot_product_flash_attention_for_cpu_backward"))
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


@translates(private.aten("native_multi_head_attention"))
def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    output_weight: Any,
    output_bias: Any,
    mask: Any = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.value is key.value is value.value:
        projected = np.split(ops.linear(query, weight, bias), 3, axis=-1)
    else:
        projected = [*map(ops.linear, (query, key, value), np.split(weight, 3), np.split(bias, 3))]
    q, k, v = (x.reshape(*x.shape[:2], heads, width // heads).swapaxes(1, 2) for x in projected)
    visible = None if mask is None else mask == 0  # PyTorch hides a key for any other number.
    if visible is not None and mask_type == _PADDING_MASK:
        visible = visible[:, None, None]
    y = ops.scaled_dot_product_attention(q, k, v, visible).swapaxes(1, 2).reshape(query.shape)

    def weights() -> Any:
        scores = wide(q @ k.mT) * (width // heads) ** -0.5
        shares = ops.softmax(scores if visible is None else np.where(visible, scores, -np.inf), -1)
        return shares.mean(1) if averages_weights else shares

    return ops.linear(y, output_weight, output_bias), weights if needs_weights else np.zeros(0)


@translates(private.aten("transformer_encoder_layer_fwd"))
def encoder_layer(
    x: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    output_weight: Any,
    output_bias: Any,
    uses_gelu: bool,
    norm_is_first: bool,
    eps: float,
    *others: Any,
) -> Any:
    """The others are a weight and a bias for each of four layers, and then any mask."""
    first_norm, second_norm, widening, narrowing = (others[n : n + 2] for n in range(0, 8, 2))
    mask, mask_type = (*others[8:], None, None)[:2]

    def attend(x: Any) -> Any:
        parameters = weight, bias, output_weight, output_bias
        return multi_head_attention(x, x, x, width, heads, *parameters, mask, mask_type=mask_type)[
            0
        ]

    def feed_forward(x: Any) -> Any:
        activation = ops.gelu if uses_gelu else ops.relu
        return ops.linear(activation(ops.linear(x, *widening)), *narrowing)

    def norm(x: Any, gain: Any, shift: Any) -> Any:
        return ops.layer_norm(x, (width,), gain, shift, eps)

    for block, own in (attend, first_norm), (feed_forward, second_norm):
        x = x + block(norm(x, *own)) if norm_is_first else norm(x + block(x), *own)
    return x
