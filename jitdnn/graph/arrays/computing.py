"""What NumPy's arithmetic is built from: its rules for types, and one equation for a formula."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jitdnn.codegen.conversion import arithmetic_type
from jitdnn.core import traced_math
from jitdnn.core.data_types import data_type, data_type_of, is_float
from jitdnn.core.tracing import Formula, Number, Traced
from jitdnn.graph.arrays.shaping import with_rank
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer, trace_of
from jitdnn.operators.compute import Compute
from jitdnn.operators.eager import DType


def compute(
    name: str,
    function: Callable[..., Number],
    *operands: Any,
    dtype: Any,
    operand_type: Any = None,
) -> Tracer:
    """One equation for a function of elements, over operands that broadcast.

    The operands are converted to `operand_type`, which by default is that of the result. One that
    is a constant number becomes part of the formula, and so is never read from memory.
    """
    trace, stored = trace_of(*operands), data_type_of(np.dtype(dtype))
    common = np.dtype(dtype if operand_type is None else operand_type)
    tracers = [trace.lifted(_in_type(each, common)) for each in operands]
    literals = [literal(each, common) for each in tracers]
    if None not in literals:
        literals[0] = None
    rank = max(each.ndim for each in tracers)
    sources = [with_rank(x, rank) for x, own in zip(tracers, literals, strict=True) if own is None]

    def of_sources(*elements: Traced) -> Number:
        loaded = (
            _converted(x, own.dtype, common) for x, own in zip(elements, sources, strict=True)
        )
        constants = (None if own is None else Traced("constant", own.hex()) for own in literals)
        return function(*(next(loaded) if own is None else own for own in constants))

    formula = Formula.of(of_sources, len(sources))
    operator = Compute(formula, len(sources), arithmetic_type(data_type_of(common)), stored)
    return trace.apply(operator, dict(zip(operator.inputs, sources, strict=True)), name=name)["dst"]


def literal(x: Tracer, dtype: DType) -> float | None:
    """Its value in this type, if it is one constant number that a formula can hold exactly."""
    if x.value.constant is None or any(size != 1 for size in x.shape):
        return None
    with np.errstate(all="ignore"):
        number = x.value.constant.array.astype(dtype).item()
    return float(number) if is_float(dtype) or abs(number) <= 2**53 else None


def type_of(thing: Any) -> Any:
    """An operand's dtype; or int or float for a Python number, which takes the type of others."""
    if type(thing) in (int, float):
        return type(thing)
    if is_size(thing):
        return int
    if type(thing) is not Tracer:
        return np.asarray(thing).dtype.newbyteorder("=")
    if thing.is_weak and thing.dtype != np.bool_:
        return float if is_float(thing.dtype) else int
    return thing.dtype


def stand_in(thing: Any) -> Any:
    """What NumPy promotes as it would this tracer or size. Anything else stays as it is."""
    if type(thing) is not Tracer and not is_size(thing):
        return thing
    own = type_of(thing)
    return own() if isinstance(own, type) else own


def promoted(*things: Any) -> DType:
    """The type that NumPy converts these operands to."""
    types = map(type_of, things)
    return np.result_type(*(each() if isinstance(each, type) else each for each in types))


def refuse(name: str, keywords: Mapping[str, Any]) -> None:
    """For the keyword arguments that a function has left, unless they ask for nothing."""
    for keyword, value in keywords.items():
        if value is not (True if keyword == "where" else None):
            raise unsupported(f"{name} with {keyword}")


def _in_type(operand: Any, dtype: DType) -> Any:
    """A Python integer that does not fit is an OverflowError, as in NumPy."""
    if type(operand) not in (int, float):
        return operand
    with np.errstate(over="ignore"):
        return np.array(operand, dtype)


def _converted(element: Traced, own: DType, dtype: DType) -> Traced:
    """Loading has converted it to the arithmetic's type, which may be wider than `dtype`."""
    stored = data_type_of(dtype)
    if stored is arithmetic_type(stored) or stored is data_type.u64 or np.can_cast(own, dtype):
        return element
    return traced_math.cast(element, stored)
