"""Pooling and interpolation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import UnimplementedError, checked_number
from jitdnn.core.layout import Ints
from jitdnn.operators.pooling import AveragePooling, MaxPooling, Resizing, Windows
from jitdnn.operators.resampling import Resampling
from jitdnn.ops._apply import apply, remembered
from jitdnn.ops._arguments import Array, check_rank, floats, integer, is_sequence, per_axis, refusal
from jitdnn.ops._gradients import differentiable

Size = int | Sequence[int]

_LIMIT = 2**31
_LINEAR_MODES = ("linear", "bilinear", "trilinear")
_MODES = ("nearest", "nearest-exact", "area", *_LINEAR_MODES)


@differentiable("input")
def max_pool(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """The maximum of each window of (batch, channels, space...). `stride` defaults to the window.

    The batch axis may be left out if `kernel_size` is a tuple. `return_indices` is not offered.
    """
    op = "max_pool"
    if return_indices:
        raise UnimplementedError(f"{op}: return_indices is not offered; vjp gives the gradient")
    x, sizes = _image(op, input, "kernel_size", kernel_size)
    windows, counts = _windows(op, sizes, kernel_size, stride, padding, dilation, ceil_mode)
    settings = (None, windows.have_few_taps) if windows.are_global(sizes, counts) else (windows,)
    return _resize(op, remembered(MaxPooling.of, x)(counts, *settings), x, out)


@differentiable("input")
def avg_pool(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """The mean of each window of (batch, channels, space...). `stride` defaults to the window.

    The batch axis may be left out if `kernel_size` is a tuple.
    """
    op = "avg_pool"
    x, sizes = _image(op, input, "kernel_size", kernel_size)
    windows, counts = _windows(op, sizes, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is not None:
        divisor_override = integer(op, "divisor_override", divisor_override)
    elif windows.are_global(sizes, counts):
        # With no window in it, the operator serves images of any size.
        return _resize(op, remembered(AveragePooling.of, x)(counts), x, out)
    operator = remembered(AveragePooling.of, x)(
        counts, windows, bool(count_include_pad), divisor_override
    )
    return _resize(op, operator, x, out)


@differentiable("input")
def adaptive_avg_pool(
    input: ArrayLike, output_size: int | Sequence[int | None], *, out: Array | None = None
) -> Array:
    """Averages (batch, channels, space...) to `output_size`, in which None keeps an axis's size.

    The batch axis may be left out if `output_size` is a tuple.
    """
    op = "adaptive_avg_pool"
    x, sizes = _image(op, input, "output_size", output_size)
    if is_sequence(output_size):
        pairs = zip(sizes, output_size, strict=True)
        output_size = [old if new is None else new for old, new in pairs]
    counts = per_axis(op, "output_size", output_size, len(sizes))
    return _resize(op, remembered(AveragePooling.of, x)(counts), x, out)


@differentiable("input")
def interpolate(
    input: ArrayLike,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """Resizes (batch, channels, space...) to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear" or "trilinear".
    `antialias` is not offered.
    """
    op = "interpolate"
    x, sizes = _image(op, input, "size", None)
    _check_mode(mode, len(sizes), align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise refusal(op, "needs exactly one of size and scale_factor")
    factors = () if scale_factor is None else _factors(scale_factor, sizes)
    if factors:
        size = [math.floor(old * factor) for old, factor in zip(sizes, factors, strict=True)]
    counts = per_axis(op, "size", size, len(sizes))
    if mode == "area":
        return _resize(op, remembered(AveragePooling.of, x)(counts), x, out)
    if factors and not recompute_scale_factor:
        steps = tuple(1 / factor for factor in factors)
    else:
        steps = tuple(old / new for old, new in zip(sizes, counts, strict=True))
    mode = "linear" if mode in _LINEAR_MODES else mode
    return _resize(
        op, remembered(Resampling.of, x)(counts, mode, steps, bool(align_corners)), x, out
    )


def _resize(op: str, operator: Resizing, x: Any, out: object) -> Array:
    """The operator needs a batch axis."""
    shape = x.shape[: -len(operator.sizes)] + operator.sizes
    if x.ndim < len(operator.sizes) + 2:
        x = x.reshape(1, *x.shape)
    return apply(op, operator, {"src": x}, out, shape)[0]


def _image(op: str, input: object, name: str, size: Any) -> tuple[Array, Ints]:
    """The input and its spatial sizes, of which there are as many as a sequence `size` has."""
    (x,) = floats(op, input=input)
    if not is_sequence(size):
        check_rank(op, x, 3, 5)
        rank = x.ndim - 2
    elif not 1 <= (rank := len(size)) <= 3:
        raise refusal(op, f"{name} is {size!r}, but there must be 1 to 3 spatial axes")
    elif x.ndim - rank not in (1, 2):
        raise refusal(
            op, f"input has shape {x.shape}, but {name} {size} needs {rank + 1} or {rank + 2} axes"
        )
    sizes = x.shape[-rank:]
    if 0 in sizes or max(sizes) >= _LIMIT:
        raise refusal(op, f"input has shape {x.shape}, but spatial sizes are from 1 to 2**31 - 1")
    return x, sizes


def _windows(
    op: str, sizes: Ints, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Windows, Ints]:
    rank = len(sizes)
    kernel = per_axis(op, "kernel_size", kernel, rank)
    is_default = stride is None or (is_sequence(stride) and not len(stride))
    stride = kernel if is_default else per_axis(op, "stride", stride, rank)
    padding = per_axis(op, "padding", padding, rank, 0)
    windows = Windows(kernel, stride, padding, per_axis(op, "dilation", dilation, rank))
    if math.prod(kernel) >= _LIMIT:
        raise refusal(op, f"kernel_size is {kernel}, but its volume must be below 2**31")
    if any(2 * pad > taps for pad, taps in zip(padding, kernel, strict=True)):
        raise refusal(op, f"padding is {padding}, but must be at most half of kernel_size {kernel}")
    counts = windows.counts(sizes, bool(ceil_mode))
    if min(counts) < 1:
        raise refusal(
            op,
            f"input has spatial sizes {sizes}, too small for kernel_size {kernel} "
            f"with padding {padding} and dilation {windows.dilation}",
        )
    return windows, counts


def _check_mode(mode: object, rank: int, align_corners: object, antialias: object) -> None:
    op = "interpolate"
    if not isinstance(mode, str) or mode not in _MODES:
        complaint = f"mode is {mode!r}, but must be one of {', '.join(_MODES)}"
        if mode in ("bicubic", "lanczos"):
            raise UnimplementedError(f"{op}: {complaint}")
        raise refusal(op, complaint)
    if antialias:
        raise UnimplementedError(f"{op}: antialias is not offered; mode='area' also smooths")
    if mode in _LINEAR_MODES and mode != (fitting := _LINEAR_MODES[rank - 1]):
        raise refusal(op, f"mode is {mode!r}, but input with {rank} spatial axes needs {fitting!r}")
    if mode not in _LINEAR_MODES and align_corners is not None:
        raise refusal(op, f"align_corners is for the linear modes, but mode is {mode!r}")


def _factors(given: Any, sizes: Ints) -> list[float]:
    op = "interpolate"
    values = given if isinstance(given, tuple | list) or np.ndim(given) else [given] * len(sizes)
    factors = [checked_number(f"{op}: scale_factor", value) for value in values]
    if len(factors) != len(sizes) or not all(
        1 <= size * factor < _LIMIT for size, factor in zip(sizes, factors, strict=True)
    ):
        raise refusal(
            op,
            f"scale_factor is {given!r}, but must take each of the spatial sizes {sizes} "
            "to one from 1 to 2**31 - 1",
        )
    return factors
