"""Functions on NumPy arrays, with the conventions of `torch.nn.functional`.

`vjp` gives the gradients of any of them.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jitdnn.graph.quantized_weight import QuantizedWeight
from jitdnn.ops._activations import FUNCTIONS as _ACTIVATIONS
from jitdnn.ops._apply import kernels
from jitdnn.ops._arguments import Array
from jitdnn.ops._attention import scaled_dot_product_attention
from jitdnn.ops._convolution import conv, conv_transpose
from jitdnn.ops._differentiation import grad as grad
from jitdnn.ops._differentiation import value_and_grad as value_and_grad
from jitdnn.ops._elementwise import dropout, log_softmax, prelu, softmax, stop_gradient
from jitdnn.ops._embedding import embedding
from jitdnn.ops._gradients import vjp
from jitdnn.ops._jit import jit as jit
from jitdnn.ops._linear import linear, matmul
from jitdnn.ops._losses import cross_entropy, mse_loss
from jitdnn.ops._norms import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    rms_norm,
)
from jitdnn.ops._packing import PackedWeight, pack
from jitdnn.ops._padding import pad
from jitdnn.ops._pooling import adaptive_avg_pool, avg_pool, interpolate, max_pool
from jitdnn.ops._quantization import quantize
from jitdnn.ops._recurrent import gru, lstm, rnn
from jitdnn.ops._static_quantization import dequantize_linear, quantize_linear

__all__ = [
    "PackedWeight",
    "QuantizedWeight",
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dequantize_linear",
    "dropout",
    "embedding",
    "group_norm",
    "gru",
    "instance_norm",
    "interpolate",
    "kernels",
    "layer_norm",
    "linear",
    "local_response_norm",
    "log_softmax",
    "lstm",
    "matmul",
    "max_pool",
    "mse_loss",
    "pack",
    "pad",
    "prelu",
    "quantize",
    "quantize_linear",
    "rms_norm",
    "rnn",
    "scaled_dot_product_attention",
    "softmax",
    "stop_gradient",
    "vjp",
]
__all__ += _ACTIVATIONS
globals().update(_ACTIVATIONS)

if TYPE_CHECKING:

    def __getattr__(activation: str) -> Callable[..., Array]: ...
