"""The normalizations."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import checked_number
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.core.traced_math import sqrt
from jitdnn.core.tracing import Traced
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.arrays.reductions import Axes
from jitdnn.graph.arrays.updates import check_updatable, update
from jitdnn.graph.tracer import Tracer, active
from jitdnn.operators import eager
from jitdnn.operators.local_response import LocalResponse
from jitdnn.operators.normalization import STATISTICS, Normalization, RunningStatistics
from jitdnn.operators.operator import Apply
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import (
    Array,
    check_rank,
    floats,
    integer,
    is_sequence,
    refusal,
)
from jitdnn.ops._composed import Composed
from jitdnn.ops._elementwise import stop_gradient
from jitdnn.ops._gradients import differentiable

# Each may be absent, or be f32 beside narrower data.
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


@differentiable("input", "weight", "bias")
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
    return _channel_norm("batch_norm", (1,), *tensors, training, momentum, eps, out)


@differentiable("input", "weight", "bias")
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
    return _channel_norm("instance_norm", (0, 1), *tensors, use_input_stats, momentum, eps, out)


@differentiable("input", "weight", "bias")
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
    op = "layer_norm"
    x, w, b = floats(op, _PARAMETERS, _PARAMETERS, input=input, weight=weight, bias=bias)
    check_rank(op, x, 1, MAX_RANK - 1)
    shape = _normalized_shape(op, normalized_shape, x)
    _check_shapes(op, shape, weight=w, bias=b)
    whole, lead = x.shape, x.ndim - len(shape)
    if x.flags.c_contiguous:  # As one axis, any number of rows shares a kernel.
        x, lead = x.reshape(math.prod(whole[:lead]), *shape), 1
    elif not lead:
        x, lead = x.reshape(1, *shape), 1
    dims = tuple(range(x.ndim))
    operator = Normalization.of(dims[:lead], dims[lead:], _epsilon(op, eps), kind=op)
    return apply(op, operator, {"src": x, "weights": w, "bias": b}, out, whole)[0]


@differentiable("input", "weight")
def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """weight * input / sqrt(mean(input**2) + eps), over the last axes, of `normalized_shape`.

    `eps` defaults to the machine epsilon of float32, or for float64 input to that of float64.
    """
    op = "rms_norm"
    x, w = floats(op, _PARAMETERS, _PARAMETERS, input=input, weight=weight)
    check_rank(op, x, 1)
    shape = _normalized_shape(op, normalized_shape, x)
    _check_shapes(op, shape, weight=w)
    eps = float(np.finfo(wide_type(x.dtype)).eps) if eps is None else _epsilon(op, eps)
    return _RMS_NORM((len(shape), eps), x, w, out=out)


def _rms_normalized(settings: tuple[int, float], x: Any, weight: Any) -> Any:
    rank, eps = settings
    axes = Axes(x, range(-rank, 0), keepdims=True)

    def normalized(element: Traced, count: Traced, gain: Traced) -> Traced:
        return element * (1 / sqrt(axes.sum(element * element) / count + eps)) * gain

    operands = x, axes.count, 1 if weight is None else weight
    return compute(
        "rms_norm", normalized, *operands, dtype=x.dtype, operand_type=wide_type(x.dtype)
    )


_RMS_NORM = Composed("rms_norm", _rms_normalized)


@differentiable("input", "weight", "bias")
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
    op = "group_norm"
    x, w, b = floats(op, _PARAMETERS, _PARAMETERS, input=input, weight=weight, bias=bias)
    check_rank(op, x, 2, MAX_RANK - 1)
    groups, channels = integer(op, "num_groups", num_groups), x.shape[1]
    if channels % groups:
        raise refusal(op, f"num_groups is {groups}, which does not divide {channels} channels")
    _check_shapes(op, (channels,), weight=w, bias=b)
    operator = Normalization.of((0, 1), (1,), _epsilon(op, eps), groups=groups, kind=op)
    return apply(op, operator, {"src": x, "weights": w, "bias": b}, out)[0]


@differentiable("input")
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
    op = "local_response_norm"
    (x,) = floats(op, input=input)
    check_rank(op, x, 2)
    size, named = integer(op, "size", size), {"alpha": alpha, "beta": beta, "k": k}
    alpha, beta, k = [checked_number(f"{op}: {name}", value) for name, value in named.items()]
    # Unlike DNNL's, a window of even size is whole, with its extra channel before the centre.
    operator = LocalResponse.of(size, (size // 2, (size - 1) // 2), alpha, beta, k)
    return apply(op, operator, {"src": x}, out)[0]


def _channel_norm(
    op: str,
    statistics_dims: Ints,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    measures: Any,
    momentum: Any,
    eps: Any,
    out: Any,
) -> Array:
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
    tensors, eps = {"src": x, "weights": w, "bias": b}, _epsilon(op, eps)
    if (trace := active.get()) and mean is not None:
        tensors["src"] = trace.lifted(
            x
        )  # Even for a constant input, each call uses the statistics.
    if not measures:
        # Copies, as a later call may update the caller's before this one's pullback runs.
        given = (mean, variance) if trace else (mean.copy(), variance.copy())
        tensors |= dict(zip(STATISTICS, given, strict=True))
        return apply(op, Normalization.of((1,), (1,), eps, is_given=True, kind=op), tensors, out)[0]

    count = math.prod(size for dim, size in enumerate(x.shape) if dim not in statistics_dims)
    if count == 1:
        raise refusal(op, f"input has shape {x.shape}, but a variance needs more than one value")
    operator = Normalization.of(statistics_dims, (1,), eps, kind=op)
    if mean is None:
        return apply(op, operator, tensors, out)[0]
    momentum = checked_number(f"{op}: momentum", momentum)
    for name, array in running.items():
        if type(array) is Tracer:
            check_updatable(f"{op}'s update of {name}", array)
        elif not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise refusal(op, f"{name} is updated in place, so must be a writable NumPy array")
    y, *measured = apply(op, operator, tensors, out, others=STATISTICS)
    if x.size and trace:
        old = [each if type(each) is Tracer else trace.variable(each) for each in running.values()]
        for target, new in zip(
            old, _moved(trace.apply, old, measured, momentum, count), strict=True
        ):
            update(target, stop_gradient(new))
    elif x.size:
        moved = _moved(eager.apply, (mean, variance), measured, momentum, count)
        running_mean[...], running_var[...] = moved
    return y


def _moved(
    run: Apply, running: Sequence[Any], measured: Sequence[Array], momentum: float, count: int
) -> Iterable[Any]:
    """The running statistics, with some blended in that were over `count` values each."""
    rows = [each.reshape(-1, len(running[0])) for each in measured]
    enters, operator = momentum / len(rows[0]), RunningStatistics.of()
    shares = np.array([1 - momentum, enters, enters * count / (count - 1)])
    tensors = dict(zip(operator.inputs, (*running, *rows, shares), strict=True))
    return run(operator, tensors, operator.results).values()


def _normalized_shape(op: str, given: Any, x: Array) -> Ints:
    sizes = given if is_sequence(given) else [given]
    shape = tuple([integer(op, "normalized_shape", size, 0) for size in sizes])
    if not shape or x.shape[-len(shape) :] != shape:
        raise refusal(op, f"normalized_shape is {shape}, but must be the end of input's {x.shape}")
    return shape


def _epsilon(op: str, eps: object) -> float:
    if (number := checked_number(f"{op}: eps", eps)) < 0:
        raise refusal(op, f"eps is {number}, but must be 0 or more")
    return number


def _check_shapes(op: str, shape: Ints, **arrays: Array | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != shape:
            raise refusal(op, f"{name} has shape {array.shape}, but input needs {shape}")
