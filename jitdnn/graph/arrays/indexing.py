"""`x[key]`, and the functions that take such a key."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.graph.arrays.computing import refuse
from jitdnn.graph.arrays.creation import counting
from jitdnn.graph.arrays.lookups import as_indices, gather, gathered_shape, scatter
from jitdnn.graph.arrays.shaping import (
    broadcast_to,
    copy,
    moveaxis,
    ravel,
    reshape,
    with_rank,
    with_size,
)
from jitdnn.graph.arrays.slicing import Positions, as_integer, sliced
from jitdnn.graph.arrays.updates import check_updatable, update
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer, implements
from jitdnn.operators.compute import broadcast_shape


class _Key:
    """A key with a part for each axis of `x`, which has an axis of 1 for each None.

    A part is a slice, a position, or a traced array of positions. As in NumPy, the arrays broadcast
    together, and their axes replace all those that have an array or a position.
    """

    def __init__(self, x: Tracer, key: Any) -> None:
        given = list(key) if isinstance(key, tuple) else [key]
        self.parts: list[Any] = []
        shape, axis = [], 0
        for part in _expanded(x, [*map(_as_part, given)]):
            size = 1 if part is None else x.shape[axis]
            shape.append(size)
            self.parts.append(_checked(x, part, axis, size))
            axis += part is not None
        self.x = reshape(x, shape) if len(shape) > x.ndim else x
        self.arrays = {n: part for n, part in enumerate(self.parts) if type(part) is Tracer}
        # Whether the arrays' axes come first in the result, since something lies between them.
        places = [n for n, part in enumerate(given) if not _keeps_axes(part)]
        self.is_apart = bool(self.arrays) and places[-1] - places[0] >= len(places)
        self.first = min(self.arrays, default=0)
        self.common = _common_shape([*self.arrays.values()])
        # An operator needs a place for the arrays' axes: that of the first, and so many new ones.
        self.extra = max(len(self.common) - 1, 0)

    def slices(self) -> dict[int, slice]:
        return {
            axis: part if isinstance(part, slice) else slice(part, part + 1)
            for axis, part in enumerate(self.parts)
            if axis not in self.arrays
        }

    def widened(self, x: Tracer) -> Tracer:
        """With the extra axes."""
        after = self.first + 1
        return reshape(x, (*x.shape[:after], *(1,) * self.extra, *x.shape[after:]))

    def place_of(self, axis: int) -> int:
        return axis + self.extra if axis > self.first else axis

    def indices(self) -> dict[int, Tracer]:
        """The arrays, for the `widened` table."""
        after = (1,) * (self.x.ndim - self.first - 1)
        return {
            self.place_of(axis): with_rank(
                reshape(array, with_rank(array, self.extra + 1).shape + after),
                self.x.ndim + self.extra,
            )
            for axis, array in self.arrays.items()
        }

    def result_shape(self, sizes: Ints) -> tuple[Ints, range]:
        """From the sizes after slicing, with the arrays' axes still in place; and those axes."""
        kept = [axis for axis, part in enumerate(self.parts) if isinstance(part, slice)]
        before = [sizes[axis] for axis in kept if axis < self.first]
        after = [sizes[axis] for axis in kept[len(before) :]]
        return (*before, *self.common, *after), range(len(before), len(before) + len(self.common))


@implements("__getitem__")
def getitem(x: Tracer, key: Any) -> Tracer:
    own = _Key(x, key)
    x = sliced(own.x, own.slices())
    shape, axes = own.result_shape(x.shape)
    result = reshape(gather(own.widened(x), own.indices()) if own.arrays else x, shape)
    if not shape and not any(part is ... for part in (key if isinstance(key, tuple) else [key])):
        return copy(result)  # NumPy gives a scalar, which later updates leave alone.
    return moveaxis(result, axes, range(len(axes))) if own.is_apart else result


@implements(np.take, "take")
def take(
    a: Tracer, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Tracer:
    refuse("numpy.take", {"out": out})
    table = ravel(a) if axis is None else a
    axis = normalize_axis_index(axis or 0, table.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgumentsError(f"take: mode is {mode!r}, but must be raise, wrap or clip")
    if type(indices) is not Tracer:
        indices = np.asarray(indices, None if np.size(indices) else np.int64)
    if indices.dtype.kind in "biu":
        indices = indices.astype(np.int64, copy=False)
    if mode != "raise" and (length := table.shape[axis]) != 0:
        indices = indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)
    return getitem(table, (*[slice(None)] * axis, indices))


@implements("__setitem__")
def setitem(a: Tracer, key: Any, value: Any) -> None:
    check_updatable("assigning to elements", a)
    if type(value) is not Tracer and not is_size(value):
        value = np.asarray(value, a.dtype)
    terms = a.trace.lifted(value).astype(a.dtype, copy=False)
    while terms.shape[:1] == (1,):  # NumPy takes more of these than the target has axes.
        terms = reshape(terms, terms.shape[1:])
    if type(key) is Tracer and key.dtype == bool:
        update(a, _where_masked(a, key, terms))
    else:
        update(a, updated(a.copy(), key, terms, "set").copy())


def _where_masked(a: Tracer, mask: Tracer, terms: Tracer) -> Any:
    if mask.shape != (sizes := a.shape[: mask.ndim]):
        raise IndexError(f"a mask of shape {mask.shape} does not suit axes of sizes {sizes}")
    rest = a.shape[mask.ndim :]
    if terms.ndim > len(rest):
        raise unsupported(
            "assigning a value for each element that a traced mask picks", "use np.where to choose"
        )
    return np.where(reshape(mask, sizes + (1,) * len(rest)), broadcast_to(terms, rest), a)


@implements(np.add.at)
def add_at(a: Any, key: Any, b: Any) -> None:
    check_updatable("numpy.add.at", a)
    update(a, updated(a.copy(), key, b, "add").copy())


def updated(a: Tracer, key: Any, b: Any, method: str) -> Tracer:
    """A new array, in which `b` was set at `a[key]` or joined to it, by a method of `Scatter`."""
    trace, own = a.trace, _Key(a, key)
    indices, sizes = own.indices(), list(own.x.shape)
    table = own.widened(own.x)
    for axis, part in own.slices().items():
        start, sizes[axis], step = Positions.of(part, sizes[axis])
        if step != 1 or sizes[axis] != own.x.shape[axis]:
            place = own.place_of(axis)
            along = with_size((1,) * table.ndim, place, sizes[axis])
            indices[place] = reshape(counting(trace, sizes[axis], start, step), along)
    shape, axes = own.result_shape(tuple(sizes))
    terms = trace.lifted(b)
    if is_float(terms.dtype) and not is_float(a.dtype):
        raise unsupported(f"numpy.add.at of {terms.dtype} to {a.dtype}", "use astype on one")
    if own.is_apart:
        rest = [size for dim, size in enumerate(shape) if dim not in axes]
        terms = moveaxis(broadcast_to(terms, (*own.common, *rest)), range(len(axes)), axes)
    terms = reshape(broadcast_to(terms, shape), gathered_shape(table, indices))
    if indices:
        return reshape(scatter(table, indices, terms, method), a.shape)
    terms = terms.astype(a.dtype)
    return reshape(terms if method == "set" else getattr(np, method)(table, terms), a.shape)


def _keeps_axes(part: Any) -> bool:
    return part is None or part is ... or isinstance(part, slice)


def _as_part(part: Any) -> Any:
    """What is no slice, None or ellipsis becomes an integer or an array."""
    if _keeps_axes(part) or (isinstance(part, int | np.integer) and type(part) is not bool):
        return part
    if type(part) is not Tracer:
        part = np.asarray(part, None if np.size(part) or hasattr(part, "dtype") else np.int64)
    if part.dtype == bool and (type(part) is Tracer or not part.ndim):
        raise unsupported(
            "indexing with a single or traced boolean, on which a shape would depend,",
            "use np.where to choose",
        )
    return part


def _expanded(x: Tracer, parts: list[Any]) -> Iterator[Any]:
    """With slices for the ellipsis, and positions for each mask."""
    count = sum(
        part.ndim if _is_mask(part) else part is not None and part is not ... for part in parts
    )
    if count > x.ndim:
        raise IndexError(f"too many indices: the array has {x.ndim} axes, but {count} are indexed")
    ellipses = sum(part is ... for part in parts)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    axis = 0
    whole: list[Any] = parts if ellipses else [*parts, ...]
    for part in whole:
        own = [slice(None)] * (x.ndim - count) if part is ... else [part]
        if _is_mask(part):
            if part.shape != (sizes := x.shape[axis : axis + part.ndim]):
                raise IndexError(
                    f"a mask of shape {part.shape} does not suit axes of sizes {sizes}"
                )
            own = [*part.nonzero()]
        yield from own
        axis += len(own) if part is not None else 0


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _checked(x: Tracer, part: Any, axis: int, size: int) -> Any:
    if part is None or isinstance(part, slice):
        return slice(None) if part is None else part
    if isinstance(part, Tracer | np.ndarray):
        return as_indices(x.trace, part, axis, size)
    if not -size <= (position := as_integer(part)) < size:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return position + size if position < 0 else position


def _common_shape(arrays: Sequence[Tracer]) -> Ints:
    rank = max((array.ndim for array in arrays), default=0)
    shapes = [(1,) * (rank - array.ndim) + array.shape for array in arrays]
    try:
        return broadcast_shape([(1,) * rank, *shapes])
    except InvalidArgumentsError:
        listed = ", ".join(str(array.shape) for array in arrays)
        raise IndexError(f"indices of the shapes {listed} do not broadcast together") from None
