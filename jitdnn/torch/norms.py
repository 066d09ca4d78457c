"""The norms that measure each sample by itself: layer, group, instance and RMS."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.operators.normalization import Normalization
from jitdnn.torch import private
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.layer import SLOWER, UNSUITED, Layer
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import is_dense_channels_last, objection, wide_type


class LayerNorm(Layer, nn.LayerNorm):
    """`nn.LayerNorm` on jitdnn."""

    def forward(self, input: Tensor) -> Any:
        (weight, bias), shape = self._weight_and_bias(), self.normalized_shape
        if self._is_small(input, "layer_norm") or self._declines(
            objection(input, weight, bias)
            or _misfit_in_rows(input, shape, weight, bias)
            or (SLOWER["f64_layer_norm"] if input.dtype == torch.float64 else None)
        ):
            return functional.layer_norm(input, shape, weight, bias, self.eps)
        return _layer_norm(input, weight, bias, len(shape), self.eps)[0]


class RMSNorm(Layer, nn.RMSNorm):
    """`nn.RMSNorm` on jitdnn."""

    def forward(self, x: Tensor) -> Any:
        weight, shape = self.weight, self.normalized_shape
        if self._is_small(x, "rms_norm") or self._declines(
            objection(x, weight) or _misfit_in_rows(x, shape, weight)
        ):
            return functional.rms_norm(x, shape, weight, self.eps)
        return _rms_norm(x, weight, len(shape), self.eps)


class GroupNorm(Layer, nn.GroupNorm):
    """`nn.GroupNorm` on jitdnn."""

    def forward(self, input: Tensor) -> Any:
        (weight, bias), groups = self._weight_and_bias(), self.num_groups
        if self._is_small(input, "group_norm") or self._declines(
            objection(input, weight, bias)
            or _misfit_in_groups(input, groups, weight, bias)
            or _misfit_in_layout(input)
        ):
            return functional.group_norm(input, groups, weight, bias, self.eps)
        return _group_norm(input, weight, bias, groups, self.eps)[0]


class _Instance(Layer, private.InstanceNorm):
    _axes: ClassVar[int]

    @staticmethod
    def obstacle(module: Any) -> str | None:
        tracks = module.track_running_stats or module.running_mean is not None
        return "an instance norm with running statistics is not converted" if tracks else None

    def forward(self, input: Tensor) -> Any:
        if self._is_small(input, "instance_norm") or self._declines(
            self.obstacle(self) or objection(input) or self._misfit(input)
        ):
            return super().forward(input)
        is_batched = input.dim() == self._axes + 2
        x = input if is_batched else input.unsqueeze(0)
        (weight, bias), groups = self._weight_and_bias(), self.num_features
        if self._declines(objection(x, weight, bias) or _misfit_in_groups(x, groups, weight, bias)):
            y = functional.instance_norm(x, weight=weight, bias=bias, eps=self.eps)
        else:
            y = _group_norm(x.contiguous(), weight, bias, groups, self.eps)[0]
        return y if is_batched else y.squeeze(0)

    def _misfit(self, x: Tensor) -> str | None:
        fits = x.dim() - self._axes in (1, 2) and x.shape[-self._axes - 1] == self.num_features
        return None if fits else UNSUITED


class InstanceNorm1d(_Instance, nn.InstanceNorm1d):
    """`nn.InstanceNorm1d` on jitdnn."""

    _axes = 1


class InstanceNorm2d(_Instance, nn.InstanceNorm2d):
    """`nn.InstanceNorm2d` on jitdnn."""

    _axes = 2


class InstanceNorm3d(_Instance, nn.InstanceNorm3d):
    """`nn.InstanceNorm3d` on jitdnn."""

    _axes = 3


def _misfit_in_layout(x: Tensor) -> str | None:
    if x.is_contiguous():
        return SLOWER["bf16_group_norm"] if x.dtype == torch.bfloat16 else None
    return None if _has_channels_last(x) else UNSUITED


def _has_channels_last(x: Tensor) -> bool:
    """PyTorch knows that layout only for 4 and 5 dims, and gives it to the result too."""
    return not x.is_contiguous() and is_dense_channels_last(x)


def _misfit_in_rows(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> str | None:
    shape = tuple(shape)
    fits = shape and x.shape[-len(shape) :] == shape and _have_shape(parameters, shape)
    return None if fits and x.is_contiguous() else UNSUITED


def _misfit_in_groups(x: Tensor, groups: int, *parameters: Tensor | None) -> str | None:
    fits = (
        2 <= x.dim() <= 5
        and groups > 0
        and x.shape[1] % groups == 0
        and x.numel() > x.shape[0] * groups
        and _have_shape(parameters, x.shape[1:2])
    )
    return None if fits else UNSUITED


def _have_shape(tensors: Sequence[Tensor | None], shape: Sequence[int]) -> bool:
    return all(each is None or each.shape == shape for each in tensors)


def _rows(x: Tensor, rank: int) -> Tensor:
    return x.reshape(-1, math.prod(x.shape[-rank:]))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.reshape(-1)


def _statistics(x: Tensor, *shape: int) -> dict[str, Tensor]:
    return {name: x.new_empty(shape, dtype=wide_type(x.dtype)) for name in ("mean", "variance")}


def _over_rows(eps: float) -> Normalization:
    return Normalization((0,), (1,), eps, kind="layer_norm")


def _by_root_mean_square(eps: float | None, x: Tensor) -> Normalization:
    eps = torch.finfo(wide_type(x.dtype)).eps if eps is None else eps
    return Normalization((0,), (1,), eps, kind="rms_norm", is_rms=True)


def _over_groups(groups: int, eps: float) -> Normalization:
    return Normalization((0, 1), (1,), eps, groups=groups, kind="group_norm")


_INPUTS = "Tensor input, Tensor? weight, Tensor? bias"
_SAVED = "bool learns, Tensor gradient, Tensor mean, Tensor variance, Tensor input, Tensor? weight"
_THREE = "(Tensor, Tensor, Tensor)"


@torch_operator(f"layer_norm({_INPUTS}, int rank, float eps) -> {_THREE}")
def _layer_norm(fill: Fill, x: Tensor, w: Any, b: Any, rank: int, eps: float) -> Any:
    y, src = x.new_empty(x.shape), _rows(x, rank)
    measured = _statistics(x, src.shape[0])
    fill(_over_rows(eps), src=src, weights=_flat(w), bias=_flat(b), dst=_rows(y, rank), **measured)
    return y, *measured.values()


@torch_operator(f"layer_norm_backward({_SAVED}, int rank, float eps) -> {_THREE}")
def _layer_norm_backward(fill: Fill, learns: bool, *arguments: Any) -> Gradients:
    dy, mean, variance, x, w, rank, eps = arguments
    dx, dw = x.new_empty(x.shape), x.new_empty(x.shape[-rank:] if learns else 0)
    db = torch.empty_like(dw)
    rows = {"diff_dst": _rows(dy, rank), "src": _rows(x, rank), "diff_src": _rows(dx, rank)}
    flat = {"weights": _flat(w), "diff_weights": _flat(dw), "diff_bias": _flat(db)}
    fill(_over_rows(eps), mean=mean, variance=variance, **rows, **flat)
    return dx, dw, db


@torch_operator(f"group_norm({_INPUTS}, int groups, float eps) -> {_THREE}")
def _group_norm(fill: Fill, x: Tensor, w: Any, b: Any, groups: int, eps: float) -> Any:
    y = torch.empty_like(x) if _has_channels_last(x) else x.new_empty(x.shape)
    measured = _statistics(x, x.shape[0], groups)
    fill(_over_groups(groups, eps), src=x, weights=w, bias=b, dst=y, **measured)
    return y, *measured.values()


@torch_operator(f"group_norm_backward({_SAVED}, int groups, float eps) -> {_THREE}")
def _group_norm_backward(fill: Fill, learns: bool, *arguments: Any) -> Gradients:
    dy, mean, variance, x, w, groups, eps = arguments
    dw = x.new_empty(x.shape[1] if learns else 0)
    found = {"diff_src": torch.empty_like(x), "diff_weights": dw, "diff_bias": torch.empty_like(dw)}
    operator = _over_groups(groups, eps)
    fill(operator, diff_dst=dy, src=x, weights=w, mean=mean, variance=variance, **found)
    return tuple(found.values())


def _gradients(backward: Any, needed: Sequence[bool], *saved: Any) -> Any:
    dy, mean, variance, x, weight, _, size, eps = saved
    return backward(any(needed[1:]), dy, mean, variance, x, weight, size, eps)


_READS = (0, 1), (0,), ()
_layer_norm.differentiate(
    _READS,
    partial(_gradients, _layer_norm_backward),
    lambda x, w, b, rank, eps: functional.layer_norm(x, x.shape[-rank:], w, b, eps),
)
_group_norm.differentiate(
    _READS,
    partial(_gradients, _group_norm_backward),
    lambda x, w, b, groups, eps: functional.group_norm(x, groups, w, b, eps),
)


@torch_operator("rms_norm(Tensor input, Tensor? weight, int rank, float? eps) -> Tensor")
def _rms_norm(fill: Fill, x: Tensor, w: Tensor | None, rank: int, eps: float | None) -> Tensor:
    y = x.new_empty(x.shape)
    fill(_by_root_mean_square(eps, x), src=_rows(x, rank), weights=_flat(w), dst=_rows(y, rank))
    return y


@torch_operator(
    "rms_norm_backward(Tensor gradient, Tensor input, Tensor? weight, int rank, float? eps)"
    " -> (Tensor, Tensor)"
)
def _rms_norm_backward(fill: Fill, dy: Tensor, x: Tensor, w: Any, rank: int, eps: Any) -> Any:
    dx, dw = x.new_empty(x.shape), x.new_empty(0 if w is None else w.shape)
    given = {"diff_dst": _rows(dy, rank), "src": _rows(x, rank), "weights": _flat(w)}
    fill(_by_root_mean_square(eps, x), **given, diff_src=_rows(dx, rank), diff_weights=_flat(dw))
    return dx, dw


_rms_norm.differentiate(
    [(0, 1), (0,)],
    lambda needed, *saved: _rms_norm_backward(*saved),
    lambda x, w, rank, eps: functional.rms_norm(x, x.shape[-rank:], w, eps),
)
