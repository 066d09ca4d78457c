"""Elementwise arithmetic, with NumPy's types and broadcasting. Each call is one equation."""

import math
from functools import partial
from typing import Any

import numpy as np

from jitdnn.core import traced_math
from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.tracing import Traced, apply
from jitdnn.graph.arrays.computing import compute, literal, promoted, refuse, stand_in, type_of
from jitdnn.graph.arrays.shaping import broadcast_to, viewed
from jitdnn.graph.arrays.ufuncs import COMPARISONS, UFUNCS, Function, formula_of
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer, implements, trace_of
from jitdnn.operators.eager import DType
from jitdnn.operators.views import Alias

# Up to this exponent, a power is quicker as a product and about as accurate.
_MOST_FACTORS = 8


@implements(np.astype, "astype")
def astype(
    x: Tracer, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True, **more: Any
) -> Tracer:
    refuse("astype", {**more, "order": None if order == "K" else order})
    dtype = np.dtype(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast {x.dtype} to {dtype} by the rule {casting!r}")
    if x.dtype == dtype:
        return viewed(x, Alias()) if copy or x.is_weak else x
    if dtype == np.bool_:
        return compute("astype", lambda a: a != 0, x, dtype=bool, operand_type=x.dtype)
    if x.dtype == np.float64 and dtype == np.float16:  # By way of f32, it would round twice.
        return compute("astype", lambda a: a, x, dtype=dtype, operand_type=x.dtype)
    return compute("astype", lambda a: a, x, dtype=dtype)


def elementwise(ufunc: np.ufunc, *operands: Any, dtype: Any = None, **more: Any) -> Tracer:
    """A call of any ufunc."""
    refuse(f"numpy.{ufunc.__name__}", more)
    types = [type_of(each) for each in operands]
    if ufunc in COMPARISONS and all(np.dtype(each).kind in "iub" for each in types):
        return _compared_as_integers(ufunc, *operands)
    signature = *(None for _ in operands), None if dtype is None else np.dtype(dtype)
    common, *_, result = ufunc.resolve_dtypes((*types, None), signature=signature)
    function = formula_of(ufunc, common)
    if ufunc is np.power:
        function = _constant_power(operands[0], operands[1], common) or function
    if common == np.bool_:
        operands = tuple(map(_as_condition, operands))
    return compute(ufunc.__name__, function, *operands, dtype=result, operand_type=common)


for _ufunc in UFUNCS:
    implements(_ufunc)(partial(elementwise, _ufunc))


def _compared_as_integers(ufunc: np.ufunc, a: Any, b: Any) -> Tracer:
    """Exactly, though no one type may hold both."""
    types = [_holding(a, b), _holding(b, a)]
    common = np.result_type(*types)
    if not is_float(common):
        function = formula_of(ufunc, common)
        return compute(ufunc.__name__, function, a, b, dtype=bool, operand_type=common)
    if any(map(is_float, types)):
        a, b = (math.copysign(math.inf, x) if type(x) is int else x for x in (a, b))
        return elementwise(ufunc, a, b)
    compare, is_first_unsigned = COMPARISONS[ufunc], types[0] == np.uint64

    def mixed(x: Traced, y: Traced) -> Traced:
        """A negative s64 is below any u64, and a u64 whose bits are negative above any s64."""
        return traced_math.where((x < 0) | (y < 0), compare(is_first_unsigned, 0.5), compare(x, y))

    a, b = (np.array(x, own) if type(x) is int else x for x, own in zip((a, b), types, strict=True))
    return compute(ufunc.__name__, mixed, a, b, dtype=bool, operand_type=np.int64)


def _holding(operand: Any, other: Any) -> DType:
    """Its own type. A Python integer takes the other's if it fits, and is a float if none does."""
    if type(operand) is not int:
        own: DType = np.dtype(type_of(operand))
        return own
    for dtype in map(np.dtype, (type_of(other), np.int64, np.uint64)):
        if dtype != np.bool_ and np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max:
            return dtype
    return np.dtype(np.float64)


def _constant_power(base: Any, exponent: Any, dtype: DType) -> Function | None:
    """A quicker formula for the usual exponents, if this is one."""
    if type(exponent) is int and exponent > _MOST_FACTORS:
        return None
    number = literal(trace_of(base, exponent).lifted(exponent), np.dtype(np.float64))
    if number is None:
        return None
    if number < 0 and not is_float(dtype):
        raise InvalidArgumentsError("integers to negative integer powers are not allowed")
    if number == -0.5:
        return lambda x, _: traced_math.where(x == -math.inf, 0, 1 / traced_math.sqrt(x + 0))
    if number == 0.5 or number in (-1, *range(1, _MOST_FACTORS + 1)):
        return lambda x, _: x**number
    return None


def _as_condition(x: Any) -> Any:
    return astype(x, bool) if type(x) is Tracer else np.asarray(x, bool)


@implements(np.divmod)
def divmod_(a: Any, b: Any, **more: Any) -> tuple[Tracer, Tracer]:
    return elementwise(np.floor_divide, a, b, **more), elementwise(np.remainder, a, b, **more)


@implements(np.where)
def where(condition: Any, *choices: Any) -> Tracer:
    if len(choices) != 2:
        raise unsupported("numpy.where without two choices", "its shape would depend on the values")
    trace, dtype = trace_of(condition, *choices), promoted(*choices)
    mask = trace.lifted(_as_condition(condition))
    return compute("where", traced_math.where, mask, *choices, dtype=dtype)


@implements(np.clip, "clip")
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, **more: Any
) -> Tracer:
    refuse("numpy.clip", more)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if (own := np.dtype(type_of(a))).kind in "iu":  # A bound may lie beyond the type's range.
        low = None if type(low) is int and low < np.iinfo(own).min else low
        high = None if type(high) is int and high > np.iinfo(own).max else high
    bounds = {f: bound for f, bound in ((np.maximum, low), (np.minimum, high)) if bound is not None}
    dtype = promoted(a, *bounds.values())

    def clipped(x: Traced, *limits: Traced) -> Traced:
        for ufunc, limit in zip(bounds, limits, strict=True):
            x = formula_of(ufunc, dtype)(x, limit)
        return x

    return compute("clip", clipped, a, *bounds.values(), dtype=dtype)


@implements(np.round, np.around, "round")
def round_(a: Tracer, decimals: int = 0, **more: Any) -> Tracer:
    refuse("numpy.round", more)
    if not is_float(a.dtype):
        if decimals < 0:
            raise unsupported("rounding integers to negative decimals")
        return a
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return elementwise(np.rint, a)
    if decimals > 0:
        return compute("round", lambda x: apply("rint", x * scale) / scale, a, dtype=a.dtype)
    return compute("round", lambda x: apply("rint", x / scale) * scale, a, dtype=a.dtype)


@implements(np.nan_to_num)
def nan_to_num(
    x: Tracer, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    if not copy:
        raise unsupported("numpy.nan_to_num in place", "use its result instead")
    if not is_float(x.dtype):
        return x
    largest = float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf

    def replaced(a: Traced, for_nan: Traced, high: Traced, low: Traced) -> Traced:
        finite = traced_math.where(a == math.inf, high, traced_math.where(a == -math.inf, low, a))
        return traced_math.where(a == a, finite, for_nan)

    return compute("nan_to_num", replaced, x, nan, *ends, dtype=x.dtype)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tracer:
    def is_close(x: Traced, y: Traced, relative: Traced, absolute: Traced) -> Traced:
        near = ((abs(x - y) <= absolute + relative * abs(y)) & (abs(y) < math.inf)) | (x == y)
        return near | ((x != x) & (y != y)) if equal_nan else near

    dtype = promoted(a, b, 1.0)
    return compute("isclose", is_close, a, b, rtol, atol, dtype=bool, operand_type=dtype)


@implements(np.full_like)
def full_like(
    a: Tracer, fill_value: Any, dtype: Any = None, *, shape: Any = None, **more: Any
) -> Any:
    refuse("numpy.full_like", more)
    dtype = a.dtype if dtype is None else dtype
    if type(fill_value) is Tracer or is_size(fill_value):
        value = astype(a.trace.lifted(fill_value), dtype)
    else:
        value = a.trace.lifted(np.full(np.shape(fill_value), fill_value, dtype))
    return broadcast_to(value, a.shape if shape is None else shape).copy()


@implements(np.ones_like)
def ones_like(a: Tracer, dtype: Any = None, **more: Any) -> Any:
    return full_like(a, 1, dtype, **more)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    return np.result_type(*map(stand_in, arrays_and_dtypes))


@implements(np.shape)
def _shape(a: Tracer) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def _ndim(a: Tracer) -> int:
    return a.ndim


@implements(np.size)
def _size(a: Tracer, axis: int | None = None) -> int:
    return a.size if axis is None else a.shape[axis]
