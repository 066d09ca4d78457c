"""`quantize_linear` and `dequantize_linear`, which have the meaning of ONNX's operators."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitdnn.graph.arrays.quantized import dequantized, quantized
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.eager import DType
from jitdnn.ops._arguments import Array, as_array, check_rank, floats, integer, refusal
from jitdnn.ops._composed import Composed
from jitdnn.ops._gradients import differentiable
from jitdnn.ops._tape import plain

_INTEGERS = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32)


def quantize_linear(
    input: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """`round(input / scale) + zero_point`, with ties to even, saturated to uint8, int8 or int32.

    The scale and the zero point are each one number, or a vector along `axis`. The result has the
    type `dtype`, or else the zero point's, or else uint8.
    """
    op = "quantize_linear"
    x, scale = floats(op, input=plain(input), scale=plain(scale))
    try:
        stored = np.dtype(getattr(zero_point, "dtype", np.uint8) if dtype is None else dtype)
    except TypeError:
        raise refusal(op, f"dtype is {dtype!r}, which is not a NumPy type") from None
    _check_integers(op, "zero_point" if dtype is None else "dtype", stored)
    zero = _zero_point(op, zero_point, stored)
    return _QUANTIZED((_axis(op, x, scale, zero, axis), stored), x, scale, zero, out=out)


@differentiable("scale")
def dequantize_linear(
    input: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    out: Array | None = None,
) -> Array:
    """`(input - zero_point) * scale`, for an input of uint8, int8 or int32.

    The scale and the zero point are each one number, or a vector along `axis`. The result has the
    scale's type, which for Python's numbers is float32.
    """
    op = "dequantize_linear"
    x = as_array(op, "input", input)
    _check_integers(op, "input", x.dtype)
    if not hasattr(plain(scale), "dtype") or getattr(scale, "is_weak", False):
        _, scale = floats(op, default=np.empty(0, np.float32), scale=scale)
    (scale,) = floats(op, scale=scale)
    zero = _zero_point(op, zero_point, x.dtype)
    return _DEQUANTIZED(_axis(op, x, plain(scale), zero, axis), x, scale, zero, out=out)


def _check_integers(op: str, name: str, dtype: DType) -> None:
    if dtype not in _INTEGERS:
        raise refusal(op, f"{name} has type {dtype}, but must be uint8, int8 or int32")


def _zero_point(op: str, given: Any, dtype: DType) -> Any:
    """Python's integers take the type of the data, if they fit it."""
    if given is None:
        return None
    zero: Any = as_array(op, "zero_point", given)
    if zero.dtype == dtype:
        return zero
    is_typed = hasattr(given, "dtype") and not getattr(given, "is_weak", False)
    if is_typed or zero.dtype.kind != "i":
        raise refusal(op, f"zero_point has type {zero.dtype}, but the integers have {dtype}")
    if type(zero) is not Tracer and not np.array_equal(zero.astype(dtype), zero):
        raise refusal(op, f"zero_point is {given!r}, which {dtype} cannot hold")
    return zero.astype(dtype)


def _axis(op: str, x: Array, scale: Any, zero: Array | None, axis: object) -> int | None:
    """Checks the scale and the zero point. It gives None if they are single numbers."""
    check_rank(op, x, 0)
    if type(scale) is not Tracer:
        wide = np.asarray(scale, np.float64)
        if (wrong := wide[~np.isfinite(wide) | ((wide == 0) & (op == "quantize_linear"))]).size:
            raise refusal(op, f"scale has the value {wrong[0]}, which is of no use as a scale")
    found = None
    for name, vector in ("scale", scale), ("zero_point", zero):
        if vector is None or vector.shape in ((), (1,)):
            continue
        found = integer(op, "axis", axis, -x.ndim)
        if found >= x.ndim:
            raise refusal(op, f"axis is {axis}, but input has shape {x.shape}")
        if vector.shape != (x.shape[found],):
            raise refusal(
                op,
                f"{name} has shape {vector.shape}, but input {x.shape} needs one number, "
                f"or ({x.shape[found]},) for axis {axis}",
            )
    return None if found is None else found % x.ndim


def _along(axis: int | None, x: Tracer, vector: Any) -> Any:
    if vector is None:
        return None
    if axis is None:
        return vector.reshape(())
    return vector.reshape([vector.size if dim == axis else 1 for dim in range(x.ndim)])


def _quantized(settings: tuple[int | None, DType], x: Tracer, scale: Tracer, zero: Any) -> Tracer:
    axis, dtype = settings
    return quantized(x, _along(axis, x, scale), _along(axis, x, zero), dtype)


def _dequantized(axis: int | None, x: Tracer, scale: Tracer, zero: Any) -> Tracer:
    return dequantized(x, _along(axis, x, scale), _along(axis, x, zero))


_QUANTIZED = Composed("quantize_linear", _quantized)
_DEQUANTIZED = Composed("dequantize_linear", _dequantized)
