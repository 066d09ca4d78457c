"""The negative log likelihood. Cross entropy arrives as that of a log softmax."""

from typing import Any

import numpy as np

from jitdnn.core.data_types import wide_type
from jitdnn.graph.arrays.lookups import check_range, gather
from jitdnn.graph.arrays.shaping import with_rank
from jitdnn.torch.backend.translation import overloads, translates, wide

# ATen's numbers for the reductions. The third is the sum.
_NONE, _MEAN = 0, 1
_MOST_CLASSES_IN_F32 = 2**24


def _targets(x: Any, target: Any, weight: Any, ignored: int) -> tuple[int, Any, Any, Any]:
    """The axis of the classes. Then for each target: its class, if it counts, and its weight."""
    axis = min(1, x.ndim - 1)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]).astype(np.int64)
    counts = target != ignored
    classes: Any = np.where(counts, target, 0)
    shares = (
        wide_type(x.dtype).type(1)
        if weight is None
        else wide(gather(with_rank(weight, x.ndim), {x.ndim - 1: classes}))
    )
    return axis, classes, counts, np.where(counts, shares, 0)


@translates(*overloads("nll_loss_forward", "nll_loss2d_forward"))
def nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    axis, classes, counts, shares = _targets(x, target, weight, ignored)
    message = "target {index} is out of bounds for {length} classes"
    check_range(classes, 0, x.shape[axis] - 1, x.shape[axis], IndexError, message)
    losses = np.where(counts, -wide(gather(x, {axis: classes})) * shares, 0)
    total = shares.sum()
    if reduction == _NONE:
        return losses.squeeze(axis), np.zeros_like(total) if x.ndim > 1 else total
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


@translates(*overloads("nll_loss_backward", "nll_loss2d_backward"))
def nll_loss_backward(
    dy: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    axis, classes, counts, shares = _targets(x, target, weight, ignored)
    dy = wide(dy).reshape(classes.shape) if reduction == _NONE else wide(dy)
    slopes = np.where(counts, -shares * (dy / wide(total) if reduction == _MEAN else dy), 0)
    # Compared as floats, this fuses into the log softmax's gradient and is never stored.
    dtype = slopes.dtype if x.shape[axis] <= _MOST_CLASSES_IN_F32 else np.float64
    numbers = np.arange(x.shape[axis], like=x).reshape(-1, *(1,) * (x.ndim - axis - 1))
    return np.where(numbers.astype(dtype) == classes.astype(dtype), slopes, 0)
