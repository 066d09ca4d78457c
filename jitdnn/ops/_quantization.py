"""`quantize`: weights in 8 or 4 bits, for `linear`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.constants import aligned_like
from jitdnn.graph.tracer import Tracer, active, unsupported
from jitdnn.kernels.product.quantized import PANEL
from jitdnn.operators import eager
from jitdnn.operators.quantized_product import Quantization, QuantizedProduct, dequantized
from jitdnn.operators.views import Strided
from jitdnn.ops._arguments import Array, DType, floats, refusal
from jitdnn.ops._jit import jit
from jitdnn.ops._packing import Weight

_VERSION = 1


class QuantizedWeight:
    """What `quantize` returns. It never changes, and pickles to the same bytes on any CPU."""

    def __init__(
        self, operator: QuantizedProduct, arrays: Mapping[str, Array], dtype: DType
    ) -> None:
        self._operator, self._dtype, self._arrays = operator, dtype, {}
        for name, array in arrays.items():
            # Each row of a panel is then one cache line.
            own = self._arrays[name] = aligned_like(Strided.dense(array.shape), array.dtype)
            own[...] = array
            own.flags.writeable = False

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights: (out, in)."""
        return self._operator.quantization[:2]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that the weights had, which `dequantize` gives."""
        return self._dtype

    @property
    def bits(self) -> int:
        """The bits in each weight."""
        return self._operator.quantization.bits

    @property
    def group_size(self) -> int:
        """How many neighbours in a row share a scale."""
        return self._operator.quantization.group_size

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with its scales and zero points."""
        return sum(array.nbytes for array in self._arrays.values())

    def dequantize(self) -> Array:
        """The weights that it stands for, as a new array."""
        own = self._operator.quantization
        return np.ascontiguousarray(dequantized(eager.apply, own, self._arrays, self._dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise InvalidArgumentsError(
            "quantized weights serve only as the weight of ops.linear; dequantize() gives an array"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        settings = *self._operator.quantization, self._operator.quantizes_src
        return _restored, (_VERSION, settings, self._arrays, self._dtype)

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.shape} in {self.bits} bits, groups of {self.group_size}>"


def _restored(version: int, *state: Any) -> QuantizedWeight:
    if version != _VERSION:
        raise InvalidArgumentsError(
            f"these quantized weights have format version {version}, but this release of jitdnn "
            f"reads only {_VERSION}; upgrade it"
        )
    (*layout, quantizes_src), arrays, dtype = state
    return QuantizedWeight(QuantizedProduct(Quantization(*layout), quantizes_src), arrays, dtype)


def parts_of(weight: QuantizedWeight) -> tuple[QuantizedProduct, Mapping[str, Array]]:
    """The operator that multiplies by it, and that operator's tensors."""
    return weight._operator, weight._arrays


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
    return QuantizedWeight(QuantizedProduct(own, bool(quantize_activations)), arrays, array.dtype)


def checked_quantization(
    op: str, name: str, shape: tuple[int, ...], bits: Any, group_size: Any
) -> Quantization:
    if len(shape) != 2 or 0 in shape:
        raise refusal(op, f"{name} has shape {shape}, but must be (out, in), and not empty")
    if not _is_integer(bits) or bits not in (4, 8):
        raise refusal(op, f"bits is {bits!r}, but must be 8 or 4")
    size = shape[1] if group_size is None else group_size
    if not _is_integer(size) or size < 1 or shape[1] % size:
        raise refusal(
            op,
            f"group_size is {size!r}, but must be None or divide the {shape[1]} inputs of {name}",
        )
    return Quantization(shape[0], shape[1], int(bits), int(size))


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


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
    integers = np.rint(groups / divisors)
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


def in_words(integers: Any, own: Quantization) -> Any:
    """From (outputs, groups, group size) of s32 to (outputs, words)."""
    count = own.word.count
    padding = own.group_words * count - own.group_size
    fields = np.pad(integers, [(0, 0), (0, 0), (0, padding)]).reshape(own.outputs, -1, count)
    masked = fields & ((1 << own.bits) - 1)
    return sum(masked[..., field] << (field * own.bits) for field in range(count))


def in_panels(rows: Any) -> Any:
    """From (outputs, n) to (panels, n, 16)."""
    whole = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0)])
    return whole.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)
