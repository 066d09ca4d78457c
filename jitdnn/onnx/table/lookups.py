"""Lookups by tensors of indices, and updates at such positions."""

from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays import creation
from jitdnn.graph.arrays.indexing import updated
from jitdnn.onnx.translation import Role, choice, translates
from jitdnn.onnx.values import number

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _picked(x: Any, indices: Any, axis: int = 0) -> Any:
    return np.take(x, indices.astype(np.int64), axis)


@translates("Gather", role=Role.SELECTS, folding=_picked)
def gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    if not indices.ndim and indices.value.constant:  # One known position is a view.
        indices = int(indices.value.constant.array)
    return x[*[slice(None)] * normalize_axis_index(axis, x.ndim), indices]


def _coordinates(shape: Any, rank: int) -> list[Any]:
    """For each axis of the shape, its positions, as the first axes of an array of this rank."""
    axes = enumerate(shape)
    return [creation.arange(size).reshape(size, *[1] * (rank - axis - 1)) for axis, size in axes]


def _check_shape(name: str, x: Any, shape: Any) -> None:
    """NumPy would broadcast where ONNX does not."""
    if x.shape != shape:
        raise InvalidArgumentsError(f"its {name} have shape {x.shape}, but must have {shape}")


def _check_indices(x: Any, indices: Any, axis: int) -> None:
    others = set(range(x.ndim)) - {normalize_axis_index(axis, x.ndim)}
    if indices.ndim != x.ndim or any(indices.shape[n] > x.shape[n] for n in others):
        raise InvalidArgumentsError(f"indices of shape {indices.shape} do not fit {x.shape}")


@translates("GatherElements")
def gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    _check_indices(x, indices, axis)
    corner = [*map(slice, indices.shape)]
    corner[axis] = slice(None)
    return np.take_along_axis(x[tuple(corner)], indices, axis)


@translates("GatherND")
def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    batch = _coordinates(indices.shape[:batch_dims], indices.ndim - 1)
    return x[*batch, *np.unstack(indices, axis=-1)]


def _scattered(x: Any, key: Any, updates: Any, reduction: str) -> Any:
    if x.dtype == np.uint64 and reduction in ("max", "min"):  # The kernel compares with signs.
        raise UnimplementedError(f"jitdnn lacks reduction={reduction!r} for uint64")
    return updated(x, key, updates, choice("reduction", reduction, _UPDATES))


@translates("ScatterElements", "Scatter")
def scatter_elements(
    x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none"
) -> Any:
    _check_shape("updates", updates, indices.shape)
    _check_indices(x, indices, axis)
    key = _coordinates(indices.shape, x.ndim)
    key[axis] = indices
    return _scattered(x, tuple(key), updates, reduction)


@translates("ScatterND")
def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    _check_shape("updates", updates, (*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    return _scattered(x, tuple(np.unstack(indices, axis=-1)), updates, reduction)


def _count_true(*inputs: Any) -> Any:
    return np.count_nonzero(inputs[-1])


def _true_positions(condition: Any, count: Any) -> Any:
    """In the flat array. Each goes to the place of its rank, and all others to one spare place."""
    is_true, count = condition.ravel() != 0, number(count)
    ranks = np.where(is_true, np.cumsum(is_true) - 1, count)
    places = creation.zeros(count + 1, np.int64)
    return updated(places, ranks, creation.arange(is_true.size), "set")[:count]


@translates("NonZero", known="count", counter=_count_true)
def nonzero(x: Any, count: Any) -> Any:
    flat = _true_positions(x, count)
    if not x.ndim:
        return creation.zeros((0, number(count)), np.int64)
    if not x.size:
        return creation.zeros((x.ndim, 0), np.int64)
    return np.stack([flat // prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)])


@translates("Compress", known="count", counter=_count_true)
def compress(x: Any, condition: Any, count: Any, *, axis: int | None = None) -> Any:
    return np.take(x, _true_positions(condition, count), axis)


@translates("Trilu")
def triangle(x: Any, k: Any = None, *, upper: int = 1) -> Any:
    diagonal = 0 if k is None else k.reshape(())
    rows, columns = _coordinates(x.shape[-2:], 2)
    is_kept = columns - rows >= diagonal if upper else columns - rows <= diagonal
    return np.where(is_kept, x, np.zeros((), x.dtype))


@translates("ReverseSequence")
def reverse_sequence(x: Any, lengths: Any, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    by_time = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    _check_shape("lengths", lengths, by_time.shape[1:2])
    steps, samples = _coordinates(by_time.shape[:2], 2)
    flipped = by_time[np.where(steps < lengths, lengths - 1 - steps, steps), samples]
    return np.moveaxis(flipped, (0, 1), (time_axis, batch_axis))
