"""Cross entropy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import UnimplementedError, checked_number
from jitdnn.ops._arguments import Array, floats, integer, refusal, wide_type
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._indices import checked_indices
from jitdnn.ops._routines import NO_GRADIENTS, Wanted, check_rank, delivered, empty_like, run
from jitdnn.primitives.routines import losses

_OP = "cross_entropy"
_REDUCTIONS = ("mean", "sum", "none")
# The kernel compares class numbers as floats, and f32 holds no more of them exactly.
_MOST_CLASSES = 2**24


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    out: Array | None = None,
) -> Array:
    """The loss of logits (batch, classes, ...) or (classes,), given the right classes' indices.

    `reduction` is "mean", "sum" or "none". A mean divides by the total `weight` of the targets
    other than `ignore_index`. `size_average` and `reduce` only keep PyTorch's positions.
    """
    settings = size_average, ignore_index, reduce, reduction, label_smoothing
    return _cross_entropy(NO_GRADIENTS, input, target, weight, *settings, out)[0]


def cross_entropy_forward(
    logits: Array, target: Array, weight: Array | None, reduction: str, smoothing: float
) -> tuple[Array, Array]:
    """The loss, and the divisor for backward. A reduced loss and its gradient have shape (1,)."""
    loss = np.empty(target.shape if reduction == "none" else 1, logits.dtype)
    outputs = {"loss": loss, "divisor": np.empty(1, wide_type(logits.dtype))}
    inputs = {"logits": logits, "target": target, "weight": weight}
    run(losses.cross_entropy, (logits.ndim, reduction, smoothing), inputs, outputs)
    return loss, outputs["divisor"]


def cross_entropy_backward(
    gradient: Array,
    logits: Array,
    target: Array,
    weight: Array | None,
    divisor: Array,
    reduction: str,
    smoothing: float,
) -> Array:
    inputs = {"logits": logits, "target": target, "weight": weight}
    inputs.update(gradient=gradient, divisor=divisor)
    result, settings = empty_like(logits), (logits.ndim, reduction, smoothing)
    run(losses.cross_entropy_backward, settings, inputs, {"result": result})
    return result


@gradient_of(cross_entropy)
def _cross_entropy(
    wanted: Wanted,
    input: Any,
    target: Any,
    weight: Any,
    size_average: Any,
    ignore_index: Any,
    reduce: Any,
    reduction: Any,
    label_smoothing: Any,
    out: Any,
) -> tuple[Array, Pullback]:
    if size_average is not None or reduce is not None:
        raise refusal(_OP, "size_average and reduce are not offered; use reduction")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise refusal(_OP, f"reduction is {reduction!r}, but must be one of {_REDUCTIONS}")
    smoothing = checked_number(f"{_OP}: label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise refusal(_OP, f"label_smoothing is {smoothing}, but must be from 0 to 1")
    x, w = floats(_OP, ("weight",), input=input, weight=weight)
    check_rank(_OP, x, 1)
    logits = x if x.ndim > 1 else x[None]
    batch, classes, *space = logits.shape
    if not 0 < classes <= _MOST_CLASSES:
        raise UnimplementedError(f"{_OP}: input has {classes} classes, but must have 1 to 2**24")
    if w is not None and w.shape != (classes,):
        raise refusal(_OP, f"weight has shape {w.shape}, but input has {classes} classes")
    ignored = integer(_OP, "ignore_index", ignore_index, -(2**63))
    indices = checked_indices(_OP, "target", target, classes, "classes", ignored)
    if indices.shape != (shape := (batch, *space) if x.ndim > 1 else ()):
        raise refusal(_OP, f"target has shape {indices.shape}, but input {x.shape} needs {shape}")
    tensors = logits, indices.reshape(batch, *space), w
    loss, divisor = cross_entropy_forward(*tensors, reduction, smoothing)

    def pullback(dy: Array) -> dict[str, Array]:
        dx = cross_entropy_backward(dy.reshape(loss.shape), *tensors, divisor, reduction, smoothing)
        return {"input": dx.reshape(x.shape)}

    return delivered(_OP, loss.reshape(shape if reduction == "none" else ()), out), pullback
