"""Padding, repeating, rolling and triangles, in terms of slices, joins and lookups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.creation import counting
from jitdnn.graph.arrays.indexing import take
from jitdnn.graph.arrays.joining import concatenate
from jitdnn.graph.arrays.shaping import (
    as_shape,
    broadcast_to,
    copy,
    expand_dims,
    ravel,
    reshape,
    with_rank,
    with_size,
)
from jitdnn.graph.arrays.slicing import as_integer, between, flip, sliced
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, implements

_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


@implements(np.pad)
def pad(array: Tracer, pad_width: Any, mode: Any = "constant", **options: Any) -> Tracer:
    if not isinstance(mode, str) or mode not in _MODES:
        raise unsupported(f"numpy.pad with mode={mode!r}", f"use one of {', '.join(_MODES)}")
    values = _pairs(options.pop("constant_values", 0) if mode == "constant" else 0, array.ndim)
    if options and options != {"reflect_type": "even"}:
        raise unsupported(f"numpy.pad with mode={mode!r} and {', '.join(options)}")
    if isinstance(pad_width, dict):
        named = {normalize_axis_index(axis, array.ndim): own for axis, own in pad_width.items()}
        pad_width = [_pairs(named.get(axis, 0), 1)[0] for axis in range(array.ndim)]
    for axis, widths in enumerate(_pairs(pad_width, array.ndim)):
        before, after = map(as_integer, widths)
        if before < 0 or after < 0:
            raise InvalidArgumentsError(f"pad: the widths {pad_width} must not be negative")
        if before or after:
            array = _padded(array, axis, before, after, mode, values[axis])
    return copy(array)


def padded_or_cropped(x: Tracer, widths: Sequence[Sequence[int]], mode: str, fill: Any) -> Tracer:
    """`pad` with a pair of widths for each axis, of which a negative one crops."""
    negative = {axis: own for axis, own in enumerate(widths) if min(own) < 0}
    parts = {axis: slice(max(-a, 0), min(b, 0) or None) for axis, (a, b) in negative.items()}
    added = [(max(before, 0), max(after, 0)) for before, after in widths] or 0
    if mode in ("reflect", "edge"):  # As in PyTorch, these may reach what the other end crops.
        return sliced(pad(x, added, mode), parts)
    options = {"constant_values": fill} if mode == "constant" else {}
    return pad(sliced(x, parts), added, mode, **options)


def _padded(x: Tracer, axis: int, before: int, after: int, mode: Any, values: Any) -> Tracer:
    size = x.shape[axis]
    if mode != "constant" and size == 0:
        raise InvalidArgumentsError(f"pad: mode={mode!r} cannot extend axis {axis}, which is empty")
    if mode in ("constant", "edge"):
        ends = [between(x, axis, 0, 1), between(x, axis, -1, None)]
        if mode == "constant":
            ends = [x.trace.lifted(value).astype(x.dtype) for value in values]
        first, last = (
            broadcast_to(end, with_size(x.shape, axis, width))
            for end, width in zip(ends, (before, after), strict=True)
        )
    elif before >= size or after >= size:  # The padding goes round the axis more than once.
        return take(x, np.pad(np.arange(int(size)), (int(before), int(after)), mode), axis)
    elif mode == "wrap":
        first, last = between(x, axis, size - before, size), between(x, axis, 0, after)
    else:
        skip = 1 if mode == "reflect" else 0
        first = flip(between(x, axis, skip, skip + before), axis)
        last = flip(between(x, axis, size - skip - after, size - skip), axis)
    return concatenate([first, x, last], axis)


def _pairs(given: Any, rank: int) -> list[Sequence[Any]]:
    """Broadcasts to (rank, 2) without NumPy, which would need the values of sizes and tracers."""

    def repeated(items: Any, count: int) -> list[Any]:
        own = list(items) if _has_items(items) else [items]
        if len(own) not in (1, count):
            raise InvalidArgumentsError(
                f"pad: {given} does not give a pair for each of {rank} axes"
            )
        return own if len(own) == count else own * count

    is_nested = _has_items(given) and any(map(_has_items, given))
    return [repeated(row, 2) for row in repeated(given if is_nested else [given], rank)]


def _has_items(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


@implements(np.tile)
def tile(A: Tracer, reps: Any) -> Tracer:
    counts = as_shape(reps)
    x = with_rank(A, len(counts))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, axis, axis, count)
    return copy(x)


@implements(np.repeat, "repeat")
def repeat(a: Tracer, repeats: Any, axis: int | None = None) -> Tracer:
    x = ravel(a) if axis is None else with_rank(a, 1)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if type(repeats) is Tracer:
        raise unsupported("numpy.repeat with traced counts, on which its shape would depend,")
    if _has_items(repeats):
        return take(x, np.repeat(np.arange(int(x.shape[axis])), repeats), axis)
    return copy(_repeated(x, axis, axis + 1, as_integer(repeats)))


def _repeated(x: Tracer, axis: int, new_axis: int, count: int) -> Tracer:
    """Broadcasts along a new axis, and merges that into its neighbour."""
    if count < 0:
        raise InvalidArgumentsError(f"an array cannot be repeated {count} times")
    wider = expand_dims(x, new_axis)
    copies = broadcast_to(wider, with_size(wider.shape, new_axis, count))
    return reshape(copies, with_size(x.shape, axis, x.shape[axis] * count))


@implements(np.roll)
def roll(a: Tracer, shift: Any, axis: Any = None) -> Tracer:
    if axis is None:
        return copy(reshape(roll(ravel(a), shift, 0), a.shape))
    shifts, axes = as_shape(shift), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidArgumentsError(f"roll: shift {shift} and axis {axis} do not pair up")
    for number in range(max(len(shifts), len(axes))):
        own, step = axes[number % len(axes)], shifts[number % len(shifts)]
        size = a.shape[own]
        # A slice takes a short shift as it is, and so needs no remainder by a symbolic size.
        cut = -step if abs(step) <= size else -step % max(size, 1)
        a = concatenate([between(a, own, cut, None), between(a, own, 0, cut)], own)
    return a


@implements(np.tril)
def tril(m: Tracer, k: Any = 0) -> Any:
    return np.where(_diagonals(m) <= k, m, np.zeros((), m.dtype))


@implements(np.triu)
def triu(m: Tracer, k: Any = 0) -> Any:
    return np.where(_diagonals(m) >= k, m, np.zeros((), m.dtype))


def _diagonals(m: Tracer) -> Any:
    """The number of the diagonal that each element is on. A vector counts as a square's rows."""
    if m.ndim == 0:
        raise InvalidArgumentsError("a triangle needs an array with at least one axis")
    rows, columns = (counting(m.trace, size).astype(np.int32) for size in (m.shape * 2)[-2:])
    return columns - expand_dims(rows, 1)
