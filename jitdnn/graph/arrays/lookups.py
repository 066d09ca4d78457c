"""Lookups by integer arrays, and updates at such positions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.graph.arrays.shaping import broadcast_to, ravel
from jitdnn.graph.arrays.updates import check_updatable, update
from jitdnn.graph.graph import Check
from jitdnn.graph.tracer import Trace, Tracer, implements, trace_of
from jitdnn.operators.lookups import Gather, Scatter


def check_range(
    indices: Tracer, low: int, high: int, length: int, error: type[Exception], message: str
) -> None:
    """Makes each call raise the error unless low <= indices <= high, a range that must hold 0.

    In the message, {index} stands for one that is outside, and {length} for `length`.
    """
    if indices.size == 0:
        return
    values: Any = indices.astype(np.int64, copy=False)
    least, most = values.min(keepdims=True), values.max(keepdims=True)
    offender: Any = np.where(most > high, most, np.where(least < low, least, 0))
    indices.trace.checks.append(Check(offender.reshape(()).value, length, error, message))


def as_indices(trace: Trace, given: Any, axis: int, length: int) -> Tracer:
    """Positions along an axis. Known ones are checked now, and traced ones in each call."""
    indices = given if type(given) is Tracer else np.asarray(given)
    if indices.dtype.kind not in "iu" and (indices.size or hasattr(given, "dtype")):
        raise IndexError(f"arrays used as indices must hold integers, not {indices.dtype}")
    message = f"index {{index}} is out of bounds for axis {axis} with size {{length}}"
    if indices.size and length == 0:
        raise IndexError(f"axis {axis} has size 0, so every index is out of bounds")
    if type(indices) is Tracer:
        check_range(trace.lifted(indices), -length, length - 1, length, IndexError, message)
    else:
        for extreme in map(int, (indices.min(), indices.max()) if indices.size else ()):
            if not -length <= extreme < length:
                raise IndexError(message.format(index=extreme, length=length))
    return trace.lifted(indices if indices.size else indices.astype(np.int64))


def gather(table: Tracer, indices: Mapping[int, Tracer]) -> Tracer:
    """`indices` has positions for some axes. `operators/lookups.py` says what that means."""
    operator = Gather(tuple(indices))
    tensors = dict(zip(operator.inputs, (table, *indices.values()), strict=True))
    return table.trace.apply(operator, tensors)["dst"]


def gathered_shape(table: Tracer, indices: Mapping[int, Tracer]) -> Ints:
    return Gather(tuple(indices)).looked_up(table.shape, [each.shape for each in indices.values()])


def scatter(table: Tracer, indices: Mapping[int, Tracer], updates: Tracer, method: str) -> Tracer:
    """A new table, after `updates`, which broadcasts to the shape that `gather` would give."""
    operator = Scatter(tuple(indices), table.shape, method)
    updates = broadcast_to(updates.astype(table.dtype, copy=False), gathered_shape(table, indices))
    tensors = dict(zip(operator.inputs, (updates, *indices.values(), table), strict=True))
    return table.trace.apply(operator, tensors)["dst"]


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tracer:
    return gather(*_along_axis(arr, indices, axis))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    check_updatable("numpy.put_along_axis", arr)
    table, positions = _along_axis(arr.copy(), indices, axis)
    new = scatter(table, positions, arr.trace.lifted(values), "set")
    update(arr, new.reshape(arr.shape).copy())


def _along_axis(arr: Any, indices: Any, axis: int | None) -> tuple[Tracer, dict[int, Tracer]]:
    trace = trace_of(arr, indices)
    table = ravel(trace.lifted(arr)) if axis is None else trace.lifted(arr)
    axis = normalize_axis_index(axis or 0, table.ndim)
    positions = as_indices(trace, indices, axis, table.shape[axis])
    if positions.ndim != table.ndim:
        raise InvalidArgumentsError(
            f"indices has shape {positions.shape}, but needs as many axes as {table.shape}"
        )
    return table, {axis: positions}
