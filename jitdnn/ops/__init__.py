"""Functions on NumPy arrays, with the conventions of `torch.nn.functional`.

`vjp` gives the gradients of any of them.
"""

from jitdnn.ops._activations import (
    celu,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    tanh,
)
from jitdnn.ops._convolution import conv, conv_transpose
from jitdnn.ops._elementwise import dropout, log_softmax, softmax
from jitdnn.ops._embedding import embedding
from jitdnn.ops._gradients import vjp
from jitdnn.ops._linear import linear
from jitdnn.ops._losses import cross_entropy
from jitdnn.ops._matmul import matmul
from jitdnn.ops._norms import batch_norm, group_norm, instance_norm, layer_norm, local_response_norm
from jitdnn.ops._packing import PackedWeight, pack
from jitdnn.ops._pooling import adaptive_avg_pool, avg_pool, interpolate, max_pool
from jitdnn.ops._recurrent import gru, lstm, rnn

__all__ = [
    "PackedWeight",
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "celu",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "gru",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "lstm",
    "matmul",
    "max_pool",
    "mish",
    "pack",
    "relu",
    "relu6",
    "rnn",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
    "vjp",
]
