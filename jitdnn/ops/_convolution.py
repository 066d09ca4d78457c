"""`conv` and `conv_transpose`, in one to three dimensions."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal

from numpy.typing import ArrayLike

from jitdnn.core.descriptor import SIZE_LIMIT
from jitdnn.core.errors import UnimplementedError
from jitdnn.core.layout import Ints
from jitdnn.operators.convolution import Convolution, same_padding
from jitdnn.operators.layouts import spatial_axes
from jitdnn.ops._apply import remembered
from jitdnn.ops._arguments import Array, floats, integer, per_axis, refusal
from jitdnn.ops._epilogue import EpilogueLike, apply_product
from jitdnn.ops._gradients import differentiable
from jitdnn.ops._packing import Weight, snapshot
from jitdnn.runtime.settings import convolution_algorithm

Sizes = int | Sequence[int]
Method = Literal["auto", "direct", "winograd"]

_ALGORITHMS = ("auto", "direct", "winograd")


@differentiable("input", "weight", "bias")
def conv(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | Literal["same", "valid"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    algorithm: Method = "auto",
    epilogue: EpilogueLike = None,
    out: Array | None = None,
) -> Array:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, as the rank of the weights implies.

    The input is ([batch,] in, space...), weight (out, in / groups, kernel...) and bias (out,).

    `algorithm="auto"` may choose Winograd, in which a NaN, an infinity or a huge input also spoils
    nearby outputs whose windows do not hold it. `algorithm="direct"` rules that out, and
    `JITDNN_CONV_ALGORITHM=direct` does so for the whole process.
    """
    x, w, b = floats("conv", ("bias",), input=input, weight=snapshot(weight), bias=bias)
    operator = _operator("conv", w.shape, stride, padding, dilation, algorithm)
    return _convolve("conv", operator, x, w, b, groups, epilogue, out)


@differentiable("input", "weight", "bias")
def conv_transpose(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | Literal["same", "valid"] = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    algorithm: Method = "auto",
    epilogue: EpilogueLike = None,
    out: Array | None = None,
) -> Array:
    """PyTorch's `conv_transpose1d`, `2d` or `3d`, as the rank of the weights implies.

    The input is ([batch,] in, space...), weight (in, out / groups, kernel...) and bias (out,).
    As in `conv`, `algorithm="auto"` may choose Winograd.
    """
    op = "conv_transpose"
    x, w, b = floats(op, ("bias",), input=input, weight=snapshot(weight), bias=bias)
    operator = _operator(op, w.shape, stride, padding, dilation, algorithm, output_padding)
    return _convolve(op, operator, x, w, b, groups, epilogue, out)


def _convolve(
    op: str,
    operator: Convolution,
    x: Any,
    w: Any,
    b: Any,
    groups: Any,
    epilogue: object,
    out: object,
) -> Array:
    if type(groups) is not int or groups < 1:
        groups = integer(op, "groups", groups)
    shapes = x.shape, w.shape, None if b is None else b.shape
    shape = remembered(_result_shape, x)(op, operator, *shapes, groups)
    if x.ndim < w.ndim:
        x = x.reshape(1, *x.shape)
    tensors = {"src": x, "weights": operator.from_pytorch(w, groups), "bias": b}
    try:
        return apply_product(op, operator, tensors, epilogue, out, shape)
    except UnimplementedError as failure:
        obstacle = failure.message.partition(": ")[2]
        raise UnimplementedError(
            f"{op}: with algorithm={operator.algorithm!r}, {obstacle}"
        ) from None


def _operator(
    op: str, weight: Ints, stride: Any, padding: Any, dilation: Any, algorithm: Any, extra: Any = 0
) -> Convolution:
    """`extra` is the `output_padding` of a transposed convolution."""
    if not isinstance(algorithm, str) or algorithm not in _ALGORITHMS:
        raise refusal(op, f"algorithm is {algorithm!r}, but must be one of {_ALGORITHMS}")
    if algorithm == "auto":
        algorithm = convolution_algorithm()
    # Other values may not be hashable, or may equal an integer without being one.
    is_plain = type(stride) is type(padding) is type(dilation) is type(extra) is int
    check = _remembered_operator if is_plain else _checked_operator
    return check(op, weight, stride, padding, dilation, algorithm, extra)


def _checked_operator(
    op: str, weight: Ints, stride: Any, padding: Any, dilation: Any, algorithm: str, extra: Any
) -> Convolution:
    transposed, axes = op == "conv_transpose", len(weight) - 2
    if not 1 <= axes <= 3 or 0 in weight:
        channels = "in, out / groups" if transposed else "out, in / groups"
        raise refusal(
            op,
            f"weight has shape {weight}, but must be ({channels}, kernel...), "
            "with 1 to 3 kernel axes, and not empty",
        )
    stride = per_axis(op, "stride", stride, axes)
    dilation = per_axis(op, "dilation", dilation, axes)
    if not isinstance(padding, str):
        before = after = per_axis(op, "padding", padding, axes, 0)
    elif padding == "valid":
        before = after = (0,) * axes
    elif padding != "same":
        raise refusal(op, f"padding is {padding!r}, but must be 'same', 'valid' or integers")
    elif max(stride) > 1:
        raise refusal(op, f"padding='same' needs a stride of 1, but stride is {stride}")
    else:
        before, after = same_padding(weight[2:], dilation)
    if transposed:
        extra = per_axis(op, "output_padding", extra, axes, 0)
        if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
            raise refusal(
                op,
                f"output_padding is {extra}, but must be smaller than "
                f"stride {stride} or dilation {dilation}",
            )
        after = tuple(a - e for a, e in zip(after, extra, strict=True))
    return Convolution.of(stride, dilation, before, after, transposed, algorithm)


_remembered_operator = lru_cache(maxsize=1024)(_checked_operator)


@lru_cache(maxsize=1024)
def _result_shape(
    op: str, operator: Convolution, x: Ints, w: Ints, b: Ints | None, groups: int
) -> Ints:
    """It also checks that the tensors fit together."""
    if len(w) - len(x) not in (0, 1):
        raise refusal(
            op,
            f"input has shape {x}, but weight {w} needs {len(w)} axes, "
            f"or {len(w) - 1} without a batch",
        )
    if w[0] % groups:
        raise refusal(op, f"groups is {groups}, which does not divide axis 0 of weight {w}")
    batch, (channels, *sizes) = x[: 1 - len(w)], x[1 - len(w) :]
    inputs, outputs = (w[0], w[1] * groups) if operator.transposed else (w[1] * groups, w[0])
    if channels != inputs:
        complaint = (
            f"input has {channels} channels, but weight {w} with groups={groups} needs {inputs}"
        )
        if x[-1] == inputs:
            complaint += "; channels come before the spatial axes, so pass a transposed view"
        raise refusal(op, complaint)
    if b is not None and b != (outputs,):
        raise refusal(op, f"bias has shape {b}, but weight {w} needs {(outputs,)}")
    results = operator.result_sizes(sizes, w[2:])
    for i, axis in enumerate(spatial_axes(len(w))):
        if not sizes[i]:
            raise refusal(op, f"input has {axis} 0, but only its batch may be empty")
        if results[i] >= 1:
            continue
        padded = sizes[i] + operator.before[i] + operator.after[i]
        span = (w[2 + i] - 1) * operator.dilation[i] + 1
        complaint = f"or {padded} with padding, but the kernel of weight spans {span}"
        if operator.transposed:
            complaint = f"and padding {operator.before[i]} leaves nothing of the result"
        raise refusal(op, f"input has {axis} {sizes[i]}, {complaint}")
    shape = *batch, outputs, *results
    if 8 * prod(filter(None, shape)) >= SIZE_LIMIT or max(operator.after) >= 2**31:
        raise refusal(op, f"stride, padding or dilation is too large, for a result of {shape}")
    return shape
