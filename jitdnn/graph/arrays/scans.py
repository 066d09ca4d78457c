"""`cumsum`, `argmax` and `argmin`."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn.codegen.conversion import arithmetic_type
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.computing import refuse
from jitdnn.graph.arrays.shaping import ravel, reshape, squeeze, with_rank
from jitdnn.graph.tracer import Tracer, implements
from jitdnn.operators.scans import ArgExtreme, CumulativeSum

# For each type that a long axis may have too many positions for: how many it holds, and a wider.
_WIDER = {data_type.f32: (2**24, data_type.f64), data_type.s32: (2**31 - 1, data_type.s64)}


@implements(np.cumsum, "cumsum")
def cumsum(a: Tracer, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tracer:
    refuse("numpy.cumsum", {"out": out})
    x, axis = _along(a, axis)
    terms = x.astype(np.zeros(0, a.dtype).cumsum(dtype=dtype).dtype, copy=False)
    return a.trace.apply(CumulativeSum(axis), {"src": terms})["dst"]


@implements(np.argmax, "argmax")
def argmax(
    a: Tracer, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tracer:
    return _position("argmax", a, axis, out, keepdims)


@implements(np.argmin, "argmin")
def argmin(
    a: Tracer, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tracer:
    return _position("argmin", a, axis, out, keepdims)


def _position(name: str, a: Tracer, axis: int | None, out: Any, keepdims: bool) -> Tracer:
    refuse(f"numpy.{name}", {"out": out})
    x, dim = _along(a, axis)
    if x.shape[dim] == 0:
        raise InvalidArgumentsError(f"{name}: the shape {a.shape} is empty along that axis")
    if x.dtype == np.uint64:  # Kernels compare integers as signed.
        x = (x ^ 2**63).astype(np.int64)
    arithmetic = arithmetic_type(data_type_of(x.dtype))
    if arithmetic in _WIDER and x.shape[dim] > _WIDER[arithmetic][0]:
        arithmetic = _WIDER[arithmetic][1]
    operator = ArgExtreme(dim, name == "argmax", arithmetic)
    found: Tracer = x.trace.apply(operator, {"src": x})["dst"].astype(np.int64, copy=False)
    if not keepdims:
        return squeeze(found, dim)
    return found if x.ndim == a.ndim else reshape(found, (1,) * a.ndim)


def _along(a: Tracer, axis: int | None) -> tuple[Tracer, int]:
    x = ravel(a) if axis is None else with_rank(a, 1)
    return x, normalize_axis_index(axis or 0, x.ndim)
