"""Softmax and the norms. PyTorch saves 1 / sqrt(variance + epsilon) for their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from jitdnn import ops
from jitdnn.operators.normalization import Normalization
from jitdnn.operators.operator import Backward
from jitdnn.operators.softmax import MaskedSoftmax, Softmax
from jitdnn.torch import private
from jitdnn.torch.backend.translation import translates, wide

aten = torch.ops.aten
_GRADIENTS = "diff_src", "diff_weights", "diff_bias"


@translates(private.aten("softmax"))
def softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return ops.softmax(x, dim)


@translates(private.aten("log_softmax"))
def log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return ops.log_softmax(x, dim)


@translates(private.aten("safe_softmax"))
def masked_softmax(x: Any, dim: int, _: object = None, *, dtype: Any) -> Any:
    rows = x.astype(dtype, copy=False).reshape(x.shape or 1)
    return x.trace.apply(MaskedSoftmax(dim % rows.ndim), {"src": rows})["dst"].reshape(x.shape)


@translates(private.aten("softmax_backward_data"))
def softmax_backward(dy: Any, y: Any, dim: int, _: object) -> Any:
    rows = y.reshape(y.shape or 1)
    # The source only gives its shape to the result.
    tensors = {"src": rows, "dst": rows, "diff_dst": dy.reshape(rows.shape)}
    operator = Softmax(dim % rows.ndim)
    backward = Backward(operator, *operator.passes)
    return y.trace.apply(backward, tensors, ("diff_src",))["diff_src"].reshape(y.shape)


@translates(private.aten("log_softmax_backward_data"))
def log_softmax_backward(dy: Any, y: Any, dim: int, _: object) -> Any:
    """Spelled out, it fuses with the gradient of a loss."""
    return wide(dy) - np.exp(wide(y)) * wide(dy).sum(dim, keepdims=True)


def _normalized(operator: Normalization, x: Any, weight: Any, bias: Any) -> Any:
    tensors = {"src": x, "weights": weight, "bias": bias}
    found = x.trace.apply(operator, tensors, ("dst", *operator.saved))
    return found["dst"], found["mean"], found["variance"]


def _gradients(
    operator: Normalization, dy: Any, x: Any, mean: Any, variance: Any, weight: Any, wanted: Any
) -> Any:
    shape = operator.shapes({"src": x.shape})["mean"]
    statistics = {"mean": wide(mean).reshape(shape), "variance": wide(variance).reshape(shape)}
    tensors = {"src": x, "diff_dst": dy, "weights": weight, **statistics}
    names = _GRADIENTS if any(wanted[1:]) else _GRADIENTS[:1]
    return [*map(operator.gradient(x.trace.apply, tensors, names).get, _GRADIENTS)]


def _variance(scale: Any) -> Any:
    """With the epsilon in it."""
    return 1 / np.square(wide(scale))


def _layer_norm(x: Any, shape: Sequence[int], eps: float = 0) -> tuple[Normalization, Any]:
    """The operator, and its input with one axis of rows."""
    rows = x.reshape(prod(x.shape[: -len(shape)]), *shape)
    return Normalization((0,), tuple(range(1, rows.ndim)), eps, kind="layer_norm"), rows


@translates(aten.native_layer_norm.default)
def layer_norm(x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    y, mean, variance = _normalized(*_layer_norm(x, shape, eps), weight, bias)
    kept = x.shape[: -len(shape)] + (1,) * len(shape)
    return y.reshape(x.shape), mean.reshape(kept), (1 / np.sqrt(variance + eps)).reshape(kept)


@translates(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    dy: Any, x: Any, shape: Sequence[int], mean: Any, scale: Any, weight: Any, _: Any, wanted: Any
) -> Any:
    operator, rows = _layer_norm(x, shape)
    dx, *others = _gradients(
        operator, dy.reshape(rows.shape), rows, mean, _variance(scale), weight, wanted
    )
    return dx.reshape(x.shape), *others


def _group_norm(groups: int, eps: float = 0) -> Normalization:
    return Normalization((0, 1), (1,), eps, groups=groups, kind="group_norm")


@translates(aten.native_group_norm.default)
def group_norm(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    *_, groups, eps = settings
    y, mean, variance = _normalized(_group_norm(groups, eps), x, weight, bias)
    return y, mean, 1 / np.sqrt(variance + eps)


@translates(aten.native_group_norm_backward.default)
def group_norm_backward(dy: Any, x: Any, mean: Any, scale: Any, weight: Any, *settings: Any) -> Any:
    *_, groups, wanted = settings
    return _gradients(_group_norm(groups), dy, x, mean, _variance(scale), weight, wanted)


@translates(private.aten("weight_norm_interface_backward"))
def weight_norm_backward(dy: Any, direction: Any, length: Any, _: Any, dim: int) -> Any:
    others = tuple(axis for axis in range(dy.ndim) if axis != dim)

    def weight(direction: Any, length: Any) -> Any:
        return direction * (length / np.linalg.vector_norm(direction, axis=others, keepdims=True))

    return ops.vjp(weight, wide(direction), wide(length))[1](wide(dy))


_BATCH_NORM = Normalization((1,), (1,), 0, kind="batch_norm")


@translates(private.aten("native_batch_norm_legit_no_training"))
def frozen_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    nothing = np.zeros(0)
    return ops.batch_norm(x, mean, variance, weight, bias, eps=eps), nothing, nothing


@translates(private.aten("native_batch_norm_legit_functional"))
def batch_norm(x: Any, weight: Any, bias: Any, *others: Any) -> Any:
    running_mean, running_variance, is_training, momentum, eps = others
    running = running_mean, running_variance
    if not is_training:
        return *frozen_batch_norm(x, weight, bias, *running, momentum, eps), *running
    y, mean, variance = _normalized(replace(_BATCH_NORM, epsilon=eps), x, weight, bias)
    count = x.shape[0] * prod(x.shape[2:])
    measured = zip(running, (mean, variance * count / (count - 1)), strict=True)
    moved = [(1 - momentum) * wide(old) + momentum * new for old, new in measured]
    return y, mean, 1 / np.sqrt(variance + eps), *moved


@translates(private.aten("native_batch_norm_legit"))
def untracked_batch_norm(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    *_, eps = settings
    y, mean, variance = _normalized(replace(_BATCH_NORM, epsilon=eps), x, weight, bias)
    return y, mean, 1 / np.sqrt(variance + eps)


@translates(aten.native_batch_norm_backward.default)
def batch_norm_backward(dy: Any, x: Any, weight: Any, *others: Any) -> Any:
    running_mean, running_variance, mean, scale, is_training, eps, wanted = others
    if is_training:
        return _gradients(_BATCH_NORM, dy, x, mean, _variance(scale), weight, wanted)
    operator = replace(_BATCH_NORM, epsilon=eps, is_given=True)
    return _gradients(operator, dy, x, running_mean, running_variance, weight, wanted)
