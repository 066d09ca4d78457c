"""Batch normalization."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.operators.normalization import Normalization
from jitdnn.torch import private
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.layer import SLOWER, UNSUITED, Layer
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import (
    empty,
    is_channels_last,
    is_dense_channels_last,
    objection,
    wide_type,
)

# In inference the kernels are about equal, so it takes more elements to repay a call.
_INFERENCE_WORK = 1 / 4
_MOST_CHANNELS_LAST = 64


class _Norm(Layer, private.BatchNorm):
    # Those that its input may have.
    _ranks: ClassVar[tuple[int, ...]]

    def forward(self, input: Tensor) -> Any:
        if self._is_small(input, "batch_norm", 1 if self.training else _INFERENCE_WORK):
            return self._in_pytorch(input)
        (weight, bias), mean, variance = (
            self._weight_and_bias(),
            self.running_mean,
            self.running_var,
        )
        if self._declines(self._objection(input, weight, bias, mean, variance)):
            return super().forward(input)
        if not self.training and mean is not None and variance is not None:
            if torch.is_grad_enabled():  # A training pass may change them before the backward pass.
                mean, variance = mean.clone(), variance.clone()
            return _frozen(input, weight, bias, mean, variance, self.eps)
        y, mean, variance = _measured(input, weight, bias, self.eps)
        if self.training and self.track_running_stats:
            self._track(mean, variance, input.numel() // input.shape[1])
        return y

    def _in_pytorch(self, x: Tensor) -> Any:
        """Inference is so quick that it must make up for `_is_small`, like `_weight_and_bias`."""
        own = private.buffers(self)
        mean, variance = own.get("running_mean"), own.get("running_var")
        if self.training or mean is None or variance is None or x.dim() not in self._ranks:
            return super().forward(x)
        return functional.batch_norm(x, mean, variance, *self._weight_and_bias(), eps=self.eps)

    def _objection(self, x: Tensor, *per_channel: Tensor | None) -> str | None:
        given = [each for each in per_channel if each is not None]
        if reason := objection(x) or (objection(*given) if given else None):
            return reason
        if x.dim() not in self._ranks:
            return UNSUITED
        channels, running = x.shape[1], [each for each in per_channel[2:] if each is not None]
        fits = (
            all(each.shape == (channels,) for each in given)
            and all(each.dtype in (x.dtype, wide_type(x.dtype)) for each in given)
            and len(running) != 1
            and not any(each.requires_grad for each in running)
            and (x.numel() > channels or (bool(running) and not self.training))
            and self.eps > 0
        )
        return self._if_slower(x) if fits else UNSUITED

    def _if_slower(self, x: Tensor) -> str | None:
        if x.dtype.itemsize == 2:
            return SLOWER["narrow_batch_norm"]
        if self.training and x.stride(1) == 1 and x.shape[1] > _MOST_CHANNELS_LAST:
            return SLOWER["channels_last_batch_norm"]
        return None

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        share: Any = self.momentum or 0.0
        if (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            if self.momentum is None:
                share = 1 / batches.to(mean.dtype)
        unbiased = variance * (count / (count - 1))
        for running, measured in (self.running_mean, mean), (self.running_var, unbiased):
            if running is not None:
                # Through `data`, as PyTorch's own update does not count as a change for autograd.
                running.data.copy_(running.to(measured.dtype).lerp(measured, share))


class BatchNorm1d(_Norm, nn.BatchNorm1d):
    """`nn.BatchNorm1d` on jitdnn."""

    _ranks = 2, 3


class BatchNorm2d(_Norm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` on jitdnn."""

    _ranks = (4,)


class BatchNorm3d(_Norm, nn.BatchNorm3d):
    """`nn.BatchNorm3d` on jitdnn."""

    _ranks = (5,)


def _like(x: Tensor) -> Tensor:
    """In the memory format that PyTorch's batch norm gives."""
    channels_last = not x.is_contiguous() and (is_dense_channels_last(x) or is_channels_last(x))
    return empty(x, x.shape, channels_last)


def _operator(eps: float, is_frozen: bool) -> Normalization:
    return Normalization((1,), (1,), eps, is_given=is_frozen, kind="batch_norm")


@torch_operator(
    "batch_norm(Tensor input, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)"
)
def _measured(fill: Fill, x: Tensor, w: Tensor | None, b: Tensor | None, eps: float) -> Any:
    y, mean = _like(x), x.new_empty(x.shape[1], dtype=wide_type(x.dtype))
    variance = torch.empty_like(mean)
    fill(_operator(eps, False), src=x, weights=w, bias=b, dst=y, mean=mean, variance=variance)
    return y, mean, variance


@torch_operator(
    "frozen_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, "
    "float eps) -> Tensor"
)
def _frozen(fill: Fill, *arguments: Any) -> Tensor:
    x, w, b, mean, variance, eps = arguments
    y = _like(x)
    fill(_operator(eps, True), src=x, weights=w, bias=b, dst=y, mean=mean, variance=variance)
    return y


@torch_operator(
    "batch_norm_backward(bool learns, bool is_frozen, float eps, Tensor gradient, Tensor input, "
    "Tensor? weight, Tensor mean, Tensor variance) -> (Tensor, Tensor, Tensor)"
)
def _backward(fill: Fill, learns: bool, is_frozen: bool, eps: float, *tensors: Any) -> Gradients:
    dy, x, w, mean, variance = tensors
    dtype = wide_type(x.dtype) if w is None else w.dtype
    dw = x.new_empty(x.shape[1] if learns else 0, dtype=dtype)
    found = {"diff_src": _like(x), "diff_weights": dw, "diff_bias": torch.empty_like(dw)}
    operator = _operator(eps, is_frozen)
    fill(operator, diff_dst=dy, src=x, weights=w, mean=mean, variance=variance, **found)
    return tuple(found.values())


def _measured_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Any:
    mean, variance, x, weight, _, eps = saved
    return _backward(any(needed[1:]), False, eps, dy, x, weight, mean, variance)


def _frozen_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    x, weight, _, mean, variance, eps = saved
    return *_backward(any(needed[1:]), True, eps, dy, x, weight, mean, variance), None, None


_measured.differentiate(
    [(0, 1), (0,), ()],
    _measured_backward,
    lambda x, w, b, eps: functional.batch_norm(x, None, None, w, b, training=True, eps=eps),
)
_frozen.differentiate(
    [(1, 4), (0, 3, 4), (4,), (), ()],
    _frozen_backward,
    lambda x, w, b, mean, variance, eps: functional.batch_norm(x, mean, variance, w, b, eps=eps),
)
