"""Max and average pooling."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.ops import _image_passes as passes
from jitdnn.ops._image_passes import Windows
from jitdnn.torch.layer import Layer, is_large, per_axis
from jitdnn.torch.library import Gradients, Operator
from jitdnn.torch.tensors import accepts, as_array, empty, is_channels_last


class _Pool(Layer):
    _axes: ClassVar[int]

    def forward(self, input: Tensor) -> Any:
        axes = self._axes
        if axes == 3 and torch.is_autocast_enabled("cpu"):  # It has rules for 3-D pooling only.
            return super().forward(input)
        if accepts(input) and input.dim() - axes in (1, 2) and self.obstacle(self) is None:
            is_batched = input.dim() == axes + 2
            x = input if is_batched else input.unsqueeze(0)
            sizes = self.kernel_size, self.stride, self.padding, vars(self).get("dilation", 1)
            window = _windows([per_axis(each, axes) for each in sizes])
            if is_large(x, "pooling") and _fits(x, window):
                y = self._pool(x, window)
                return y if is_batched else y.squeeze(0)
        return super().forward(input)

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


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """`nn.MaxPool2d` on jitdnn."""

    _axes = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """`nn.MaxPool3d` on jitdnn."""

    _axes = 3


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


def _allocate(x: Tensor, _: bool, ceil_mode: bool, *window: Sequence[int]) -> Tensor:
    counts = _windows(window).counts(x.shape[2:], ceil_mode)
    return empty(x, (*x.shape[:2], *counts), is_channels_last(x))


def _allocate_with_winners(x: Tensor, is_training: bool, *settings: Any) -> tuple[Tensor, Tensor]:
    y = _allocate(x, is_training, *settings)
    dtype = torch.uint8 if math.prod(settings[1]) < 256 else torch.int32
    winners = x.new_empty(0, dtype=dtype)
    return y, empty(winners, y.shape, channels_last=True) if is_training else winners


def _allocate_gradient(dy: Tensor, shape: Sequence[int], channels_last: bool, *_: Any) -> Tensor:
    return empty(dy, shape, channels_last)


def _maximum(
    results: Sequence[Tensor], x: Tensor, is_training: bool, _: bool, *window: Any
) -> None:
    winners = as_array(results[1]) if is_training else None
    passes.max_pool_pass(as_array(x), as_array(results[0]), winners, _windows(window))


def _maximum_gradient(dx: Tensor, dy: Tensor, *arguments: Any) -> None:
    _, _, winners, *window = arguments
    passes.max_pool_pass(as_array(dy), as_array(dx), as_array(winners), _windows(window), True)


def _maximum_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    winners, x, is_training, ceil_mode, *window = saved
    if not is_training:
        winners = _max_pool(x, True, ceil_mode, *window)[1]
    return [_max_pool_backward(dy, x.shape, is_channels_last(x), winners, *window)]


def _stock_maximum(x: Tensor, _: bool, ceil_mode: bool, *window: Any) -> Any:
    return getattr(functional, f"max_pool{x.dim() - 2}d")(x, *window, ceil_mode)


def _average(y: Tensor, x: Tensor, counts_padding: bool, _: bool, *window: Any) -> None:
    passes.avg_pool_pass(as_array(x), as_array(y), _windows(window), counts_padding, None)


def _average_gradient(dx: Tensor, dy: Tensor, *arguments: Any) -> None:
    _, _, counts_padding, *window = arguments
    passes.avg_pool_pass(as_array(dy), as_array(dx), _windows(window), counts_padding, None, True)


def _average_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    x, counts_padding, _, *window = saved
    return [_avg_pool_backward(dy, x.shape, is_channels_last(x), counts_padding, *window)]


def _stock_average(x: Tensor, counts_padding: bool, ceil_mode: bool, *window: Any) -> Any:
    return getattr(functional, f"avg_pool{x.dim() - 2}d")(x, *window[:3], ceil_mode, counts_padding)


_WINDOW = "int[] kernel, int[] stride, int[] padding, int[] dilation"
_GRADIENT = "Tensor gradient, SymInt[] input_shape, bool channels_last"
_max_pool = Operator(
    f"max_pool(Tensor input, bool is_training, bool ceil_mode, {_WINDOW}) -> (Tensor, Tensor)",
    _allocate_with_winners,
    _maximum,
)
_max_pool_backward = Operator(
    f"max_pool_backward({_GRADIENT}, Tensor winners, {_WINDOW}) -> Tensor",
    _allocate_gradient,
    _maximum_gradient,
)
_avg_pool = Operator(
    f"avg_pool(Tensor input, bool counts_padding, bool ceil_mode, {_WINDOW}) -> Tensor",
    _allocate,
    _average,
)
_avg_pool_backward = Operator(
    f"avg_pool_backward({_GRADIENT}, bool counts_padding, {_WINDOW}) -> Tensor",
    _allocate_gradient,
    _average_gradient,
)
_max_pool.differentiate(1, _maximum_backward, _stock_maximum)
_avg_pool.differentiate(1, _average_backward, _stock_average)
