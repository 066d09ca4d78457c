"""Softmax and the norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn import ops
from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.arrays import creation
from jitdnn.onnx.table.shapes import flatten
from jitdnn.onnx.translation import choice, translates
from jitdnn.onnx.types import numpy_type
from jitdnn.onnx.values import check_broadcast


def _along_axis(function: Callable[..., Any], x: Any, *, axis: int = -1) -> Any:
    return function(x, axis)


def _from_axis_on(function: Callable[..., Any], x: Any, *, axis: int = 1) -> Any:
    if normalize_axis_index(axis, x.ndim) == x.ndim - 1:
        return function(x, -1)
    return function(flatten(x, axis=axis), 1).reshape(x.shape)


def _hardmax(x: Any, axis: int) -> Any:
    if not x.size:
        return x
    rows = np.moveaxis(x, axis, -1)
    is_first = creation.arange(rows.shape[-1]) == rows.argmax(-1, keepdims=True)
    return np.moveaxis(is_first.astype(x.dtype), -1, axis)


_OF_ROWS: dict[str, Callable[..., Any]] = {
    "Softmax": ops.softmax,
    "LogSoftmax": ops.log_softmax,
    "Hardmax": _hardmax,
}
for _name, _function in _OF_ROWS.items():
    translates(_name)(partial(_from_axis_on, _function))
    translates(_name, since=13)(partial(_along_axis, _function))


def _like(x: Any, *parameters: Any) -> list[Any]:
    return [None if each is None else each.astype(x.dtype, copy=False) for each in parameters]


@translates("BatchNormalization")
def batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if training_mode or not spatial:
        raise UnimplementedError("jitdnn lacks training_mode=1 and spatial=0")
    # A vector is a batch of samples with one channel.
    wide = (x[:, None] if x.ndim == 1 else x).astype(wide_type(x.dtype), copy=False)
    mean, variance, scale, bias = _like(wide, mean, variance, scale, bias)
    y = ops.batch_norm(wide, mean, variance, scale, bias, eps=epsilon)
    return (y[:, 0] if x.ndim == 1 else y).astype(x.dtype, copy=False)


@translates("InstanceNormalization")
def instance_norm(x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return ops.group_norm(x, x.shape[1], scale, bias, epsilon)


@translates("GroupNormalization", since=21)
def group_norm(
    x: Any, scale: Any, bias: Any, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return ops.group_norm(x, num_groups, scale, bias, epsilon)


@translates("LayerNormalization")
def layer_norm(
    x: Any,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    shape = x.shape[axes[0] :]
    if all(each is None or each.shape == shape for each in (scale, bias)):
        y = ops.layer_norm(x, shape, scale, bias, epsilon)
    else:
        check_broadcast("scale", scale, x.shape)
        y = ops.layer_norm(x, shape, eps=epsilon) * scale
        if bias is not None:
            check_broadcast("bias", bias, x.shape)
            y = y + bias

    def statistic(function: Callable[..., Any]) -> Any:
        return function(x.astype(numpy_type(stash_type)), axes, keepdims=True)

    return y, partial(statistic, np.mean), lambda: 1 / np.sqrt(statistic(np.var) + epsilon)


@translates("RMSNormalization")
def rms_norm(
    x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    shape = x.shape[normalize_axis_index(axis, x.ndim) :]
    check_broadcast("scale", scale, x.shape)
    return ops.rms_norm(x, shape, eps=epsilon).astype(scale.dtype, copy=False) * scale


@translates("LRN")
def local_response_norm(
    x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Any:
    if size % 2:
        return ops.local_response_norm(x, size, alpha, beta, bias)
    # ONNX's window leans the other way than PyTorch's.
    return ops.local_response_norm(x[:, ::-1], size, alpha, beta, bias)[:, ::-1]


@translates("LpNormalization")
def normalized(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    norm = np.linalg.vector_norm(x, axis=axis, keepdims=True, ord=choice("p", p, {1: 1, 2: 2}))
    return np.where(norm == 0, np.zeros((), x.dtype), x / norm)
