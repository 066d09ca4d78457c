"""What a graph needs to stay in 8 bits: conversions with a scale, and layers on the integers."""

from dataclasses import dataclass

from jitdnn.operators.compute import Compute
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.weighted import Weighted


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

    inputs = "src", "weights", "src_zero", "weight_sums"
    optional = "src_zero", "weight_sums"


@dataclass(frozen=True)
class IntegerConvolution(IntegerLayer, Convolution):
    pass


@dataclass(frozen=True)
class IntegerInnerProduct(IntegerLayer, InnerProduct):
    pass
