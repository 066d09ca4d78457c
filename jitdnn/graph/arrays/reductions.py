"""Sums, means, extremes, products and norms along any axes.

Each is one equation that leaves dims of 1, and a reshape unless those are kept.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.traced_math import exp, log, sqrt, where
from jitdnn.core.tracing import Traced, apply
from jitdnn.graph.arrays.arithmetic import astype, full_like
from jitdnn.graph.arrays.computing import compute, refuse
from jitdnn.graph.arrays.shaping import reshape, with_rank
from jitdnn.graph.arrays.ufuncs import in_signed_order
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, implements, trace_of
from jitdnn.operators.eager import DType
from jitdnn.operators.layouts import any_axes

_FOLDS: dict[np.ufunc, Callable[..., Traced]] = {
    np.add: along.sum,
    np.multiply: along.product,
    np.maximum: along.maximum,
    np.minimum: along.minimum,
}
_FOLDS_OF_BOOLEANS: dict[np.ufunc, np.ufunc] = {np.add: np.maximum, np.multiply: np.minimum}


class Axes:
    """Those of an array that a call reduces."""

    def __init__(self, x: Tracer, axis: Any, keepdims: bool) -> None:
        self._x, self._keepdims = x, keepdims
        if x.ndim == 0 and axis in (0, -1):
            axis = None
        self._dims = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        self._names = [any_axes(x.ndim)[dim] for dim in self._dims if x.shape[dim] != 1]
        self.count = math.prod(x.shape[dim] for dim in self._dims)

    def fold(self, ufunc: np.ufunc, element: Traced) -> Traced:
        return _FOLDS[ufunc](element, self._names) if self._names else element

    def sum(self, element: Traced) -> Traced:
        return self.fold(np.add, element)

    def filled(self, number: float, dtype: DType) -> Any:
        """The result if the axes are empty."""
        shape = [1 if dim in self._dims else size for dim, size in enumerate(self._x.shape)]
        return self.dropped(full_like(self._x, number, dtype, shape=shape))

    def dropped(self, result: Tracer) -> Tracer:
        if self._keepdims or not self._dims:
            return result
        return reshape(result, [n for dim, n in enumerate(result.shape) if dim not in self._dims])


def _folded(
    name: str,
    ufunc: np.ufunc,
    a: Tracer,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    **more: Any,
) -> Any:
    refuse(f"numpy.{name}", {**more, "out": out})
    dtype = np.dtype(ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype)
    axes = Axes(a, axis, keepdims)
    if initial is not None and type(initial) is not Tracer:
        initial = np.array(initial, dtype)
    if axes.count == 0:
        if initial is None and ufunc.identity is None:
            raise InvalidArgumentsError(f"{name} of no elements has no value; give it an initial")
        return axes.filled(ufunc.identity if initial is None else initial, dtype)
    fold: Callable[[Traced], Traced] = partial(axes.fold, ufunc)
    if dtype == np.bool_:
        a, fold = astype(a, bool), partial(axes.fold, _FOLDS_OF_BOOLEANS.get(ufunc, ufunc))
    elif dtype == np.uint64 and ufunc.identity is None:
        fold = partial(_in_unsigned_order, fold)
    result = axes.dropped(compute(name, fold, a, dtype=dtype))
    return result if initial is None else ufunc(result, initial, dtype=dtype)


def _in_unsigned_order(fold: Callable[[Traced], Traced], x: Traced) -> Traced:
    return in_signed_order(fold(in_signed_order(x)))


def _typeless(name: str, ufunc: np.ufunc, dtype: Any) -> Callable[..., Any]:
    """For the functions that have no `dtype` among their parameters."""

    def function(a: Tracer, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _folded(name, ufunc, a, axis, dtype, *args, **kwargs)

    return function


@implements(np.sum, "sum")
def sum_(a: Tracer, *args: Any, **kwargs: Any) -> Any:
    return _folded("sum", np.add, a, *args, **kwargs)


@implements(np.prod, "prod")
def prod(a: Tracer, *args: Any, **kwargs: Any) -> Any:
    return _folded("prod", np.multiply, a, *args, **kwargs)


max_ = implements(np.max, np.amax, "max")(_typeless("max", np.maximum, None))
min_ = implements(np.min, np.amin, "min")(_typeless("min", np.minimum, None))
any_ = implements(np.any, "any")(_typeless("any", np.add, bool))
all_ = implements(np.all, "all")(_typeless("all", np.multiply, bool))


def _reduce_method(function: Callable[..., Any], a: Tracer, axis: Any = 0, **more: Any) -> Any:
    if more.get("dtype") is None:
        more.pop("dtype", None)
    elif function not in (sum_, prod):
        raise unsupported("this ufunc's reduce with dtype")
    return function(a, axis, **more)


for _ufunc, _function in [
    (np.add, sum_),
    (np.multiply, prod),
    (np.maximum, max_),
    (np.minimum, min_),
    (np.logical_or, any_),
    (np.logical_and, all_),
]:
    implements(_ufunc.reduce)(partial(_reduce_method, _function))


@implements(np.mean, "mean")
def mean(
    a: Tracer,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **more: Any,
) -> Any:
    refuse("numpy.mean", {**more, "out": out})
    axes = Axes(a, axis, keepdims)
    return _statistic("mean", lambda x, count: axes.sum(x) / count, a, axes, dtype, axes.count)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False, **more: Any
) -> Any:
    refuse("numpy.average", more)
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = map(trace_of(a, weights).lifted, (a, weights))
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise unsupported(f"numpy.average of the shape {a.shape} with weights {weights.shape}")
        weights = reshape(weights, (-1,) + (1,) * (a.ndim - 1 - axis % a.ndim))
        weights = with_rank(weights, a.ndim)
    weights = astype(weights, np.result_type(_floating(a.dtype), weights.dtype), copy=False)
    return sum_(a * weights, axis, keepdims=keepdims) / sum_(weights, axis, keepdims=keepdims)


def _spread(name: str, finish: Callable[[Traced], Traced]) -> Callable[..., Any]:
    def function(
        a: Tracer,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: float | None = None,
        **more: Any,
    ) -> Any:
        refuse(f"numpy.{name}", {**more, "out": out})
        axes = Axes(a, axis, keepdims)
        freedom = max(axes.count - (ddof if correction is None else correction), 0)

        def spread(x: Traced, count: Traced, divisor: Traced) -> Traced:
            return finish(axes.sum((x - axes.sum(x) / count) ** 2) / divisor)

        return _statistic(name, spread, a, axes, dtype, axes.count, freedom)

    return function


var = implements(np.var, "var")(_spread("var", lambda variance: variance))
std = implements(np.std, "std")(_spread("std", sqrt))


def _statistic(
    name: str, function: Callable[..., Traced], a: Tracer, axes: Axes, dtype: Any, *numbers: float
) -> Any:
    """It computes in f32 at least, since a narrower type could not hold a count."""
    dtype = np.dtype(_floating(a.dtype) if dtype is None else dtype)
    if not is_float(dtype):
        raise unsupported(f"numpy.{name} in the type {dtype}")
    if axes.count == 0:
        return axes.filled(math.nan, dtype)
    wide = np.promote_types(dtype, np.float32)
    return axes.dropped(compute(name, function, a, *numbers, dtype=dtype, operand_type=wide))


def _floating(dtype: DType) -> DType:
    return dtype if is_float(dtype) else np.dtype(np.float64)


@implements(np.logaddexp.reduce)
def log_sum_exp(
    a: Tracer, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False, **more: Any
) -> Any:
    refuse("numpy.logaddexp.reduce", more)
    axes, dtype = Axes(a, axis, keepdims), np.logaddexp.reduce(np.zeros(1, a.dtype), 0, dtype).dtype
    if axes.count == 0:
        return axes.filled(-math.inf, dtype)

    def total(x: Traced) -> Traced:
        top = axes.fold(np.maximum, x)
        shift = where(abs(top) < math.inf, top, 0)
        return shift + log(axes.sum(exp(x - shift)))

    return _statistic("logsumexp", total, a, axes, dtype)


@implements(np.linalg.vector_norm)
def vector_norm(x: Tracer, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    axes = Axes(x, axis, keepdims)
    if axes.count == 0 and ord >= 0:
        return axes.filled(0, _floating(x.dtype))

    def length(element: Traced) -> Traced:
        if math.isinf(ord):
            return axes.fold(np.maximum if ord > 0 else np.minimum, abs(element))
        if ord in (0, 1):
            return axes.sum(abs(element) if ord else element != 0)
        if ord == 2:
            return sqrt(axes.sum(element * element))
        return apply("power", axes.sum(apply("power", abs(element), ord)), 1 / ord)

    return _statistic("norm", length, x, axes, None)


@implements(np.linalg.norm)
def norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    count = x.ndim if axis is None else np.size(axis)
    if count not in (1, 2) and not (axis is None and ord is None):
        raise InvalidArgumentsError(f"numpy.linalg.norm takes 1 or 2 axes, but got {count}")
    if ord is None or (count == 2 and ord == "fro"):
        ord = 2
    elif count == 2 or isinstance(ord, str):
        raise unsupported(f"the matrix norm of order {ord!r}")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implements(np.count_nonzero)
def count_nonzero(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum_(astype(a, bool), axis, keepdims=keepdims)
