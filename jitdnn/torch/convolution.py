"""Convolutions and transposed convolutions."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.core.layout import Ints
from jitdnn.operators import convolution
from jitdnn.runtime.settings import convolution_algorithm
from jitdnn.torch import private
from jitdnn.torch.autocast import autocast
from jitdnn.torch.gradient import PRODUCT_READS, Gradients
from jitdnn.torch.layer import UNSUITED, Layer, per_axis, product_objection
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import accepts, empty, is_channels_last, objection

_SETTINGS = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, SymInt[] output_padding, "
    'int groups, str algorithm="auto"'  # Graphs that were saved without it still load.
)


class Convolution(Layer, private.Convolution):
    """What convolutions and transposed convolutions share."""

    # `convert` sets it on a layer, and so it travels in copies and pickles.
    jitdnn_algorithm = "auto"

    def _is_small_for(self, input: Tensor) -> bool:
        taps, stride = prod(self.kernel_size), self.stride
        # With few outputs in a group, PyTorch's vectors are mostly empty.
        work: float = max(self.out_channels // self.groups, 16) * taps
        if type(stride) is tuple and not self.transposed:
            work /= prod(stride) or 1
        return self._is_small(input, "pointwise_convolution" if taps == 1 else "convolution", work)

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, output_padding: Any
    ) -> Tensor | None:
        """None if the call is not ours, or is wrong, so that PyTorch can say why."""
        x, weight, bias = autocast(x, weight, bias)
        reason = product_objection(x, weight, bias)
        if reason is None:
            axes, is_batched = weight.dim() - 2, x.dim() == weight.dim()
            batch = x if is_batched else x.unsqueeze(0)
            given = self.stride, padding, self.dilation, output_padding
            stride, padding, dilation, extra = [per_axis(each, axes) for each in given]
            settings = _Settings(stride, padding, dilation, self.transposed, extra, self.groups)
            if not settings.fits(batch.shape, weight.shape, None if bias is None else bias.shape):
                reason = UNSUITED
        if self._declines(reason):
            return None
        y: Tensor = _convolution(batch, weight, bias, *settings[:6], self.jitdnn_algorithm)
        return y if is_batched else y.squeeze(0)


class _Conv(Convolution):
    _in_pytorch: ClassVar[Callable[..., Tensor]]

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias()
        if not self._is_small_for(input):
            x, padding = self._padded(input, weight)
            if (y := self._convolve(x, weight, bias, padding, output_padding=0)) is not None:
                return y
        return self._in_pytorch(input, weight, bias)

    def _padded(self, x: Tensor, weight: Tensor) -> tuple[Tensor, int | Sequence[int]]:
        """The input, and the zeros that are still to be added at both ends of each axis."""
        if self.padding_mode == "zeros" and not isinstance(self.padding, str):
            return x, self.padding
        if not accepts(x) or weight.dim() - x.dim() not in (0, 1):
            return x, 0  # The call will be declined.
        if self.padding_mode != "zeros":
            return functional.pad(x, private.padding_widths(self), self.padding_mode), 0
        if self.padding == "valid":
            return x, 0
        kernel = weight.shape[2:]
        before, after = convolution.same_padding(kernel, per_axis(self.dilation, len(kernel)))
        odd = []
        for axis in reversed(range(len(kernel))):
            odd += [0, after[axis] - before[axis]]
        return functional.pad(x, odd) if any(odd) else x, before


class _ConvTranspose(Convolution):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        if self._is_small_for(input) or self._declines(
            objection(input) if self.padding_mode == "zeros" else UNSUITED
        ):
            return super().forward(input, output_size)
        axes, kernel = len(self.kernel_size), list(self.kernel_size)
        stride, padding, dilation = [
            list(per_axis(each, axes)) for each in (self.stride, self.padding, self.dilation)
        ]
        settings = stride, padding, kernel, axes, dilation
        extra = private.output_padding(self, input, output_size, *settings)
        tensors = input, *self._weight_and_bias()
        if (y := self._convolve(*tensors, padding, extra)) is not None:
            return y
        stock = getattr(functional, f"conv_transpose{axes}d")
        return stock(*tensors, stride, padding, extra, self.groups, dilation)


class Conv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d` on jitdnn."""

    _in_pytorch = private.stock_convolution(1)


class Conv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d` on jitdnn."""

    _in_pytorch = private.stock_convolution(2)


class Conv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d` on jitdnn."""

    _in_pytorch = private.stock_convolution(3)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` on jitdnn."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` on jitdnn."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` on jitdnn."""


class _Settings(NamedTuple):
    """What follows the tensors in `torch.convolution`, and then our algorithm."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    algorithm: str = "auto"

    def geometry(self) -> tuple[Ints, Ints, Ints, Ints, bool]:
        """As our operator takes it."""
        stride, padding, dilation, transposed, extra, _, _ = self
        before = after = tuple(padding)
        if transposed:
            after = tuple([pad - more for pad, more in zip(padding, extra, strict=True)])
        return tuple(stride), tuple(dilation), before, after, transposed

    def operator(self) -> convolution.Convolution:
        algorithm = convolution_algorithm() if self.algorithm == "auto" else self.algorithm
        return convolution.Convolution(*self.geometry(), algorithm)

    def result_shape(self, x: Sequence[int], weight: Sequence[int]) -> list[int]:
        (batch, _, *sizes), (first, second, *kernel) = x, weight
        channels = second * self.groups if self.transposed else first
        return [batch, channels, *convolution.result_sizes(sizes, kernel, *self.geometry())]

    def fits(self, x: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None) -> bool:
        """Whether they suit tensors of these shapes."""
        stride, padding, dilation, transposed, extra, groups, _ = self
        axes = len(x) - 2
        lengths = {len(stride), len(padding), len(dilation), len(extra)}
        if len(weight) != len(x) or lengths != {axes}:
            return False
        for axis in range(axes):
            if stride[axis] < 1 or dilation[axis] < 1 or padding[axis] < 0 or extra[axis] < 0:
                return False
            if extra[axis] >= stride[axis] and extra[axis] >= dilation[axis]:
                return False
        shape = self.result_shape(x, weight)
        for size in shape:
            if size <= 0:
                return False
        return (
            x[1] == (weight[0] if transposed else weight[1] * groups)
            and weight[0] % groups == 0
            and (bias is None or bias == (shape[1],))
        )


def _gives_channels_last(x: Tensor, weight: Tensor, settings: _Settings) -> bool:
    """Whether PyTorch's result would be, which depends on the kernel that it would pick."""
    if x.dim() == 3:  # It makes the input contiguous, and takes both for images of one row.
        has_odd_strides = x.shape[1] == 1 and x.is_contiguous() and is_channels_last(x.unsqueeze(2))
        return has_odd_strides or is_channels_last(weight.unsqueeze(2))
    if not (is_channels_last(x) or is_channels_last(weight)):
        return False
    backend = private.select_convolution(x, weight, None, *settings[:6], None)
    chosen = private.convolution_format(x, weight, backend)
    return bool(chosen != torch.contiguous_format)


@torch_operator(f"convolution(Tensor input, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor")
def _convolution(fill: Fill, x: Tensor, w: Tensor, bias: Tensor | None, *given: Any) -> Tensor:
    settings = _Settings(*given)
    y = empty(x, settings.result_shape(x.shape, w.shape), _gives_channels_last(x, w, settings))
    operator = settings.operator()
    fill(operator, src=x, weights=operator.from_pytorch(w, settings.groups), bias=bias, dst=y)
    return y


@torch_operator(
    f"convolution_backward_data(Tensor gradient, Tensor input, Tensor weight, {_SETTINGS})"
    " -> Tensor"
)
def _backward_data(fill: Fill, dy: Tensor, x: Tensor, w: Tensor, *given: Any) -> Tensor:
    settings, dx = _Settings(*given), torch.empty_like(x)
    operator = settings.operator()
    fill(operator, diff_dst=dy, weights=operator.from_pytorch(w, settings.groups), diff_src=dx)
    return dx


@torch_operator(
    "convolution_backward_weights(Tensor gradient, Tensor input, Tensor weight, bool has_bias, "
    f"{_SETTINGS}) -> (Tensor, Tensor)"
)
def _backward_weights(
    fill: Fill, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool, *given: Any
) -> Gradients:
    dw, db = torch.empty_like(w), w.new_empty(dy.shape[1] if has_bias else 0)
    settings = _Settings(*given)
    operator = settings.operator()
    grouped = operator.from_pytorch(dw, settings.groups)
    fill(operator, diff_dst=dy, src=x, diff_weights=grouped, diff_bias=db)
    return dw, db


def _backward(needed: Sequence[bool], dy: Tensor, *arguments: Any) -> Gradients:
    x, weight, _, *settings = arguments
    dx = _backward_data(dy, x, weight, *settings) if needed[0] else None
    if not any(needed[1:]):
        return dx, None, None
    if not needed[1]:  # The bias has the same gradient in a 1x1 layer with any one input.
        ones, zeros = (1,) * (dy.dim() - 2), (0,) * (dy.dim() - 2)
        x, weight = dy[:, :1], dy.new_empty(dy.shape[1], 1, *ones)
        settings = list(_Settings(ones, zeros, ones, False, zeros, 1))
    return dx, *_backward_weights(dy, x, weight, needed[2], *settings)


_convolution.differentiate(PRODUCT_READS, _backward, lambda *each: torch.convolution(*each[:9]))
