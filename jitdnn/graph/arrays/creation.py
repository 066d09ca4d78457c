"""New arrays. NumPy asks for these when it is given `like=` a traced array.

Their sizes may be symbolic, where a NumPy array would tie the graph to one size.
"""

from typing import Any, cast

import numpy as np

from jitdnn.graph.arrays.computing import refuse
from jitdnn.graph.arrays.shaping import as_shape, broadcast_to, copy
from jitdnn.graph.refusals import escape_error
from jitdnn.graph.sizes import is_size, is_symbolic
from jitdnn.graph.tracer import Trace, Tracer, active, implements
from jitdnn.operators.scans import CumulativeSum


@implements(np.asarray)
def _itself_or_new(a: Any, dtype: Any = None, **more: Any) -> Tracer:
    """NumPy makes no copy that it can avoid, so an update to the result reaches `a`."""
    if type(a) is Tracer and not a.is_weak and not more and (dtype is None or a.dtype == dtype):
        return _trace().lifted(a)
    return asarray(a, dtype, **more)


@implements(np.array)
def asarray(a: Any, dtype: Any = None, **more: Any) -> Tracer:
    refuse("making an array", more)
    array = _trace().lifted(a if type(a) is Tracer or is_size(a) else np.asarray(a, dtype))
    return copy(array if dtype is None else array.astype(dtype))


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", **more: Any) -> Tracer:
    return copy(broadcast_to(asarray(fill_value, dtype, **more), as_shape(shape)), order)


@implements(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = None, order: str = "C", **more: Any) -> Tracer:
    return full(shape, 0.0, dtype, order, **more)


@implements(np.ones)
def ones(shape: Any, dtype: Any = None, order: str = "C", **more: Any) -> Tracer:
    return full(shape, 1.0, dtype, order, **more)


@implements(np.arange)
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tracer:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = start, stop, step
    if not (is_symbolic(bounds) and all(isinstance(each, int) for each in bounds) and step != 0):
        return asarray(np.arange(start, stop, step, dtype=dtype))
    step = int(step)
    length = (max(stop - start if step > 0 else start - stop, 0) + abs(step) - 1) // abs(step)
    return asarray(counting(_trace(), length, start, step), dtype)


def counting(trace: Trace, length: int, start: int = 0, step: int = 1) -> Tracer:
    """So many 64-bit integers, a step apart."""
    if not is_symbolic((length, start)):
        return trace.lifted(np.arange(length, dtype=np.int64) * step + start)
    steps = broadcast_to(trace.lifted(np.int64(step)), length)
    sums = trace.apply(CumulativeSum(0), {"src": steps}, name="arange")["dst"]
    return cast(Tracer, sums + (start - step))


def _trace() -> Trace:
    if (trace := active.get()) is None:
        raise escape_error()
    return trace
