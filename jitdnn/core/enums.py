"""DNNL's enumerations, in its spelling."""

from enum import Enum, IntFlag, auto


class NamedEnum(Enum):
    """An enumeration whose members print as they are typed."""

    # Members are keys of many caches, and Enum's own hash is written in Python.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class prop_kind(NamedEnum):
    """Which pass a primitive computes."""

    undef = 0
    forward_training = 64
    forward_inference = 96
    backward = 128
    backward_data = 160
    backward_weights = 192
    backward_bias = 193
    forward = forward_training
    forward_scoring = forward_inference


class algorithm(NamedEnum):
    """Which variant of an operation a primitive computes."""

    undef = 0
    convolution_direct = auto()
    convolution_winograd = auto()
    convolution_auto = auto()
    deconvolution_direct = auto()
    deconvolution_winograd = auto()
    eltwise_relu = auto()
    eltwise_tanh = auto()
    eltwise_elu = auto()
    eltwise_square = auto()
    eltwise_abs = auto()
    eltwise_sqrt = auto()
    eltwise_linear = auto()
    eltwise_bounded_relu = auto()
    eltwise_soft_relu = auto()
    eltwise_logistic = auto()
    eltwise_exp = auto()
    eltwise_gelu = auto()
    eltwise_swish = auto()
    eltwise_log = auto()
    eltwise_clip = auto()
    pooling_max = auto()
    pooling_avg_include_padding = auto()
    pooling_avg_exclude_padding = auto()
    lrn_across_channels = auto()
    lrn_within_channel = auto()
    vanilla_rnn = auto()
    vanilla_lstm = auto()
    vanilla_gru = auto()
    lbr_gru = auto()
    binary_add = auto()
    binary_mul = auto()
    resampling_nearest = auto()
    resampling_linear = auto()
    eltwise_gelu_erf = auto()
    eltwise_hardswish = auto()
    eltwise_mish = auto()
    binary_sub = auto()
    binary_div = auto()
    binary_min = auto()
    binary_max = auto()
    eltwise_hardsigmoid = auto()
    eltwise_pow = auto()
    eltwise_round = auto()
    eltwise_clip_v2 = auto()
    eltwise_relu_use_dst_for_bwd = auto()
    eltwise_tanh_use_dst_for_bwd = auto()
    eltwise_elu_use_dst_for_bwd = auto()
    eltwise_sqrt_use_dst_for_bwd = auto()
    eltwise_logistic_use_dst_for_bwd = auto()
    eltwise_exp_use_dst_for_bwd = auto()
    eltwise_clip_v2_use_dst_for_bwd = auto()
    binary_ge = auto()
    binary_gt = auto()
    binary_le = auto()
    binary_lt = auto()
    binary_eq = auto()
    binary_ne = auto()
    binary_select = auto()
    reduction_max = auto()
    reduction_min = auto()
    reduction_sum = auto()
    reduction_mul = auto()
    reduction_mean = auto()
    reduction_norm_lp_max = auto()
    reduction_norm_lp_sum = auto()
    reduction_norm_lp_power_p_max = auto()
    reduction_norm_lp_power_p_sum = auto()
    pooling_avg = pooling_avg_exclude_padding
    eltwise_gelu_tanh = eltwise_gelu


class rnn_direction(NamedEnum):
    """Which way an RNN runs through time, and how two directions are joined."""

    unidirectional_left2right = 0
    unidirectional_right2left = 1
    bidirectional_concat = 2
    bidirectional_sum = 3
    unidirectional = unidirectional_left2right


class rnn_flags(IntFlag):
    """Options of an RNN, combined with `|`."""

    undef = 0
    diff_weights_overwrite = 1
    use_seq_lengths = 2


class normalization_flags(IntFlag):
    """Options of batch, layer and group normalization, combined with `|`."""

    none = 0
    use_global_stats = 1
    use_scale_shift = 2
    fuse_norm_relu = 4
    use_scale = 8
    use_shift = 16
    rms_norm = 32
    fuse_norm_add_relu = 64


class scratchpad_mode(NamedEnum):
    """Who provides the temporary space of a call."""

    library = 0
    user = 1


class fpmath_mode(NamedEnum):
    """The narrowest type to which a product may round its f32 factors."""

    strict = 0
    bf16 = 1
    f16 = 2
    any = 3
    tf32 = 4


class query(NamedEnum):
    """What `query_md` and `query_s64` can ask of a primitive descriptor."""

    undef = 0
    num_of_inputs_s32 = auto()
    num_of_outputs_s32 = auto()
    memory_consumption_s64 = auto()
    src_md = auto()
    diff_src_md = auto()
    weights_md = auto()
    diff_weights_md = auto()
    dst_md = auto()
    diff_dst_md = auto()
    workspace_md = auto()
    scratchpad_md = auto()
    exec_arg_md = auto()


class primitive_kind(NamedEnum):
    """The family that a primitive belongs to; known to users as `primitive.kind`."""

    undef = 0
    reorder = auto()
    shuffle = auto()
    concat = auto()
    sum = auto()
    convolution = auto()
    deconvolution = auto()
    eltwise = auto()
    softmax = auto()
    logsoftmax = auto()
    pooling = auto()
    lrn = auto()
    batch_normalization = auto()
    layer_normalization = auto()
    inner_product = auto()
    rnn = auto()
    binary = auto()
    matmul = auto()
    resampling = auto()
    reduction = auto()
    prelu = auto()
    group_normalization = auto()
