"""Max and average pooling."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.operators.pooling import AveragePooling, MaxPooling, Windows
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.layer import LEAST_WORK, SLOWER, TOO_SMALL, UNSUITED, Layer, per_axis
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import empty, is_channels_last, is_dense_channels_last, objection

_WINDOW = "int[] kernel, int[] stride, int[] padding, int[] dilation"
_GRADIENT = "Tensor gradient, SymInt[] input_shape, bool channels_last"


class _Pool(Layer):
    _axes: ClassVar[int]

    def forward(self, input: Tensor) -> Any:
        if self._is_small(input, "pooling"):
            return super().forward(input)
        sizes = self.kernel_size, self.stride, self.padding, vars(self).get("dilation", 1)
        window = _windows([per_axis(each, self._axes) for each in sizes])
        if self._declines(objection(input) or self.obstacle(self) or self._misfit(input, window)):
            return super().forward(input)
        if input.dim() == self._axes + 2:
            return self._pool(input, window)
        return self._pool_one(input.unsqueeze(0), window).squeeze(0)

    def _misfit(self, input: Tensor, window: Windows) -> str | None:
        if self._axes == 3 and torch.is_autocast_enabled("cpu"):
            return "autocast has rules of its own for 3-D pooling"
        if input.dim() - self._axes not in (1, 2):
            return UNSUITED
        x = input if input.dim() == self._axes + 2 else input.unsqueeze(0)
        if is_channels_last(x) and x.numel() < LEAST_WORK["channels_last_pooling"]:
            return TOO_SMALL
        return None if _fits(x, window) else UNSUITED

    def _pool_one(self, x: Tensor, window: Windows) -> Any:
        """For an input that came without a batch axis."""
        return self._pool(x, window)

    def _pool(self, x: Tensor, window: Windows) -> Any:
        raise NotImplementedError


class _MaxPool(_Pool):
    @staticmethod
    def obstacle(module: Any) -> str | None:
        return "jitdnn's max pooling has no return_indices" if module.return_indices else None

    def _pool(self, x: Tensor, window: Windows) -> Any:
        return _max_pool(x, torch.is_grad_enabled() and x.requires_grad, self.ceil_mode, *window)[0]


class _AvgPool(_Pool):
    @staticmethod
    def obstacle(module: Any) -> str | None:
        is_overridden = vars(module).get("divisor_override") is not None
        return "average pooling with divisor_override is not converted" if is_overridden else None

    def _pool(self, x: Tensor, window: Windows) -> Any:
        return _avg_pool(x, self.count_include_pad, self.ceil_mode, *window)


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """`nn.MaxPool1d` on jitdnn."""

    _axes = 1

    def _misfit(self, input: Tensor, window: Windows) -> str | None:
        learns = torch.is_grad_enabled() and input.requires_grad
        return super()._misfit(input, window) or (None if learns else SLOWER["max_pool1d"])


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """`nn.MaxPool2d` on jitdnn."""

    _axes = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """`nn.MaxPool3d` on jitdnn."""

    _axes = 3

    def _pool_one(self, x: Tensor, window: Windows) -> Any:
        y = self._pool(x, window)
        if is_dense_channels_last(x) and not x.is_contiguous():  # So is PyTorch's result.
            return y.contiguous(memory_format=torch.channels_last_3d)
        return y


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """`nn.AvgPool1d` on jitdnn."""

    _axes = 1


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """`nn.AvgPool2d` on jitdnn."""

    _axes = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """`nn.AvgPool3d` on jitdnn."""

    _axes = 3


def _fits(x: Tensor, window: Windows) -> bool:
    """PyTorch takes the other calls, most of which are errors."""
    sizes = x.shape[2:]
    if any(len(each) != len(sizes) or None in each for each in window):
        return False
    for size, kernel, stride, padding, dilation in zip(sizes, *window, strict=True):
        if min(kernel, stride, dilation) < 1 or not 0 <= padding <= kernel // 2:
            return False
        if size <= dilation * (kernel - 1):
            return False
    return True


def _windows(window: Sequence[Sequence[int]]) -> Windows:
    """From the lists that an operator gets."""
    return Windows(*[tuple(each) for each in window])


def _allocate(x: Tensor, keeps_format: bool, ceil_mode: bool, *window: Sequence[int]) -> Tensor:
    counts = _windows(window).counts(x.shape[2:], ceil_mode)
    image = x.unsqueeze(2) if x.dim() == 3 else x
    return empty(x, (*x.shape[:2], *counts), keeps_format and is_channels_last(image))


@torch_operator(
    f"max_pool(Tensor input, bool is_training, bool ceil_mode, {_WINDOW}) -> (Tensor, Tensor)"
)
def _max_pool(fill: Fill, x: Tensor, is_training: bool, ceil_mode: bool, *window: Any) -> Any:
    # PyTorch's 1-D maximum is always contiguous in inference.
    y = _allocate(x, is_training or x.dim() > 3, ceil_mode, *window)
    winners = x.new_empty(0, dtype=torch.uint8 if math.prod(window[0]) < 256 else torch.int32)
    if is_training:
        winners = empty(winners, y.shape, channels_last=True)
    fill(MaxPooling(tuple(y.shape[2:]), _windows(window)), src=x, dst=y, workspace=winners)
    return y, winners


@torch_operator(f"max_pool_backward({_GRADIENT}, Tensor winners, {_WINDOW}) -> Tensor")
def _max_pool_backward(fill: Fill, dy: Tensor, *arguments: Any) -> Tensor:
    shape, channels_last, winners, *window = arguments
    dx, sizes = empty(dy, shape, channels_last), tuple(dy.shape[2:])
    fill(MaxPooling(sizes, _windows(window)), diff_dst=dy, workspace=winners, diff_src=dx)
    return dx


def _maximum_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    winners, x, is_training, ceil_mode, *window = saved
    if not is_training:
        winners = _max_pool(x, True, ceil_mode, *window)[1]
    return [_max_pool_backward(dy, x.shape, is_channels_last(x), winners, *window)]


def _stock_maximum(x: Tensor, _: bool, ceil_mode: bool, *window: Any) -> Any:
    return getattr(functional, f"max_pool{x.dim() - 2}d")(x, *window, ceil_mode)


@torch_operator(f"avg_pool(Tensor input, bool counts_padding, bool ceil_mode, {_WINDOW}) -> Tensor")
def _avg_pool(fill: Fill, x: Tensor, counts_padding: bool, ceil_mode: bool, *window: Any) -> Tensor:
    # PyTorch's 3-D average is always contiguous.
    y = _allocate(x, x.dim() < 5, ceil_mode, *window)
    fill(AveragePooling(tuple(y.shape[2:]), _windows(window), counts_padding), src=x, dst=y)
    return y


@torch_operator(f"avg_pool_backward({_GRADIENT}, bool counts_padding, {_WINDOW}) -> Tensor")
def _avg_pool_backward(fill: Fill, dy: Tensor, *arguments: Any) -> Tensor:
    shape, channels_last, counts_padding, *window = arguments
    dx, sizes = empty(dy, shape, channels_last), tuple(dy.shape[2:])
    fill(AveragePooling(sizes, _windows(window), counts_padding), diff_dst=dy, diff_src=dx)
    return dx


def _average_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    x, counts_padding, _, *window = saved
    return [_avg_pool_backward(dy, x.shape, is_channels_last(x), counts_padding, *window)]


def _stock_average(x: Tensor, counts_padding: bool, ceil_mode: bool, *window: Any) -> Any:
    return getattr(functional, f"avg_pool{x.dim() - 2}d")(x, *window[:3], ceil_mode, counts_padding)


_max_pool.differentiate([(0,)], _maximum_backward, _stock_maximum)
_avg_pool.differentiate([()], _average_backward, _stock_average)
