"""Embedding."""

from numpy.typing import ArrayLike

from jitdnn.core.errors import UnimplementedError
from jitdnn.operators.lookups import Gather
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import Array, checked_indices, floats, integer, refusal
from jitdnn.ops._gradients import differentiable

_OP = "embedding"


@differentiable("weight")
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
    if max_norm is not None or sparse:
        raise UnimplementedError(f"{_OP}: {'sparse' if sparse else 'max_norm'} is not offered")
    (w,) = floats(_OP, weight=weight)
    if w.ndim != 2:
        raise refusal(_OP, f"weight has shape {w.shape}, but must be (rows, features)")
    count, width = w.shape
    indices = checked_indices(_OP, "input", input, count, "rows in weight")
    if padding_idx is not None:
        padding_idx = integer(_OP, "padding_idx", padding_idx, -(2**31))
        if not -count <= padding_idx < count:
            raise refusal(_OP, f"padding_idx is {padding_idx}, but weight has {count} rows")
        padding_idx = int(padding_idx % count)
    operator = Gather.of((0,), padding_idx, bool(scale_grad_by_freq))
    tensors = dict(zip(operator.inputs, (w, indices.reshape(indices.size, 1)), strict=True))
    return apply(_OP, operator, tensors, out, (*indices.shape, width))[0]
