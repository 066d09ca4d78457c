"""Diagonals: taking them, summing them, and making or filling a matrix's."""

from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.computing import refuse
from jitdnn.graph.arrays.creation import counting
from jitdnn.graph.arrays.lookups import gather
from jitdnn.graph.arrays.shaping import moveaxis, reshape, with_rank
from jitdnn.graph.arrays.updates import check_updatable
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, implements


@implements(np.diagonal, "diagonal")
def diagonal(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    if a.ndim < 2:
        raise InvalidArgumentsError(f"a diagonal needs two axes, but the shape is {a.shape}")
    matrices = moveaxis(a, normalize_axis_tuple((axis1, axis2), a.ndim), (-2, -1))
    *batch, rows, columns = matrices.shape
    top, left = max(-index(offset), 0), max(index(offset), 0)
    length = max(min(rows - top, columns - left), 0)
    places = counting(a.trace, length) * (columns + 1) + (top * columns + left)
    flat = reshape(matrices, (*batch, rows * columns))
    found = gather(flat, {len(batch): with_rank(places, flat.ndim)}) if length else flat[..., :0]
    return found.as_view_of(a)


@implements(np.trace)
def trace(
    a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Any:
    refuse("numpy.trace", {"out": out})
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.diag)
def diag(v: Tracer, k: int = 0) -> Any:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise InvalidArgumentsError(f"diag needs one axis or two, but the shape is {v.shape}")
    row: Any = np.pad(v, (max(index(k), 0), max(-index(k), 0)))
    places = counting(v.trace, row.shape[0])
    return np.where(places[:, None] + k == places, row, np.zeros((), v.dtype))


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    check_updatable("numpy.fill_diagonal", a)
    if wrap:
        raise unsupported("numpy.fill_diagonal with wrap")
    if a.ndim < 2 or (a.ndim > 2 and any(size != a.shape[0] for size in a.shape)):
        raise InvalidArgumentsError(
            f"fill_diagonal needs a matrix, or more axes of one size, but the shape is {a.shape}"
        )
    places, values = counting(a.trace, min(a.shape)), a.trace.lifted(val).ravel()
    if values.size:  # NumPy repeats them as often as it takes.
        a[(places,) * a.ndim] = values if values.size == 1 else values[places % values.size]
