"""Elementwise arithmetic, with NumPy's types and broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitdnn.codegen.conversion import compute_type
from jitdnn.core.data_types import data_type_of
from jitdnn.core.tracing import Formula, Number
from jitdnn.graph.arrays.shaping import with_rank
from jitdnn.graph.tracer import Tracer, implements, trace_of
from jitdnn.operators.compute import Compute
from jitdnn.operators.eager import DType


def compute(name: str, function: Callable[..., Number], *operands: Any, dtype: DType) -> Tracer:
    """A function of elements, over operands that broadcast. It computes in the result's type."""
    trace, stored = trace_of(*operands), data_type_of(dtype)
    sources = [trace.lifted(each) for each in operands]
    sources = [with_rank(each, max(other.ndim for other in sources)) for each in sources]
    operator = Compute(
        Formula.of(function, len(sources)), len(sources), compute_type(stored), stored
    )
    return trace.apply(operator, dict(zip(operator.inputs, sources, strict=True)), name=name)["dst"]


@implements(np.astype, "astype")
def astype(x: Tracer, dtype: Any, casting: str = "unsafe", copy: bool = True) -> Tracer:
    return x if x.dtype == dtype else compute("astype", lambda a: a, x, dtype=np.dtype(dtype))


@implements(np.add)
def add(a: Any, b: Any) -> Tracer:
    return compute("add", lambda x, y: x + y, a, b, dtype=np.result_type(a.dtype, b.dtype))
