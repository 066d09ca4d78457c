"""Batch normalization."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from jitdnn.operators.normalization import Normalization
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.layer import TOO_SMALL, UNSUITED, Layer, is_large
from jitdnn.torch.library import TorchOperator, fill, fill_gradients
from jitdnn.torch.tensors import (
    as_arrays,
    empty,
    is_channels_last,
    is_dense_channels_last,
    objection,
    wide_type,
)


class _Norm(Layer, _BatchNorm):
    def forward(self, input: Tensor) -> Any:
        weight, bias, mean, variance = self.weight, self.bias, self.running_mean, self.running_var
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

    def _objection(self, x: Tensor, *per_channel: Tensor | None) -> str | None:
        given = [each for each in per_channel if each is not None]
        if reason := objection(x) or (objection(*given) if given else None):
            return reason
        if not is_large(x, "norm"):
            return TOO_SMALL
        self._check_input_dim(x)  # type: ignore[no-untyped-call]
        channels, running = x.shape[1], [each for each in per_channel[2:] if each is not None]
        fits = (
            all(each.shape == (channels,) for each in given)
            and all(each.dtype in (x.dtype, wide_type(x.dtype)) for each in given)
            and len(running) != 1
            and not any(each.requires_grad for each in running)
            and (x.numel() > channels or (bool(running) and not self.training))
            and self.eps > 0
        )
        return None if fits else UNSUITED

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


class BatchNorm2d(_Norm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` on jitdnn."""


class BatchNorm3d(_Norm, nn.BatchNorm3d):
    """`nn.BatchNorm3d` on jitdnn."""


def _like(x: Tensor, *_: object) -> Tensor:
    """In the memory format that PyTorch's batch norm gives."""
    channels_last = not x.is_contiguous() and (is_dense_channels_last(x) or is_channels_last(x))
    return empty(x, x.shape, channels_last)


def _with_channels(
    x: Tensor, weight: Tensor | None = None, wanted: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """A tensor like `x`, and two with a value for each channel if those are wanted.

    The two have the type of `weight`, or without one that of statistics.
    """
    channels = x.shape[1] if wanted else 0
    dtype = wide_type(x.dtype) if weight is None else weight.dtype
    return _like(x), x.new_empty(channels, dtype=dtype), x.new_empty(channels, dtype=dtype)


def _operator(eps: float, is_frozen: bool) -> Normalization:
    return Normalization.of((1,), (1,), eps, is_given=is_frozen, kind="batch_norm")


def _normalize(tensors: Sequence[Tensor | None], eps: float, is_frozen: bool) -> None:
    names = "src", "weights", "bias", "dst", "mean", "variance"
    fill(_operator(eps, is_frozen), as_arrays(names, tensors))


def _gradients(
    results: Sequence[Tensor], learns: bool, is_frozen: bool, eps: float, *tensors: Tensor
) -> None:
    arrays = as_arrays(("diff_dst", "src", "weights", "mean", "variance"), tensors)
    arrays |= as_arrays(("diff_src", "diff_weights", "diff_bias"), results)
    fill_gradients(_operator(eps, is_frozen), arrays)


def _measured_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    mean, variance, x, weight, _, eps = saved
    found: Gradients = _backward(any(needed[1:]), False, eps, dy, x, weight, mean, variance)
    return found


def _frozen_backward(needed: Sequence[bool], dy: Tensor, *saved: Any) -> Gradients:
    x, weight, _, mean, variance, eps = saved
    return *_backward(any(needed[1:]), True, eps, dy, x, weight, mean, variance), None, None


_measured = TorchOperator(
    "batch_norm(Tensor input, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
    lambda x, *_: _with_channels(x),
    lambda results, x, w, b, eps: _normalize((x, w, b, *results), eps, False),
)
_frozen = TorchOperator(
    "frozen_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, "
    "float eps) -> Tensor",
    _like,
    lambda y, x, w, b, mean, variance, eps: _normalize((x, w, b, y, mean, variance), eps, True),
)
_backward = TorchOperator(
    "batch_norm_backward(bool learns, bool is_frozen, float eps, Tensor gradient, Tensor input, "
    "Tensor? weight, Tensor mean, Tensor variance) -> (Tensor, Tensor, Tensor)",
    lambda learns, is_frozen, eps, dy, x, weight, *_: _with_channels(x, weight, learns),
    _gradients,
)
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
