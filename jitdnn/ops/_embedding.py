"""Embedding."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import UnimplementedError
from jitdnn.ops._arguments import Array, floats, integer, refusal
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._indices import checked_indices
from jitdnn.ops._routines import NO_GRADIENTS, Wanted, delivered, destination, empty_like, run
from jitdnn.primitives.routines import rows

_OP = "embedding"
# The kernels read 32-bit indices.
_LIMIT = 2**31


def embedding(
    input: ArrayLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """The rows of `weight` that the integers of `input` name. Row `padding_idx` gets no gradient.

    `max_norm` and `sparse` are not offered.
    """
    settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    return _embedding(NO_GRADIENTS, input, weight, *settings, out)[0]


def embedding_forward(indices: Array, weight: Array, y: Array) -> None:
    """Fills a row of y for each int32 index."""
    run(rows.pick, (), {"table": weight, "indices": indices}, {"result": y})


def embedding_backward(
    dy: Array, indices: Array, dweight: Array, padding: int | None, is_mean: bool
) -> None:
    """Each row sums its terms in the order of the indices, whatever the number of threads."""
    count = len(dweight)
    keys = indices if padding is None else np.where(indices == padding, count, indices)
    # NumPy sorts 16-bit keys by radix, several times faster.
    order = np.argsort(keys.astype(np.min_scalar_type(count)), kind="stable").astype(np.int32)
    edges = np.zeros(count + 1, np.int32)
    np.cumsum(np.bincount(keys, minlength=count)[:count], out=edges[1:])
    inputs = {"terms": dy, "order": order, "edges": edges}
    run(rows.collect, (is_mean,), inputs, {"result": dweight})


@gradient_of(embedding)
def _embedding(
    wanted: Wanted,
    input: Any,
    weight: Any,
    padding_idx: Any,
    max_norm: Any,
    norm_type: Any,
    scale_grad_by_freq: Any,
    sparse: Any,
    out: Any,
) -> tuple[Array, Pullback]:
    if max_norm is not None or sparse:
        raise UnimplementedError(f"{_OP}: {'sparse' if sparse else 'max_norm'} is not offered")
    (w,) = floats(_OP, weight=weight)
    if w.ndim != 2:
        raise refusal(_OP, f"weight has shape {w.shape}, but must be (rows, features)")
    count, width = w.shape
    indices = checked_indices(_OP, "input", input, count, "rows in weight")
    if max(count, indices.size) >= _LIMIT:
        raise UnimplementedError(f"{_OP}: input's size and weight's rows must be below 2**31")
    if padding_idx is not None:
        padding_idx = integer(_OP, "padding_idx", padding_idx, -_LIMIT)
        if not -count <= padding_idx < count:
            raise refusal(_OP, f"padding_idx is {padding_idx}, but weight has {count} rows")
        padding_idx %= count
    flat, y = indices.reshape(-1), destination(_OP, out, (*indices.shape, width), w)
    embedding_forward(flat, w, y.reshape(flat.size, width))

    def pullback(dy: Array) -> dict[str, Array]:
        terms, dw = dy.reshape(flat.size, width), empty_like(w)
        embedding_backward(terms, flat, dw, padding_idx, bool(scale_grad_by_freq))
        return {"weight": dw}

    return delivered(_OP, y, out), pullback
