"""Quantized weights as an object. Their arrays are constants, so graphs need no copy of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitdnn.core.descriptor import describe
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.constants import Constant
from jitdnn.operators import eager
from jitdnn.operators.eager import Array, DType
from jitdnn.operators.quantized_product import Quantization, QuantizedProduct, dequantized

# Of the layout in `operators/quantized_product.py`, and of the settings that are stored with it.
FORMAT_VERSION = 1


class QuantizedWeight:
    """What `quantize` returns. It never changes, and pickles to the same bytes on any CPU."""

    _operator: QuantizedProduct
    _dtype: DType
    _constants: list[Constant]
    _arrays: dict[str, Array]

    def __new__(cls, *arguments: object) -> "QuantizedWeight":
        raise TypeError("a QuantizedWeight is made by ops.quantize")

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
        return _restored, (FORMAT_VERSION, settings, self._arrays, self._dtype)

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.shape} in {self.bits} bits, groups of {self.group_size}>"


def from_parts(
    operator: QuantizedProduct, arrays: Mapping[str, Array], dtype: DType
) -> QuantizedWeight:
    weight = object.__new__(QuantizedWeight)
    weight._operator, weight._dtype, weight._constants, weight._arrays = operator, dtype, [], {}
    for name, array in arrays.items():
        array = array.copy()  # In row-major order.
        weight._constants.append(constant := Constant.of(array))
        # This is where programs take it from, for as long as the constant lives.
        own = weight._arrays[name] = constant.packed(describe(array)).numpy()
        own.flags.writeable = False
    return weight


def parts_of(weight: QuantizedWeight) -> tuple[QuantizedProduct, Mapping[str, Array]]:
    """The operator that multiplies by it, and that operator's tensors."""
    return weight._operator, weight._arrays


def check_format_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise InvalidArgumentsError(
            f"these quantized weights have format version {version}, but this release of jitdnn "
            f"reads only {FORMAT_VERSION}; upgrade it"
        )


def _restored(version: int, *state: Any) -> QuantizedWeight:
    check_format_version(version)
    (*layout, quantizes_src), arrays, dtype = state
    return from_parts(QuantizedProduct(Quantization(*layout), quantizes_src), arrays, dtype)


def checked_quantization(
    op: str, name: str, shape: tuple[int, ...], bits: Any, group_size: Any
) -> Quantization:
    if len(shape) != 2 or min(shape) < 1:
        raise InvalidArgumentsError(
            f"{op}: {name} has shape {shape}, but must be (out, in), and not empty"
        )
    if not _is_integer(bits) or bits not in (4, 8):
        raise InvalidArgumentsError(f"{op}: bits is {bits!r}, but must be 8 or 4")
    size = shape[1] if group_size is None else group_size
    if not _is_integer(size) or size < 1 or shape[1] % size:
        raise InvalidArgumentsError(
            f"{op}: group_size is {size!r}, but must be None or divide the {shape[1]} inputs "
            f"of {name}"
        )
    return Quantization(shape[0], shape[1], int(bits), int(size))


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
