"""The normalizations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import checked_number
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.ops import _norm_passes as passes
from jitdnn.ops._arguments import Array, floats, integer, is_sequence, refusal, wide_type
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._routines import (
    NO_GRADIENTS,
    Wanted,
    check_rank,
    delivered,
    destination,
    empty_like,
    laid_out_like,
)
from jitdnn.primitives.routines.norms import Axes

# Each may be absent, or be f32 beside narrower data.
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """Normalizes each channel of (batch, channels, ...) by the running statistics.

    In training it uses the batch's own, and updates the running ones, if any, in place.
    """
    tensors = input, running_mean, running_var, weight, bias
    return _channel_norm("batch_norm", NO_GRADIENTS, *tensors, momentum, eps, out, training)[0]


def instance_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """Normalizes each channel of each sample, and updates any running statistics in place.

    Without `use_input_stats`, it normalizes by the running statistics.
    """
    tensors = input, running_mean, running_var, weight, bias
    settings = momentum, eps, out, use_input_stats
    return _channel_norm("instance_norm", NO_GRADIENTS, *tensors, *settings)[0]


def layer_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """Normalizes over the last axes, which have `normalized_shape`, as `weight` and `bias` do."""
    return _layer_norm(NO_GRADIENTS, input, normalized_shape, weight, bias, eps, out)[0]


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """Normalizes each group of channels of each sample. `weight` and `bias` are per channel."""
    return _group_norm(NO_GRADIENTS, input, num_groups, weight, bias, eps, out)[0]


def local_response_norm(
    input: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    out: Array | None = None,
) -> Array:
    """input * (k + alpha * the mean of input**2 over `size` neighbouring channels) ** -beta."""
    return _local_response_norm(NO_GRADIENTS, input, size, alpha, beta, k, out)[0]


def _channel_norm(
    op: str,
    wanted: Wanted,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    momentum: Any,
    eps: Any,
    out: Any,
    measures: Any,
) -> tuple[Array, Pullback]:
    """If it `measures`, it uses the statistics of the input and not the running ones."""
    running = {"running_mean": running_mean, "running_var": running_var}
    x, w, b, mean, variance = floats(
        op, _PARAMETERS, _PARAMETERS, input=input, weight=weight, bias=bias, **running
    )
    check_rank(op, x, 2)
    _check_shapes(op, x.shape[1:2], weight=w, bias=b, running_mean=mean, running_var=variance)
    if (mean is None) != (variance is None) or (mean is None and not measures):
        flag = "training" if op == "batch_norm" else "use_input_stats"
        raise refusal(op, f"needs running_mean and running_var; with {flag}=True both may be None")
    axes = passes.batch_axes(x.ndim)
    # Copies, as a later call may update the caller's before this one's pullback runs.
    copies = () if mean is None else (mean.copy(), variance.copy())
    if not measures:
        return _normalize(op, wanted, x, w, b, eps, out, x.shape, axes, copies)[:2]

    if op == "instance_norm":
        axes = axes._replace(statistics=(0, 1))
    count = math.prod(size for dim, size in enumerate(x.shape) if dim not in axes.statistics)
    if count == 1:
        raise refusal(op, f"input has shape {x.shape}, but a variance needs more than one value")
    if copies:
        momentum = checked_number(f"{op}: momentum", momentum)
        for name, array in running.items():
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise refusal(op, f"{name} is updated in place, so must be a writable NumPy array")
    y, pullback, measured = _normalize(op, wanted, x, w, b, eps, out, x.shape, axes)
    if copies and x.size:
        passes.update_running(copies[0], copies[1], measured[0], measured[1], momentum, count)
        running_mean[...], running_var[...] = copies
    return y, pullback


@gradient_of(batch_norm)
def _batch_norm_vjp(wanted: Wanted, training: Any, **arguments: Any) -> tuple[Array, Pullback]:
    return _channel_norm("batch_norm", wanted, measures=training, **arguments)


@gradient_of(instance_norm)
def _instance_norm_vjp(
    wanted: Wanted, use_input_stats: Any, **arguments: Any
) -> tuple[Array, Pullback]:
    return _channel_norm("instance_norm", wanted, measures=use_input_stats, **arguments)


@gradient_of(layer_norm)
def _layer_norm(
    wanted: Wanted, input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any, out: Any
) -> tuple[Array, Pullback]:
    op = "layer_norm"
    x, w, b = floats(op, _PARAMETERS, _PARAMETERS, input=input, weight=weight, bias=bias)
    check_rank(op, x, 1, MAX_RANK - 1)
    sizes = normalized_shape if is_sequence(normalized_shape) else [normalized_shape]
    shape = tuple([integer(op, "normalized_shape", size, 0) for size in sizes])
    if not shape or x.shape[-len(shape) :] != shape:
        raise refusal(op, f"normalized_shape is {shape}, but must be the end of input's {x.shape}")
    _check_shapes(op, shape, weight=w, bias=b)
    lines, length = x.shape[: -len(shape)] or (1,), math.prod(shape)
    # The kernel normalizes one axis, and only C order is sure to make one of several.
    data = np.ascontiguousarray(x) if shape[1:] else x
    # As one axis, any number of lines shares a kernel.
    dims = (math.prod(lines), length) if data.flags.c_contiguous else (*lines, length)
    axes = Axes(len(dims), tuple(range(len(dims) - 1)), (len(dims) - 1,))
    y, backward, _ = _normalize(op, wanted, data, w, b, eps, out, dims, axes)
    if data is x:
        return y, backward

    def pullback(dy: Array) -> dict[str, Array]:
        gradients = backward(dy)
        return {**gradients, "input": laid_out_like(gradients["input"], x)}

    return laid_out_like(y, x) if out is None else y, pullback


@gradient_of(group_norm)
def _group_norm(
    wanted: Wanted, input: Any, num_groups: Any, weight: Any, bias: Any, eps: Any, out: Any
) -> tuple[Array, Pullback]:
    op = "group_norm"
    x, w, b = floats(op, _PARAMETERS, _PARAMETERS, input=input, weight=weight, bias=bias)
    check_rank(op, x, 2, MAX_RANK - 1)
    groups, (batch, channels, *space) = integer(op, "num_groups", num_groups), x.shape
    if channels % groups:
        raise refusal(op, f"num_groups is {groups}, which does not divide {channels} channels")
    _check_shapes(op, (channels,), weight=w, bias=b)
    dims = batch, groups, channels // groups, *space
    return _normalize(op, wanted, x, w, b, eps, out, dims, Axes(len(dims), (0, 1), (1, 2)))[:2]


@gradient_of(local_response_norm)
def _local_response_norm(
    wanted: Wanted, input: Any, size: Any, alpha: Any, beta: Any, k: Any, out: Any
) -> tuple[Array, Pullback]:
    op = "local_response_norm"
    (x,) = floats(op, input=input)
    check_rank(op, x, 2)
    size, named = integer(op, "size", size), {"alpha": alpha, "beta": beta, "k": k}
    numbers = [checked_number(f"{op}: {name}", value) for name, value in named.items()]

    def pullback(dy: Array) -> dict[str, Array]:
        passes.local_response_pass(x, dy, dx := empty_like(x), size, *numbers)
        return {"input": dx}

    passes.local_response_pass(x, None, y := destination(op, out, x.shape, x), size, *numbers)
    return delivered(op, y, out), pullback


def _normalize(
    op: str,
    wanted: Wanted,
    x: Array,
    w: Array | None,
    b: Array | None,
    eps: Any,
    out: object,
    dims: Ints,
    axes: Axes,
    given: Sequence[Array] = (),
) -> tuple[Array, Pullback, Sequence[Array]]:
    """The result, its pullback and the statistics, with x viewed as `dims`."""
    if (eps := checked_number(f"{op}: eps", eps)) < 0:
        raise refusal(op, f"eps is {eps}, but must be 0 or more")
    y, data = destination(op, out, x.shape, x, w, b), x.reshape(dims)
    kept, weighted = ([dims[dim] for dim in own] for own in (axes.statistics, axes.weight))
    scale, shift = (None if each is None else each.reshape(weighted) for each in (w, b))
    mean, variance = given or [np.empty(kept, wide_type(x.dtype)) for _ in range(2)]
    settings = axes, eps, bool(given)
    passes.normalize_forward(data, scale, shift, y.reshape(dims), mean, variance, *settings)

    def pullback(dy: Array) -> dict[str, Array]:
        dx, learns = empty_like(x), "weight" in wanted or "bias" in wanted
        types = [(x if each is None else each).dtype for each in (w, b)]
        dw, db = (np.empty(weighted, dtype) if learns else None for dtype in types)
        tensors = dy.reshape(dims), data, scale, mean, variance, dx.reshape(dims), dw, db
        passes.normalize_backward(*tensors, *settings)
        gradients = {"input": dx}
        for name, found, own in ("weight", dw, w), ("bias", db, b):
            if found is not None and own is not None:
                gradients[name] = found.reshape(own.shape)
        return gradients

    return delivered(op, y, out), pullback, (mean, variance)


def _check_shapes(op: str, shape: Ints, **arrays: Array | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != shape:
            raise refusal(op, f"{name} has shape {array.shape}, but input needs {shape}")
