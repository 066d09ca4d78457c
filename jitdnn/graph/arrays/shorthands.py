"""NumPy's functions that stand for a line or two of its others."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.computing import promoted, refuse
from jitdnn.graph.arrays.joining import concatenate
from jitdnn.graph.arrays.shaping import broadcast_to, reshape, with_rank, with_size
from jitdnn.graph.arrays.slicing import between, flip
from jitdnn.graph.arrays.ufuncs import UFUNCS
from jitdnn.graph.tracer import Tracer, all_lifted, implements, trace_of


def _with_depth(x: Tracer) -> Tracer:
    return x if x.ndim > 2 else reshape(x, (*with_rank(x, 2).shape, 1))


def _at_least(widen: Callable[[Tracer], Tracer], *arrays: Any) -> Any:
    found = tuple(map(widen, all_lifted(*arrays)))
    return found if len(found) > 1 else found[0]


implements(np.atleast_1d)(partial(_at_least, partial(with_rank, rank=1)))
implements(np.atleast_2d)(partial(_at_least, partial(with_rank, rank=2)))
implements(np.atleast_3d)(partial(_at_least, _with_depth))
implements(np.flipud)(partial(flip, axis=0))
implements(np.fliplr)(partial(flip, axis=1))


@implements(np.column_stack)
def column_stack(tup: Iterable[Any]) -> Tracer:
    return concatenate([x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in all_lifted(*tup)], 1)


@implements(np.dstack)
def dstack(tup: Iterable[Any]) -> Tracer:
    return concatenate(map(_with_depth, all_lifted(*tup)), 2)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Tracer:
    return concatenate([arr, values], axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentsError(f"meshgrid: indexing is {indexing!r}, but must be xy or ij")
    lines, axes = all_lifted(*xi), list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    ones, shape = (1,) * len(xi), [lines[axis].size for axis in axes]
    grids = [reshape(x, with_size(ones, n, x.size)) for x, n in zip(lines, axes, strict=True)]
    if not sparse:
        grids = [broadcast_to(grid, shape) for grid in grids]
    return tuple(grid.copy() if copy else grid for grid in grids)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if index(n) < 0:
        raise InvalidArgumentsError(f"diff: the order is {n}, but must not be negative")
    if n == 0:
        return a
    pieces = all_lifted(*(each for each in (prepend, a, append) if each is not None))
    x: Any = pieces[0].trace.lifted(a)
    axis = normalize_axis_index(axis, x.ndim)
    edge = with_size(x.shape, axis, 1)
    x = concatenate([each if each.ndim else broadcast_to(each, edge) for each in pieces], axis)
    subtract = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n):
        x = subtract(between(x, axis, 1, None), between(x, axis, 0, -1))
    return x


@implements(np.ptp)
def ptp(a: Tracer, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    refuse("numpy.ptp", {"out": out})
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise InvalidArgumentsError(
            f"select has {len(condlist)} conditions, but {len(choicelist)} choices"
        )
    trace, dtype = trace_of(*condlist, *choicelist, default), promoted(*choicelist, default)
    result: Any = trace.lifted(default).astype(dtype)
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        if trace.lifted(condition).dtype != bool:
            raise TypeError("select: each condition must be boolean")
        result = np.where(condition, trace.lifted(choice).astype(dtype), result)
    return result


def _outer(ufunc: np.ufunc, a: Any, b: Any, **keywords: Any) -> Any:
    a, b = all_lifted(a, b)
    # Here NumPy takes a Python number as an array, with a type of its own.
    return ufunc(reshape(a, a.shape + (1,) * b.ndim), reshape(b, b.shape), **keywords)


for _ufunc in UFUNCS:
    if _ufunc.nin == 2:
        implements(_ufunc.outer)(partial(_outer, _ufunc))


@implements(np.kron)
def kron(a: Any, b: Any) -> Tracer:
    a, b = all_lifted(a, b)
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    blocks: Any = reshape(a, [n for size in a.shape for n in (size, 1)])
    blocks = blocks * reshape(b, [n for size in b.shape for n in (1, size)])
    return reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = all_lifted(a, b)
    a, b = np.moveaxis(a, axisa, -1), np.moveaxis(b, axisb, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise InvalidArgumentsError(
            f"cross needs vectors of 3 elements, but they have {a.shape[-1]} and {b.shape[-1]}"
        )
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axisc)
