"""The arguments that describe each primitive to jitdnn and to oneDNN, in order.

A word names a tensor, whose memory descriptor is passed, or one of the problem's `parameters`.
A tensor that the problem does not have, such as a bias, is passed as None. A word that ends in `=`
is passed by keyword.
"""

_WINDOW = "strides dilates padding_l padding_r"
_POOL = "strides kernel padding_l padding_r dilates="
_ONEDNN_POOL = "strides kernel dilates padding_l padding_r"
_LRN = "local_size alpha beta k"
_RNN = "src_layer src_iter weights_layer weights_iter bias dst_layer dst_iter"
_LSTM = (
    "src_layer src_iter src_iter_c weights_layer weights_iter weights_peephole weights_projection "
    "bias dst_layer dst_iter dst_iter_c"
)


def _weighted(kind: str, algorithm: str = "", window: str = "") -> dict[str, str]:
    return {
        f"{kind}_forward": f"prop {algorithm} src weights bias dst {window}",
        f"{kind}_backward_data": f"{algorithm} diff_src weights diff_dst {window}",
        f"{kind}_backward_weights": f"{algorithm} src diff_weights diff_bias diff_dst {window}",
    }


def _recurrent(kind: str, tensors: str, activation: str = "", numbers: str = "") -> dict[str, str]:
    gradients = " ".join(f"diff_{name}" for name in tensors.split())
    return {
        f"{kind}_forward": f"prop {activation} direction {tensors} flags {numbers}",
        f"{kind}_backward": f"prop {activation} direction {tensors} {gradients} flags {numbers}",
    }


# For a primitive's `desc`. Those that name the engine have none, and are for its `primitive_desc`.
JITDNN = {
    **_weighted("inner_product"),
    **_weighted("convolution", "algorithm", _WINDOW),
    **_weighted("deconvolution", "algorithm", _WINDOW),
    **_recurrent("vanilla_rnn", _RNN, "activation", "alpha beta"),
    **_recurrent("lstm", _LSTM),
    **_recurrent("gru", _RNN),
    **_recurrent("lbr_gru", _RNN),
    "matmul": "src weights bias dst",
    "binary": "algorithm src_0 src_1 src_2 dst",
    "sum": "dst scales sources engine",
    "concat": "dst axis sources engine",
    "reorder": "engine src engine dst",
    "eltwise_forward": "prop algorithm src alpha beta",
    "eltwise_backward": "algorithm diff_src data alpha beta",
    "softmax_forward": "prop src axis dst_desc=",
    "softmax_backward": "diff_src dst axis",
    "logsoftmax_forward": "prop src axis dst_desc=",
    "logsoftmax_backward": "diff_src dst axis",
    "shuffle_forward": "prop src axis group_size",
    "shuffle_backward": "diff_src axis group_size",
    "pooling_forward": f"prop algorithm src dst {_POOL}",
    "pooling_backward": f"algorithm diff_src diff_dst {_POOL}",
    "lrn_forward": f"prop algorithm src {_LRN}",
    "lrn_backward": f"algorithm src diff_src {_LRN}",
    "resampling_forward": "prop algorithm src dst",
    "resampling_backward": "algorithm diff_src diff_dst",
    "batch_normalization_forward": "prop src epsilon flags",
    "batch_normalization_backward": "prop diff_src src epsilon flags",
    "layer_normalization_forward": "prop src statistics epsilon flags dst_desc=",
    "layer_normalization_backward": "prop diff_src src statistics epsilon flags diff_dst_desc=",
    "group_normalization_forward": "prop src dst groups epsilon flags",
    "group_normalization_backward": "prop diff_src diff_dst src groups epsilon flags",
    "prelu_forward": "prop src weights dst",
    "prelu_backward": "src weights diff_src diff_weights diff_dst",
    "reduction": "algorithm src dst p eps",
}

# For `dnnl_NAME_primitive_desc_create`: what lies between the engine and the hint or attributes.
ONEDNN = JITDNN | {
    "binary": "algorithm src_0 src_1 dst",
    "binary_v2": JITDNN["binary"],
    "sum": "dst count scales sources",
    "concat": "dst count axis sources",
    "eltwise_forward": "prop algorithm src dst alpha beta",
    "eltwise_backward": "algorithm diff_src diff_dst data alpha beta",
    "softmax_forward": "prop algorithm src dst axis",
    "softmax_backward": "algorithm diff_src diff_dst dst axis",
    "shuffle_forward": "prop src dst axis group_size",
    "shuffle_backward": "diff_src diff_dst axis group_size",
    "pooling_forward": f"prop algorithm src dst {_ONEDNN_POOL}",
    "pooling_backward": f"algorithm diff_src diff_dst {_ONEDNN_POOL}",
    "lrn_forward": f"prop algorithm src dst {_LRN}",
    "lrn_backward": f"algorithm diff_src diff_dst src {_LRN}",
    "resampling_forward": "prop algorithm factors src dst",
    "resampling_backward": "algorithm factors diff_src diff_dst",
    "batch_normalization_forward": "prop src dst epsilon flags",
    "batch_normalization_backward": "prop diff_src diff_dst src epsilon flags",
    "layer_normalization_forward": "prop src dst statistics epsilon flags",
    "layer_normalization_backward": "prop diff_src diff_dst src statistics epsilon flags",
}
