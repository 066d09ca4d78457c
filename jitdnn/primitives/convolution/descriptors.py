"""What the descriptors of all six primitives check."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Self

from jitdnn.core.choices import Forced
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.kernels.convolution.window import Window
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.layouts import spatial_axes
from jitdnn.operators.weighted import Roles
from jitdnn.primitives.operation import OperationDesc
from jitdnn.runtime import settings

_LIMIT = 2**31


class ConvolutionDesc(OperationDesc):
    algorithm: Algorithm
    strides: tuple[int, ...]
    dilates: tuple[int, ...]
    padding_l: tuple[int, ...]
    padding_r: tuple[int, ...]

    _roles: ClassVar[Roles]
    _is_deconvolution: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._bind(args, kwargs)
        known = [self._named("direct"), Algorithm.convolution_auto, self._named("winograd")]
        self._require_algorithm("algorithm", known)
        self._check_channels()
        self._check_geometry()
        self._check_sizes()

    def _forward(self) -> Convolution:
        # DNNL allows several sizes for one padding_r, so the exact padding follows from the sizes.
        after = tuple(
            (w.outputs - 1) * w.stride + (w.taps - 1) * w.dilation + 1 - w.inputs - w.padding
            for w in self._windows()
        )
        dilation, method = (
            tuple(gaps + 1 for gaps in self.dilates),
            self.algorithm.name.partition("_")[2],
        )
        return Convolution(
            self.strides, dilation, self.padding_l, after, self._is_deconvolution, method
        )

    def _settled(self, forced: Forced | None) -> Self:
        is_open = self.algorithm is Algorithm.convolution_auto and ("method", "winograd") not in (
            forced or ()
        )
        if is_open and settings.convolution_algorithm() == "direct":
            return replace(self, algorithm=self._named("direct"))
        return self

    def _named(self, method: str) -> Algorithm:
        family = "deconvolution" if self._is_deconvolution else "convolution"
        return Algorithm[f"{family}_{method}"]

    @property
    def _groups(self) -> int | None:
        src, weights, _, _ = map(self._get, self._roles)
        return weights.dims[0] if weights.ndims > src.ndims else None

    def _windows(self) -> list[Window]:
        """Those of this convolution, or of the one that this deconvolution reverses."""
        src, weights, _, dst = map(self._get, self._roles)
        large, small = (dst, src) if self._is_deconvolution else (src, dst)
        sizes = large.dims[2:], small.dims[2:], weights.dims[2 - src.ndims :]
        dilations = [gaps + 1 for gaps in self.dilates]
        axes = zip(
            spatial_axes(src.ndims), *sizes, self.strides, dilations, self.padding_l, strict=True
        )
        return [Window(*axis) for axis in axes]

    def _check_channels(self) -> None:
        roles = self._roles
        src, weights, bias, dst = map(self._get, roles)
        if not 3 <= src.ndims <= 5:
            self._refuse(f"{roles.src} has dims {src.dims}, but its rank must be 3 to 5")
        if dst.ndims != src.ndims or dst.dims[0] != src.dims[0]:
            self._refuse(
                f"{roles.dst} has dims {dst.dims}, but needs the rank and the batch size of "
                f"{roles.src}, which has {src.dims}"
            )
        if weights.ndims - src.ndims not in (0, 1) or 0 in weights.dims:
            self._refuse(
                f"{roles.weights} has dims {weights.dims}, but must not be empty, and needs rank "
                f"{src.ndims}, or {src.ndims + 1} with groups"
            )
        groups = self._groups or 1
        for name, tensor in (roles.src, src), (roles.dst, dst):
            if tensor.dims[1] % groups:
                self._refuse(
                    f"{groups} groups do not divide the {tensor.dims[1]} channels of {name}"
                )
        outputs, inputs = dst.dims[1] // groups, src.dims[1] // groups
        if (got := weights.dims[-src.ndims :][:2]) != (outputs, inputs):
            self._refuse(
                f"{roles.weights} has {got[0]} output and {got[1]} input channels"
                f"{' in each group' if groups > 1 else ''}, but {roles.dst} and {roles.src} give "
                f"{outputs} and {inputs}{self._channel_hint(got, outputs, inputs)}"
            )
        if not bias.is_zero() and bias.dims != dst.dims[1:2]:
            self._refuse(
                f"{roles.bias} has dims {bias.dims}, but the channels of {roles.dst} give "
                f"{dst.dims[1:2]}"
            )

    def _channel_hint(self, got: tuple[int, ...], outputs: int, inputs: int) -> str:
        fits = "; these would fit PyTorch's "
        if self._is_deconvolution and got == (inputs, outputs):
            tag = "giohw" if self._groups else "iohw"
            return fits + f"order (in, out), so swap the two dims and use a tag such as {tag}"
        whole, part = (inputs, outputs) if self._is_deconvolution else (outputs, inputs)
        groups, rest = divmod(part, got[1])
        order = ", followed by (out, in)" if self._is_deconvolution else ""
        if not self._groups and got[0] == whole and groups and not rest and whole % groups == 0:
            return fits + f"weights for {groups} groups, which here are a leading dim" + order
        return ""

    def _check_geometry(self) -> None:
        axes = spatial_axes(self._get(self._roles.src).ndims)
        lowest = {"strides": 1, "dilates": 0, "padding_l": 0, "padding_r": -_LIMIT}
        for name, low in lowest.items():
            given = getattr(self, name)
            try:
                values = (
                    (0,) * len(axes)
                    if given is None and name == "dilates"
                    else tuple(map(operator.index, given))
                )
            except TypeError:
                self._refuse(f"{name} must be a sequence of integers, but got {given!r}")
            if len(values) != len(axes):
                self._refuse(
                    f"{name} is {values}, but needs {len(axes)} values, for {', '.join(axes)}"
                )
            for axis, value in zip(axes, values, strict=True):
                if not low <= value < _LIMIT:
                    limit = f"at least {low}" if value < low else "below 2**31"
                    self._refuse(f"{name} has {value} for {axis}, but must be {limit}")
            object.__setattr__(self, name, values)

    def _check_sizes(self) -> None:
        for window, right in zip(self._windows(), self.padding_r, strict=True):
            if right <= -window.stride and not self._is_deconvolution:
                self._refuse(
                    f"padding_r has {right} for {window.name}, but with stride {window.stride} "
                    f"must be at least {1 - window.stride}"
                )
            if _outputs(window, window.dilation, right) != window.outputs:
                self._refuse_size(window, right)

    def _refuse_size(self, w: Window, right: int) -> NoReturn:
        given, expected, sizes = w.inputs, str(max(0, _outputs(w, w.dilation, right))), w.outputs
        if self._is_deconvolution:
            least = (w.outputs - 1) * w.stride + (w.taps - 1) * w.dilation + 1 - w.padding - right
            given, sizes = w.outputs, w.inputs
            expected = f"{least} to {least + w.stride - 1}" if w.stride > 1 else str(least)
        dilation = f", dilation {w.dilation - 1}" if w.dilation > 1 else ""
        message = (
            f"{self._roles.dst} has {w.name} {sizes}, but {w.name} {given} with kernel {w.taps}, "
            f"stride {w.stride}{dilation} "
            f"and padding ({w.padding}, {right}) gives {expected}"
        )
        if _outputs(w, w.dilation, right) <= 0 and not self._is_deconvolution:
            message += ", as the kernel is larger than the padded input"
        if w.dilation > 1 and _outputs(w, w.dilation - 1, right) == w.outputs:
            message += "; the sizes would fit PyTorch's dilation, which counts from 1, "
            message += f"so pass {w.dilation - 2}"
        self._refuse(message)


def _outputs(window: Window, dilation: int, right: int) -> int:
    slack = window.inputs + window.padding + right - (window.taps - 1) * dilation - 1
    # DNNL divides as C does, towards zero.
    return (abs(slack) // window.stride) * (1 if slack >= 0 else -1) + 1
