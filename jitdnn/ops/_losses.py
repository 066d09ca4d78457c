"""Cross entropy and the mean squared error."""

from typing import Any

from numpy.typing import ArrayLike

from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import UnimplementedError, checked_number
from jitdnn.core.layout import broadcast_dims
from jitdnn.graph.arrays.computing import compute
from jitdnn.operators.losses import CrossEntropy
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import (
    Array,
    check_rank,
    checked_indices,
    floats,
    integer,
    refusal,
)
from jitdnn.ops._composed import Composed
from jitdnn.ops._gradients import differentiable

_OP = "cross_entropy"
_REDUCTIONS = ("mean", "sum", "none")


@differentiable("input")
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
    _check_reduction(_OP, size_average, reduce, reduction)
    smoothing = checked_number(f"{_OP}: label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise refusal(_OP, f"label_smoothing is {smoothing}, but must be from 0 to 1")
    x, w = floats(_OP, ("weight",), input=input, weight=weight)
    check_rank(_OP, x, 1)
    logits = x if x.ndim > 1 else x.reshape(1, x.size)
    batch, classes, *space = logits.shape
    if not classes:
        raise UnimplementedError(f"{_OP}: input has 0 classes, but must have at least 1")
    if w is not None and w.shape != (classes,):
        raise refusal(_OP, f"weight has shape {w.shape}, but input has {classes} classes")
    ignored = integer(_OP, "ignore_index", ignore_index, -(2**63))
    indices = checked_indices(_OP, "target", target, classes, "classes", ignored)
    if indices.shape != (shape := (batch, *space) if x.ndim > 1 else ()):
        raise refusal(_OP, f"target has shape {indices.shape}, but input {x.shape} needs {shape}")
    tensors = {"src": logits, "target": indices.reshape(batch, *space), "weights": w}
    operator = CrossEntropy.of(reduction, smoothing)
    return apply(_OP, operator, tensors, out, shape if reduction == "none" else ())[0]


@differentiable("input", "target", "weight")
def mse_loss(
    input: ArrayLike,
    target: ArrayLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: ArrayLike | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """weight * (input - target)**2, with the `reduction` "mean", "sum" or "none".

    `input` and `target` broadcast. `weight` has input's shape, and a mean divides by its sum.
    """
    op = "mse_loss"
    _check_reduction(op, size_average, reduce, reduction)
    x, y, w = floats(op, ("weight",), input=input, target=target, weight=weight)
    check_rank(op, x, 0)
    if (
        broadcast_dims((1,) * (y.ndim - x.ndim) + x.shape, (1,) * (x.ndim - y.ndim) + y.shape)
        is None
    ):
        raise refusal(op, f"input has shape {x.shape} and target {y.shape}, which do not broadcast")
    if w is not None and w.shape != x.shape:
        raise refusal(op, f"weight has shape {w.shape}, but input has {x.shape}")
    return _SQUARED_ERROR(reduction, x, y, w, out=out)


def _squared_error(reduction: str, x: Any, target: Any, weight: Any) -> Any:
    wide = wide_type(x.dtype)
    loss: Any = compute("mse_loss", lambda a, b: (a - b) * (a - b), x, target, dtype=wide)
    if weight is not None:
        loss = loss * weight
    if reduction == "sum":
        loss = loss.sum()
    elif reduction == "mean":
        loss = loss.mean() if weight is None else loss.sum() / weight.sum(dtype=wide)
    return loss.astype(x.dtype, copy=False)


_SQUARED_ERROR = Composed("mse_loss", _squared_error)


def _check_reduction(op: str, size_average: object, reduce: object, reduction: object) -> None:
    if size_average is not None or reduce is not None:
        raise refusal(op, "size_average and reduce are not offered; use reduction")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise refusal(op, f"reduction is {reduction!r}, but must be one of {_REDUCTIONS}")
