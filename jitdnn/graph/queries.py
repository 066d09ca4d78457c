"""What passes ask about values, shapes and equations."""

from collections.abc import Iterable
from math import prod

from jitdnn.core.data_types import is_float
from jitdnn.core.tracing import Cast, Formula
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.sizes import is_symbolic
from jitdnn.operators.compute import Compute
from jitdnn.operators.eager import DType
from jitdnn.operators.views import Viewing

_LOAD = Formula.of(lambda x: x, 1).steps


def number_in(value: Value) -> float | None:
    """The number that a constant of one element holds."""
    if value.constant and not is_symbolic(value.shape) and prod(value.shape) == 1:
        return float(value.constant.array.reshape(()))
    return None


def is_same(a: object, b: object) -> bool:
    """Whether sizes or shapes are equal whatever the symbols are. It ties the graph to no size."""
    return repr(a) == repr(b)


def is_cast(equation: Equation) -> bool:
    operator = equation.operator
    if not isinstance(operator, Compute):
        return False
    return operator.formula.steps in (_LOAD, (*_LOAD, (Cast(operator.dtype), 0)))


def widens(source: DType, target: DType) -> bool:
    """Whether a floating-point type holds every value of another."""
    both = is_float(source) and is_float(target)
    return both and (source == target or source.itemsize < target.itemsize)


def with_viewed(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """These values, and all that they are views of."""
    found = set(values)
    for equation in reversed(graph.equations):
        if isinstance(equation.operator, Viewing) and equation.result in found:
            found.add(equation.inputs["src"])
    return found
