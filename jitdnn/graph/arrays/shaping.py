"""Reshaping, transposing and broadcasting."""

from collections.abc import Sequence
from math import prod
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer, implements, unsupported
from jitdnn.operators.views import Broadcast, Reshape, Transpose, Viewing


def viewed(x: Tracer, operator: Viewing) -> Tracer:
    return x.trace.apply(operator, {"src": x})["dst"]


def as_shape(shape: Any) -> Ints:
    """From a size or a sequence of them. Symbolic ones stay so."""
    sizes = shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]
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


@implements(np.zeros_like)
def zeros_like(a: Tracer, dtype: Any = None) -> Tracer:
    return broadcast_to(a.trace.lifted(np.zeros((), dtype or a.dtype)), a.shape)
