"""Neural networks and DNNL's primitives, compiled just in time for this CPU."""

from jitdnn import math, ops
from jitdnn.core import keys as _keys
from jitdnn.core.attributes import primitive_attr
from jitdnn.core.engine import engine, stream
from jitdnn.core.enums import (
    algorithm,
    fpmath_mode,
    normalization_flags,
    prop_kind,
    query,
    rnn_direction,
    rnn_flags,
    scratchpad_mode,
)
from jitdnn.core.errors import (
    InvalidArgumentsError,
    OutOfMemoryError,
    UnimplementedError,
    error,
    status,
)
from jitdnn.core.keys import *  # noqa: F403
from jitdnn.core.layout import RUNTIME_DIM_VAL, RUNTIME_SIZE_VAL
from jitdnn.core.memory import memory
from jitdnn.core.post_ops import post_ops
from jitdnn.exporting.export import export
from jitdnn.ops import grad, jit, value_and_grad
from jitdnn.primitives.binary import binary
from jitdnn.primitives.combine import concat, sum
from jitdnn.primitives.convolution.classes import (
    convolution_backward_data,
    convolution_backward_weights,
    convolution_forward,
    deconvolution_backward_data,
    deconvolution_backward_weights,
    deconvolution_forward,
)
from jitdnn.primitives.eltwise import eltwise_backward, eltwise_forward
from jitdnn.primitives.inner_product import (
    inner_product_backward_data,
    inner_product_backward_weights,
    inner_product_forward,
)
from jitdnn.primitives.lrn import lrn_backward, lrn_forward
from jitdnn.primitives.matmul import matmul
from jitdnn.primitives.normalization.classes import (
    batch_normalization_backward,
    batch_normalization_forward,
    group_normalization_backward,
    group_normalization_forward,
    layer_normalization_backward,
    layer_normalization_forward,
)
from jitdnn.primitives.pooling.classes import pooling_backward, pooling_forward
from jitdnn.primitives.prelu import prelu_backward, prelu_forward
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.reduction import reduction
from jitdnn.primitives.reorder import reorder
from jitdnn.primitives.resampling import resampling_backward, resampling_forward
from jitdnn.primitives.rnn.classes import (
    gru_backward,
    gru_forward,
    lbr_gru_backward,
    lbr_gru_forward,
    lstm_backward,
    lstm_forward,
    vanilla_rnn_backward,
    vanilla_rnn_forward,
)
from jitdnn.primitives.shuffle import shuffle_backward, shuffle_forward
from jitdnn.primitives.softmax import (
    logsoftmax_backward,
    logsoftmax_forward,
    softmax_backward,
    softmax_forward,
)
from jitdnn.runtime import thread_limits as _thread_limits  # noqa: F401 (it registers itself)
from jitdnn.runtime.cache import cache_clear, cache_info, set_primitive_cache_capacity
from jitdnn.runtime.settings import get_num_threads, set_num_threads, set_verbose
from jitdnn.tuning.tuner import TuningResult, tune
from jitdnn.tuning.warm_up import WarmUpResult, warm_up

__version__ = "0.2.0"

DNNL_RUNTIME_DIM_VAL = RUNTIME_DIM_VAL

__all__ = [
    "DNNL_RUNTIME_DIM_VAL",
    "RUNTIME_DIM_VAL",
    "RUNTIME_SIZE_VAL",
    "InvalidArgumentsError",
    "OutOfMemoryError",
    "TuningResult",
    "UnimplementedError",
    "WarmUpResult",
    "algorithm",
    "batch_normalization_backward",
    "batch_normalization_forward",
    "binary",
    "cache_clear",
    "cache_info",
    "concat",
    "convolution_backward_data",
    "convolution_backward_weights",
    "convolution_forward",
    "deconvolution_backward_data",
    "deconvolution_backward_weights",
    "deconvolution_forward",
    "eltwise_backward",
    "eltwise_forward",
    "engine",
    "error",
    "export",
    "fpmath_mode",
    "get_num_threads",
    "grad",
    "group_normalization_backward",
    "group_normalization_forward",
    "gru_backward",
    "gru_forward",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "inner_product_forward",
    "jit",
    "layer_normalization_backward",
    "layer_normalization_forward",
    "lbr_gru_backward",
    "lbr_gru_forward",
    "logsoftmax_backward",
    "logsoftmax_forward",
    "lrn_backward",
    "lrn_forward",
    "lstm_backward",
    "lstm_forward",
    "math",
    "matmul",
    "memory",
    "normalization_flags",
    "ops",
    "pooling_backward",
    "pooling_forward",
    "post_ops",
    "prelu_backward",
    "prelu_forward",
    "primitive",
    "primitive_attr",
    "prop_kind",
    "query",
    "reduction",
    "reorder",
    "resampling_backward",
    "resampling_forward",
    "rnn_direction",
    "rnn_flags",
    "scratchpad_mode",
    "set_num_threads",
    "set_primitive_cache_capacity",
    "set_verbose",
    "shuffle_backward",
    "shuffle_forward",
    "softmax_backward",
    "softmax_forward",
    "status",
    "stream",
    "sum",
    "tune",
    "value_and_grad",
    "vanilla_rnn_backward",
    "vanilla_rnn_forward",
    "warm_up",
]
__all__ += _keys.__all__
