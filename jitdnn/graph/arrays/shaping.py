"""Reshaping, transposing and broadcasting."""

from collections.abc import Sequence
from math import prod
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer, implements
from jitdnn.operators.views import Alias, Broadcast, Reshape, Transpose, Viewing


def viewed(x: Tracer, operator: Viewing) -> Tracer:
    view = x.trace.apply(operator, {"src": x})["dst"]
    return view if isinstance(operator, Alias) else view.as_view_of(x)


def as_shape(shape: Any) -> Ints:
    """From a size or a sequence of them. Symbolic ones stay so."""
    sizes = shape if isinstance(shape, Sequence) or getattr(shape, "ndim", 0) > 0 else [shape]
    return tuple(size if is_size(size) else index(size) for size in sizes)


@implements(np.reshape)
def reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    if order != "C":
        raise unsupported(f"reshape with order={order!r}")
    sizes = wanted = as_shape(shape)
    known = [size for size in wanted if size >= 0]
    if len(known) == len(wanted) - 1 and prod(known) != 0:
        sizes = tuple(size if size >= 0 else a.size // prod(known) for size in wanted)
    if any(size < 0 for size in sizes) or prod(sizes) != a.size:
        raise InvalidArgumentsError(f"cannot reshape an array of shape {a.shape} into {wanted}")
    return viewed(a, Reshape(sizes))


@implements("reshape")
def _reshape_method(a: Tracer, *shape: Any, order: str = "C") -> Tracer:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@implements(np.transpose)
def transpose(a: Tracer, axes: Sequence[int] | None = None) -> Tracer:
    order = normalize_axis_tuple(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    if len(order) != a.ndim:
        raise InvalidArgumentsError(f"transpose: axes {axes} do not suit the shape {a.shape}")
    return viewed(a, Transpose(order))


@implements("transpose")
def _transpose_method(a: Tracer, *axes: Any) -> Tracer:
    is_one_sequence = len(axes) == 1 and not isinstance(axes[0], int)
    return transpose(a, axes[0] if is_one_sequence else axes or None)


@implements(np.swapaxes, "swapaxes")
def swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def with_rank(x: Tracer, rank: int) -> Tracer:
    """With leading dims of 1."""
    return x if x.ndim >= rank else reshape(x, (1,) * (rank - x.ndim) + x.shape)


@implements(np.broadcast_to)
def broadcast_to(array: Tracer, shape: Any) -> Tracer:
    sizes = as_shape(shape)
    x = with_rank(array, len(sizes))
    if any(size < 0 for size in sizes) or broadcast_dims(x.shape, sizes) != sizes:
        raise InvalidArgumentsError(f"cannot broadcast the shape {array.shape} to {sizes}")
    return x if x.shape == sizes else viewed(x, Broadcast(sizes))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Tracer, dtype: Any = None, *, shape: Any = None) -> Tracer:
    zero = a.trace.lifted(np.zeros((), a.dtype if dtype is None else dtype))
    return copy(broadcast_to(zero, a.shape if shape is None else shape))


@implements(np.moveaxis)
def moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    moved = normalize_axis_tuple(source, a.ndim, "source")
    places = normalize_axis_tuple(destination, a.ndim, "destination")
    if len(moved) != len(places):
        raise InvalidArgumentsError("moveaxis: source and destination must have equal lengths")
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@implements(np.expand_dims)
def expand_dims(a: Tracer, axis: Any) -> Tracer:
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, sizes = normalize_axis_tuple(axis, rank), iter(a.shape)
    return reshape(a, [1 if dim in new else next(sizes) for dim in range(rank)])


@implements(np.squeeze, "squeeze")
def squeeze(a: Tracer, axis: Any = None) -> Tracer:
    if axis is None:
        return reshape(a, [size for size in a.shape if size != 1])
    dropped = normalize_axis_tuple(axis, a.ndim)
    if any(a.shape[dim] != 1 for dim in dropped):
        raise InvalidArgumentsError(f"squeeze: axis {axis} of the shape {a.shape} is not of size 1")
    return reshape(a, [size for dim, size in enumerate(a.shape) if dim not in dropped])


@implements(np.ravel, "ravel")
def ravel(a: Tracer, order: str = "C") -> Tracer:
    return reshape(a, a.size, order)


@implements("flatten")
def flatten(a: Tracer, order: str = "C") -> Tracer:
    return copy(ravel(a, order))


@implements(np.copy)
def copy(a: Tracer, order: str = "K") -> Tracer:
    """It costs nothing. As a value of its own, it can be updated, or returned in another order."""
    own = viewed(a, Alias())
    if order in ("C", "F"):
        own.value.order = tuple(range(a.ndim))[:: 1 if order == "C" else -1]
    return own


@implements("copy")
def _copy_method(a: Tracer, order: str = "C") -> Tracer:
    return copy(a, order)


def with_size(shape: Ints, axis: int, size: int) -> Ints:
    return *shape[:axis], size, *shape[axis + 1 :]
