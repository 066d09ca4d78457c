"""The six public classes. A deconvolution takes the same parameters as a convolution."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self, cast

from jitdnn.core.choices import Forced
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.layout import Ints
from jitdnn.kernels.stencil.window import Window
from jitdnn.operators.convolution import Convolution
from jitdnn.primitives.images import WindowDesc, output_count, reach
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.runtime import settings


class _Desc(WindowDesc):
    algorithm: Algorithm

    _optional = "bias_desc", "diff_bias_desc", "dilates"
    _is_deconvolution: ClassVar[bool] = False

    @property
    def _algorithms(self) -> tuple[Algorithm, ...]:
        return self._named("direct"), Algorithm.convolution_auto, self._named("winograd")

    def _named(self, method: str) -> Algorithm:
        family = "deconvolution" if self._is_deconvolution else "convolution"
        return Algorithm[f"{family}_{method}"]

    def _forward(self) -> Convolution:
        _, stride, before, dilation = self._windows(())
        method, after = self.algorithm.name.partition("_")[2], tuple(self.padding_r)
        given = Convolution(stride, dilation, before, after, self._is_deconvolution, method)
        sizes, kernel = self._dims("src")[2:], self._dims("weights")[-len(stride) :]
        if (*given.result_sizes(sizes, kernel),) == self._dims("dst")[2:]:
            return given
        # DNNL allows several sizes for one padding_r, so the exact padding follows from the sizes.
        after = tuple(reach(window) - cast(int, window.inputs) for window in self._along_axes())
        return replace(given, after=after)

    def _settled(self, forced: Forced | None) -> Self:
        is_forced = forced is not None and ("method", "winograd") in forced
        is_open = self.algorithm is Algorithm.convolution_auto and not is_forced
        if is_open and settings.convolution_algorithm() == "direct":
            return replace(self, algorithm=self._named("direct"))
        return self

    def _along_axes(self) -> list[Window]:
        """The windows of this convolution, or of the one that this deconvolution reverses."""
        large, small = self._dims("src")[2:], self._dims("dst")[2:]
        if self._is_deconvolution:
            large, small = small, large
        return self._windows(self._dims("weights")[-len(large) :]).along_axes(large, small)

    def _check(self) -> None:
        self._check_batch()
        self._check_channels()
        if self.dilates is None:
            self._set("dilates", (0,) * len(self._dims("src")[2:]))
        self._check_per_axis("strides", "dilates", "padding_l", "padding_r")
        for window, right in zip(self._along_axes(), self.padding_r, strict=True):
            if right <= -window.stride and not self._is_deconvolution:
                self._refuse(
                    f"padding_r has {right} for {window.name}, but with stride {window.stride} "
                    f"must be at least {1 - window.stride}"
                )
            if output_count(window, right) != window.outputs:
                self._refuse_size(window, right, is_reversed=self._is_deconvolution)

    def _check_channels(self) -> None:
        src, weights, dst = map(self._dims, ("src", "weights", "dst"))
        rank = len(src)
        if len(weights) not in (rank, rank + 1) or 0 in weights:
            self._refuse_dims(
                "weights", f"must not be empty, and needs rank {rank}, or {rank + 1} with groups"
            )
        groups = weights[0] if len(weights) > rank else 1
        for name, channels in ("src", src[1]), ("dst", dst[1]):
            if channels % groups:
                self._refuse(
                    f"{groups} groups do not divide the {channels} channels of {self._role(name)}"
                )
        outputs, inputs = dst[1] // groups, src[1] // groups
        if (got := weights[-rank:][:2]) != (outputs, inputs):
            self._refuse(
                f"{self._role('weights')} has {got[0]} output and {got[1]} input channels"
                f"{' in each group' if groups > 1 else ''}, but {self._role('dst')} and "
                f"{self._role('src')} give {outputs} and {inputs}"
                + self._channel_hint(got, outputs, inputs, has_groups=len(weights) > rank)
            )
        self._expect("bias", dst[1:2], f"the channels of {self._role('dst')} give")

    def _channel_hint(self, got: Ints, outputs: int, inputs: int, has_groups: bool) -> str:
        fits = "; these would fit PyTorch's "
        if self._is_deconvolution and got == (inputs, outputs):
            tag = "giohw" if has_groups else "iohw"
            return fits + f"order (in, out), so swap the two dims and use a tag such as {tag}"
        whole, part = (inputs, outputs) if self._is_deconvolution else (outputs, inputs)
        groups, rest = divmod(part, got[1])
        order = ", followed by (out, in)" if self._is_deconvolution else ""
        if not has_groups and got[0] == whole and groups and not rest and whole % groups == 0:
            return fits + f"weights for {groups} groups, which here are a leading dim" + order
        return ""


@dataclass(frozen=True, init=False)
class _ForwardDesc(_Desc):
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


@dataclass(frozen=True, init=False)
class _BackwardDataDesc(_Desc):
    algorithm: Algorithm
    diff_src_desc: MemoryDesc
    weights_desc: MemoryDesc
    diff_dst_desc: MemoryDesc
    strides: tuple[int, ...]
    dilates: tuple[int, ...]
    padding_l: tuple[int, ...]
    padding_r: tuple[int, ...]


@dataclass(frozen=True, init=False)
class _BackwardWeightsDesc(_Desc):
    algorithm: Algorithm
    src_desc: MemoryDesc
    diff_weights_desc: MemoryDesc
    diff_bias_desc: MemoryDesc
    diff_dst_desc: MemoryDesc
    strides: tuple[int, ...]
    dilates: tuple[int, ...]
    padding_l: tuple[int, ...]
    padding_r: tuple[int, ...]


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
        _takes_post_ops = True
        _takes_scales = _takes_zero_points = "src", "weights", "dst"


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
        _takes_post_ops = True
        _takes_scales = _takes_zero_points = "src", "weights", "dst"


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
