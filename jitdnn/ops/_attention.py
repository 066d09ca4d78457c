"""`scaled_dot_product_attention`."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import checked_number
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph.tracer import Tracer
from jitdnn.operators import eager
from jitdnn.operators.attention import Attention
from jitdnn.operators.reduction import Reduction, unit_dims
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import Array, as_array, floats, refusal
from jitdnn.ops._gradients import differentiable
from jitdnn.ops._tape import Tracked, plain

_OP = "scaled_dot_product_attention"
_SCALE = f"{_OP}: scale"


@differentiable("query", "key", "value", "attn_mask")
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Array | None = None,
) -> Array:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, in memory linear in the lengths.

    query is (..., L, E), key (..., S, E) and value (..., S, Ev). `scale` defaults to 1 / sqrt(E).
    The mask broadcasts to (..., L, S); a boolean one is True where a key takes part. `is_causal`
    also hides from query i the keys after i. A query that sees no key gives zeros.
    With `enable_gqa`, key and value may have fewer heads (axis -3) than query.
    """
    mask = None if attn_mask is None else as_array(_OP, "attn_mask", plain(attn_mask))
    is_boolean = mask is not None and mask.dtype == bool
    q, k, v, added = floats(
        _OP,
        ("attn_mask",),
        ("attn_mask",),
        query=query,
        key=key,
        value=value,
        attn_mask=None if is_boolean else attn_mask,
    )
    if not is_boolean:
        mask = added
    elif isinstance(attn_mask, Tracked):  # Its gradient is None.
        attn_mask.tape.record([attn_mask], [], lambda: [None])
    tensors = {"query": q, "key": k, "value": v, "mask": mask}
    expansions = _expansions.__wrapped__ if Tracer in map(type, (q, k, v, mask)) else _expansions
    mask_shape = None if mask is None else mask.shape
    for name, shape in expansions(q.shape, k.shape, v.shape, mask_shape, bool(enable_gqa)):
        tensors[name] = _expanded(tensors[name], shape)
    factor = _default_scale(q.shape[-1]) if scale is None else checked_number(_SCALE, scale)
    operator, result_shape = Attention.of(factor, "top_left" if is_causal else None), None
    if enable_gqa and tensors["query"].ndim == 3:
        # The operator takes a lone leading axis for a batch, and would compile for each length.
        result_shape = *tensors["query"].shape[:-1], v.shape[-1]
        tensors = {n: None if x is None else x.reshape(1, *x.shape) for n, x in tensors.items()}
    return apply(_OP, operator, tensors, out, result_shape)[0]


def _default_scale(features: int) -> float:
    return 1 / math.sqrt(int(features) or 1)


@lru_cache(maxsize=1024)
def _expansions(
    q: Ints, k: Ints, v: Ints, mask: Ints | None, enable_gqa: bool
) -> list[tuple[str, Ints]]:
    """The shapes that tensors must take for the operator, which needs one rank and batch."""

    def mismatch(complaint: str) -> Exception:
        return refusal(_OP, f"query has shape {q}, key {k} and value {v}, but {complaint}")

    rank = max(len(q), len(k), len(v))
    if min(len(q), len(k), len(v)) < 2 or rank > MAX_RANK:
        raise mismatch(f"each needs 2 to {MAX_RANK} axes")
    if q[-1] != k[-1]:
        raise mismatch("query and key need the same last axis")
    if k[-2] != v[-2]:
        raise mismatch("key and value need the same length (axis -2)")
    query, key, value = ((1,) * (rank - len(shape)) + shape[:-2] for shape in (q, k, v))
    if enable_gqa and rank > 2:
        if any(n != query[-1] and (n == 0 or query[-1] % n != 0) for n in (key[-1], value[-1])):
            raise mismatch("the heads (axis -3) of key and value must divide those of query")
        heads = key[-1:] if key[-1] == value[-1] else (math.lcm(key[-1], value[-1]),)
        key, value = key[:-1] + query[-1:], value[:-1] + query[-1:]
    else:
        heads = key[-1:] if key[-1:] == value[-1:] == (1,) else ()
    shared = broadcast_dims(key, value)
    leading = None if shared is None else broadcast_dims(query, shared)
    if leading is None:
        advice = "" if enable_gqa else "; for grouped queries, pass enable_gqa=True"
        raise mismatch(f"their leading axes do not broadcast{advice}")
    shared = leading[:-1] + heads if heads else leading
    shapes = {"query": leading + q[-2:], "key": shared + k[-2:], "value": shared + v[-2:]}
    if mask is not None:
        scores, shapes["mask"] = (*leading, q[-2], k[-2]), (1,) * (rank - len(mask)) + mask
        if len(mask) > rank or broadcast_dims(shapes["mask"], scores) != scores:
            raise refusal(
                _OP, f"attn_mask has shape {mask}, which does not broadcast to the scores, {scores}"
            )
    given = {"query": q, "key": k, "value": v, "mask": mask}
    return [(name, shape) for name, shape in shapes.items() if shape != given[name]]


def _expanded(x: Any, shape: Ints) -> Any:
    """With more axes, and with each head repeated as often as it takes."""
    own = (1,) * (len(shape) - x.ndim) + x.shape
    if own == shape or own[-3] in (1, shape[-3]):
        return _broadcast(x.reshape(own), shape)
    *batch, heads, length, features = own
    apart = x.reshape(*batch, heads, 1, length * features)
    whole = _broadcast(apart, (*shape[:-3], heads, shape[-3] // heads, length * features))
    return whole.reshape(shape)


def _broadcast(x: Any, shape: Ints) -> Any:
    if x.shape == shape:
        return x
    whole = np.broadcast_to(plain(x), shape)
    if type(x) is not Tracked:
        return whole
    summed = Reduction(unit_dims(x.shape))
    return x.derived(whole, lambda dy: eager.apply(summed, {"src": dy})["dst"])
