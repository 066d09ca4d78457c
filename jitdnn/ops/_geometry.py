"""PyTorch's parameters of a convolution, checked and turned into sizes."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from jitdnn.core.descriptor import SIZE_LIMIT
from jitdnn.core.layout import Ints
from jitdnn.ops._arguments import Array, integer, per_axis, refusal
from jitdnn.primitives.weighted import spatial_axes
from jitdnn.runtime.settings import convolution_algorithm

_ALGORITHMS = ("auto", "direct", "winograd")


class Geometry(NamedTuple):
    """All that a convolution takes besides its tensors, with a number for each spatial axis."""

    transposed: bool
    stride: Ints
    dilation: Ints
    before: Ints
    after: Ints  # the padding at the far end, less any output_padding
    groups: int
    algorithm: str

    @property
    def op(self) -> str:
        return "conv_transpose" if self.transposed else "conv"


def geometry(
    weight_shape: Ints,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    algorithm: Any = "auto",
    *,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Geometry:
    op, axes = "conv_transpose" if transposed else "conv", len(weight_shape) - 2
    if not 1 <= axes <= 3 or 0 in weight_shape:
        channels = "in, out / groups" if transposed else "out, in / groups"
        raise refusal(
            op,
            f"weight has shape {weight_shape}, but must be ({channels}, kernel...), "
            "with 1 to 3 kernel axes, and not empty",
        )
    if not isinstance(algorithm, str) or algorithm not in _ALGORITHMS:
        raise refusal(op, f"algorithm is {algorithm!r}, but must be one of {_ALGORITHMS}")
    if type(groups) is not int or groups < 1:
        groups = integer(op, "groups", groups)
    stride = per_axis(op, "stride", stride, axes)
    dilation = per_axis(op, "dilation", dilation, axes)
    if isinstance(padding, str):
        before, after = _named_padding(op, padding, weight_shape[2:], stride, dilation)
    else:
        before = after = per_axis(op, "padding", padding, axes, 0)
    if transposed:
        extra = per_axis(op, "output_padding", output_padding, axes, 0)
        if any(extra):
            if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
                raise refusal(
                    op,
                    f"output_padding is {extra}, but must be smaller than "
                    f"stride {stride} or dilation {dilation}",
                )
            after = tuple(a - e for a, e in zip(after, extra, strict=True))
    return Geometry(transposed, stride, dilation, before, after, groups, settled(algorithm))


def settled(algorithm: str) -> str:
    """With the environment's say in "auto", since plans are remembered by their geometry."""
    return convolution_algorithm() if algorithm == "auto" else algorithm


def _named_padding(
    op: str, padding: str, kernel: Ints, stride: Ints, dilation: Ints
) -> tuple[Ints, Ints]:
    if padding == "valid":
        return (0,) * len(kernel), (0,) * len(kernel)
    if padding != "same":
        raise refusal(op, f"padding is {padding!r}, but must be 'same', 'valid' or integers")
    if max(stride) > 1:
        raise refusal(op, f"padding='same' needs a stride of 1, but stride is {stride}")
    return same_padding(kernel, dilation)


def same_padding(kernel: Sequence[int], dilation: Sequence[int]) -> tuple[Ints, Ints]:
    """The zeros before and after each axis that keep its size. An odd one goes after."""
    totals = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
    return tuple([total // 2 for total in totals]), tuple([total - total // 2 for total in totals])


def result_size(size: int, span: int, stride: int, padding: int, transposed: bool) -> int:
    """Along one axis, where the dilated kernel covers `span` and `padding` counts both ends."""
    if transposed:
        return (size - 1) * stride + span - padding
    return (size + padding - span) // stride + 1


def result_shape(x: Array, w: Array, b: Array | None, g: Geometry) -> Ints:
    """The shape of the result for a batched input, if the tensors fit together."""
    if w.shape[0] % g.groups:
        raise refusal(
            g.op, f"groups is {g.groups}, which does not divide axis 0 of weight {w.shape}"
        )
    whole, grouped = w.shape[0], w.shape[1] * g.groups
    inputs, outputs = (whole, grouped) if g.transposed else (grouped, whole)
    if x.shape[1] != inputs:
        raise refusal(
            g.op,
            f"input has {x.shape[1]} channels, but weight {w.shape} with groups={g.groups} "
            f"needs {inputs}"
            + "; channels come before the spatial axes, so pass a transposed view"
            * (x.shape[-1] == inputs),
        )
    if b is not None and b.shape != (outputs,):
        raise refusal(g.op, f"bias has shape {b.shape}, but weight {w.shape} needs {(outputs,)}")
    sizes = []
    for i, axis in enumerate(spatial_axes(x.ndim)):
        size, span = x.shape[2 + i], (w.shape[2 + i] - 1) * g.dilation[i] + 1
        padding = g.before[i] + g.after[i]
        if not size:
            raise refusal(g.op, f"input has {axis} 0, but only its batch may be empty")
        sizes.append(result_size(size, span, g.stride[i], padding, g.transposed))
        if g.transposed:
            complaint = f"and padding {g.before[i]} leaves nothing of the result"
        else:
            complaint = f"or {size + padding} with padding, but the kernel of weight spans {span}"
        if sizes[-1] < 1:
            raise refusal(g.op, f"input has {axis} {size}, {complaint}")
    shape = len(x), outputs, *sizes
    if prod(filter(None, shape)) * x.itemsize >= SIZE_LIMIT or max(g.after) >= 2**31:
        raise refusal(g.op, f"stride, padding or dilation is too large, for a result of {shape}")
    return shape
