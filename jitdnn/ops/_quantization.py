"""`quantize`: weights in 8 or 4 bits, for `linear`."""

from functools import partial
from typing import Any

import numpy as np

from jitdnn.graph.quantized_weight import QuantizedWeight, checked_quantization, from_parts
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, active
from jitdnn.operators.quantized_product import Quantization, QuantizedProduct, in_panels
from jitdnn.ops._arguments import floats, refusal
from jitdnn.ops._jit import jit
from jitdnn.ops._packing import Weight


def quantize(
    weight: Weight,
    bits: int = 8,
    group_size: int | None = None,
    *,
    zero_points: bool = False,
    quantize_activations: bool = False,
) -> QuantizedWeight:
    """The weight (out, in) of a `linear` layer, rounded to integers of 8 or 4 bits.

    Each `group_size` neighbours in a row share a scale; with None, the whole row does. With
    `zero_points`, a group's integers cover its own range, where they would be symmetric about zero.
    `quantize_activations` lets `linear` round its input to 8 bits too, where that is faster.
    """
    if type(weight) is Tracer:
        raise unsupported("quantize on a traced array", "quantize the weights beforehand")
    if isinstance(weight, QuantizedWeight):
        raise refusal("quantize", "weight is quantized already")
    [array] = floats("quantize", weight=weight)
    own = checked_quantization("quantize", "weight", array.shape, bits, group_size)
    # Within a traced function, this is still work on a constant, and is done now.
    token = active.set(None)
    try:
        arrays = _rounded(array, own, bool(zero_points))
    finally:
        active.reset(token)
    if not arrays.pop("is_finite"):
        row, column = np.argwhere(~np.isfinite(array.astype(np.float32)))[0]
        raise refusal(
            "quantize",
            f"weight[{row}, {column}] is {array[row, column]}, but must be finite in float32",
        )
    return from_parts(QuantizedProduct(own, bool(quantize_activations)), arrays, array.dtype)


@partial(jit, static_argnums=(1, 2))
def _rounded(weight: Any, own: Quantization, has_zero_points: bool) -> dict[str, Any]:
    groups = weight.astype(np.float32).reshape(own.outputs, own.groups, own.group_size)
    top, largest = 2 ** (own.bits - 1) - 1, abs(groups).max(-1, keepdims=True)
    scales, found = largest / top, {}
    if has_zero_points:
        # Zero stays exact, since it lies in the range. Halves cannot overflow.
        low = np.minimum(groups.min(-1, keepdims=True), 0)
        high = np.maximum(groups.max(-1, keepdims=True), 0)
        scales = (high / 2 - low / 2) / (top + 0.5)
    divisors = np.where(scales > 0, scales, 1)
    # The nearest step may lie beyond the largest number of the weights' type.
    most = np.floor(_largest_finite(weight.dtype) / divisors)
    integers = np.clip(np.rint(groups / divisors), -most, most)
    if has_zero_points:
        zeros = np.rint(-low / divisors) - (top + 1)
        integers = integers + zeros
        found["zero_points"] = in_panels(zeros[..., 0].astype(np.int8))
    integers = np.clip(integers, -top - 1, top).astype(np.int32)
    return found | {
        "weights": in_panels(in_words(integers, own)),
        "scales": in_panels(scales[..., 0]),
        "is_finite": np.isfinite(largest).all(),
    }


def _largest_finite(dtype: Any) -> np.float32:
    """In `dtype` and in f32. Its bits are one less than those of infinity."""
    infinity = np.array(np.inf, dtype if dtype.itemsize < 4 else np.float32)
    return np.float32((infinity.view(f"u{infinity.itemsize}") - 1).view(infinity.dtype))


def in_words(integers: Any, own: Quantization) -> Any:
    """From (outputs, groups, group size) of s32 to (outputs, words)."""
    count = own.word.count
    padding = own.group_words * count - own.group_size
    fields = np.pad(integers, [(0, 0), (0, 0), (0, padding)]).reshape(own.outputs, -1, count)
    masked = fields & ((1 << own.bits) - 1)
    return sum(masked[..., field] << (field * own.bits) for field in range(count))
