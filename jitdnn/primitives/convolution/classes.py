"""The six public classes. A deconvolution takes the same parameters as a convolution."""

from __future__ import annotations

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.weighted import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD
from jitdnn.primitives.convolution.descriptors import ConvolutionDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


@dataclass(frozen=True, init=False)
class _ForwardDesc(ConvolutionDesc):
    prop_kind: PropKind
    algorithm: Algorithm
    src_desc: MemoryDesc
    weights_desc: MemoryDesc
    bias_desc: MemoryDesc
    dst_desc: MemoryDesc
    strides: tuple[int, ...]
    dilates: tuple[int, ...]
    padding_l: tuple[int, ...]
    padding_r: tuple[int, ...]
    _roles, _optional = FORWARD, ("bias_desc", "dilates")


@dataclass(frozen=True, init=False)
class _BackwardDataDesc(ConvolutionDesc):
    algorithm: Algorithm
    diff_src_desc: MemoryDesc
    weights_desc: MemoryDesc
    diff_dst_desc: MemoryDesc
    strides: tuple[int, ...]
    dilates: tuple[int, ...]
    padding_l: tuple[int, ...]
    padding_r: tuple[int, ...]
    _roles, _optional = BACKWARD_DATA, ("dilates",)


@dataclass(frozen=True, init=False)
class _BackwardWeightsDesc(ConvolutionDesc):
    algorithm: Algorithm
    src_desc: MemoryDesc
    diff_weights_desc: MemoryDesc
    diff_bias_desc: MemoryDesc
    diff_dst_desc: MemoryDesc
    strides: tuple[int, ...]
    dilates: tuple[int, ...]
    padding_l: tuple[int, ...]
    padding_r: tuple[int, ...]
    _roles, _optional = BACKWARD_WEIGHTS, ("diff_bias_desc", "dilates")


class convolution_forward(primitive):
    """dst[n, o, y] = bias[o] + the sum of src[n, i, y * stride + k * (dilate + 1) - padding_l] *
    weights[o, i, k], in 1 to 3 spatial dims. Weights with one more dim in front make groups.
    """

    kind = primitive_kind.convolution

    class desc(_ForwardDesc):
        """desc(prop_kind, algorithm, src_desc, weights_desc, [bias_desc,] dst_desc,
        strides, [dilates,] padding_l, padding_r)

        Data is (batch, channels, space...), the weights ([groups,] outputs, inputs, taps...) and
        any bias (channels). Any layout may be `any`. The last four parameters have a number for
        each spatial dim, and dilation counts from 0.
        """

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_zero_points = True, ("src", "weights", "dst")


class convolution_backward_data(primitive):
    """The gradient of a convolution with respect to its source."""

    kind = primitive_kind.convolution

    class desc(_BackwardDataDesc):
        """desc(algorithm, diff_src_desc, weights_desc, diff_dst_desc,
        strides, [dilates,] padding_l, padding_r)
        """

    class primitive_desc(PrimitiveDesc):
        _forward = convolution_forward.primitive_desc


class convolution_backward_weights(primitive):
    """The gradients of a convolution with respect to its weights and its bias."""

    kind = primitive_kind.convolution

    class desc(_BackwardWeightsDesc):
        """desc(algorithm, src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc,
        strides, [dilates,] padding_l, padding_r)
        """

    class primitive_desc(PrimitiveDesc):
        _forward = convolution_forward.primitive_desc


class deconvolution_forward(primitive):
    """Adds src[n, i, y] * weights[o, i, k] to dst[n, o, y * stride + k * (dilate + 1) - padding_l].

    The weights are ([groups,] output channels, input channels, taps...), unlike PyTorch's.
    """

    kind = primitive_kind.deconvolution

    class desc(_ForwardDesc):
        """As the `desc` of a convolution in this direction."""

        _is_deconvolution = True

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_zero_points = True, ("src", "weights", "dst")


class deconvolution_backward_data(primitive):
    """The gradient of a deconvolution with respect to its source."""

    kind = primitive_kind.deconvolution

    class desc(_BackwardDataDesc):
        """As the `desc` of a convolution in this direction."""

        _is_deconvolution = True

    class primitive_desc(PrimitiveDesc):
        _forward = deconvolution_forward.primitive_desc


class deconvolution_backward_weights(primitive):
    """The gradients of a deconvolution with respect to its weights and its bias."""

    kind = primitive_kind.deconvolution

    class desc(_BackwardWeightsDesc):
        """As the `desc` of a convolution in this direction."""

        _is_deconvolution = True

    class primitive_desc(PrimitiveDesc):
        _forward = deconvolution_forward.primitive_desc
