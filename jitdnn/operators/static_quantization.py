"""What a graph needs to stay in 8 bits: conversions with a scale, and layers on the integers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from jitdnn.operators.compute import Compute
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.operator import Names, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.weighted import Weighted

# A longer sum of products of bytes might not fit s32.
MOST_TERMS = 2**31 // 255**2


@dataclass(frozen=True)
class Quantize(Compute):
    """ONNX's QuantizeLinear, of real numbers, a scale and any zero point."""


@dataclass(frozen=True)
class Requantize(Compute):
    """The same by the reciprocal of the scale, as the end of an integer layer's epilogue."""


@dataclass(frozen=True)
class Dequantize(Compute):
    """ONNX's DequantizeLinear, of integers, a scale and any zero point."""


@dataclass(frozen=True)
class IntegerLayer(Weighted):
    """dst = the exact sum of (src - src_zero) * weights. Scales and a bias are an epilogue's job.

    `src_zero` is one number of src's type. `weight_sums` has the sum of each output's weights in
    s32, and spares the kernel finding it. Weights are s8, or s16 of at most 255 in size.
    """

    inputs: ClassVar[Names] = "src", "weights", "src_zero", "weight_sums"
    optional: ClassVar[Names] = inputs[2:]


@dataclass(frozen=True)
class IntegerConvolution(IntegerLayer, Convolution):
    pass


@dataclass(frozen=True)
class IntegerInnerProduct(IntegerLayer, InnerProduct):
    """Its s8 weights may have zero points too: `weights_zero`, with one number or one an output.

    `src_sums` must then have each row's sum of src - src_zero, in s32.
    """

    inputs = *IntegerLayer.inputs, "weights_zero", "src_sums"
    optional = inputs[2:]

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {**super().run_time_dims(shapes), "src_sums": ["batch"]}
