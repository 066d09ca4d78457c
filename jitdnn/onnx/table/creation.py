"""Operators that make a tensor from numbers."""

import math
from functools import partial
from typing import Any

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays import creation
from jitdnn.graph.arrays.random import random_bits
from jitdnn.graph.sizes import examples_of
from jitdnn.graph.tracer import Tracer
from jitdnn.onnx.translation import Role, translates
from jitdnn.onnx.values import check_size, lifted, listed, number, trace, type_of

_LITERALS = "value value_float value_floats value_int value_ints"


def _literal(**given: Any) -> Any:
    if len(given) != 1:
        raise InvalidArgumentsError(f"it has {len(given)} values, but must have one")
    [(kind, value)] = given.items()
    if kind == "value":
        return value.constant.array
    return np.array(value, np.float32 if "float" in kind else np.int64)


@translates("Constant", role=Role.MEASURES, folding=_literal, attributes=_LITERALS)
def constant(**given: Any) -> Any:
    return Tracer(trace(), given["value"]) if [*given] == ["value"] else _literal(**given)


def _fill(value: Any) -> Any:
    return np.float32(0) if value is None else value.constant.array.reshape(())


def _filled(shape: Any, value: Any = None) -> Any:
    return np.broadcast_to(_fill(value), listed(shape))


@translates("ConstantOfShape", known="shape", role=Role.FOLDS, folding=_filled)
def constant_of_shape(shape: Any, *, value: Any = None) -> Any:
    return np.broadcast_to(lifted(_fill(value)), listed(shape))


def _length(*bounds: Any) -> int:
    """That of a range, in the example at hand."""
    start, limit, delta = examples_of(tuple(map(number, bounds)))
    if delta == 0:
        raise InvalidArgumentsError("its delta is 0")
    count = max(math.ceil((limit - start) / delta), 0)
    check_size([count], is_known=True)
    return count


def _range(start: Any, limit: Any, delta: Any, stash_type: int = 1) -> Any:
    count = _length(start, limit, delta)
    if start.dtype.kind in "iO":
        return np.arange(*map(int, map(number, (start, limit, delta))), dtype=type_of(start))
    return (float(start) + np.arange(count) * float(delta)).astype(start.dtype)


@translates("Range", known="start limit delta", role=Role.FOLDS, folding=_range)
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Any:
    if start.dtype.kind not in "iO":
        return _range(start, limit, delta)
    _length(start, limit, delta)
    return creation.arange(number(start), number(limit), number(delta), type_of(start))


@translates("EyeLike")
def eye_like(x: Any, *, dtype: Any = None, k: int = 0) -> Any:
    rows, columns = (creation.arange(size) for size in x.shape)
    return (rows[:, None] + k == columns).astype(dtype or x.dtype)


def _one_hot(wraps: bool, indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    """With `wraps`, a negative index counts from the end."""
    if values.shape != (2,):
        raise InvalidArgumentsError(f"its values have shape {values.shape}, but must be a pair")
    count = int(number(depth))
    check_size([count], is_known=True)
    positions = np.expand_dims(indices.astype(np.int64), -1)
    classes = creation.arange(count)
    is_hot = positions == classes
    if wraps:
        is_hot = is_hot | (positions == classes - count)
    return np.moveaxis(np.where(is_hot, values[1], values[0]), -1, axis)


translates("OneHot", known="depth")(partial(_one_hot, False))
translates("OneHot", since=11, known="depth")(partial(_one_hot, True))


def _uniform(shape: Any, generator: np.random.Generator) -> Any:
    """In f32, strictly between 0 and 1. Each run draws a new key."""

    def key() -> Any:
        return generator.integers(-(2**31), 2**31, 2, np.int32)

    bits = random_bits(trace().hidden_input((2,), np.dtype(np.int32), None, key), tuple(shape))
    return ((bits & (2**23 - 1)).astype(np.float32) + 0.5) * 2.0**-23


@translates("RandomNormal", role=Role.DRAWS)
def random_normal(
    *, shape: Any, dtype: Any = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Any:
    """By the method of Box and Muller."""
    generator = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
    radius = np.sqrt(-2 * np.log(_uniform(shape, generator)))
    normal = radius * np.cos(2 * np.pi * _uniform(shape, generator))
    return (mean + scale * normal).astype(dtype or np.float32)


@translates("RandomNormalLike", role=Role.DRAWS)
def random_normal_like(
    x: Any, *, dtype: Any = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Any:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@translates("Dropout")
def dropout_with_mask_of_numbers(x: Any, *, ratio: float = 0.5) -> Any:
    return x, lambda: np.ones_like(x)


@translates("Dropout", since=10, known="ratio training_mode")
def dropout(x: Any, ratio: Any = 0.5, training_mode: Any = None, *, seed: int = 0) -> Any:
    if number(training_mode) and number(ratio) != 0:
        raise UnimplementedError("jitdnn lacks dropout in training mode")
    return x, lambda: np.ones_like(x, np.bool_)
