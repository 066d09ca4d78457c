"""Computes a traced formula on vectors."""

import operator
from collections.abc import Callable
from functools import partial

from jitdnn.codegen import functions
from jitdnn.codegen.value import Value
from jitdnn.core.tracing import Formula, Number

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda condition: condition.equals(0),
    "where": lambda condition, a, b: a.where(condition, b),
}


def traced(function: Callable[..., Number], arity: int) -> Callable[..., Value]:
    """A function of traced values, which have more operations, as one of vectors."""
    return partial(compute, Formula.of(function, arity))


def is_long(formula: Formula) -> bool:
    """Whether it has an elementary function, and so a long chain of dependent instructions."""
    return any(step[0] not in (*_OPERATIONS, "input", "constant") for step in formula.steps)


def compute(formula: Formula, *inputs: Value) -> Value:
    values: list[Value] = []
    for operation, *operands in formula.steps:
        if operation == "input":
            values.append(inputs[operands[0]])
        elif operation == "constant":
            values.append(inputs[0].like(float.fromhex(operands[0])))
        else:
            function = _OPERATIONS.get(operation) or getattr(functions, operation)
            values.append(function(*(values[number] for number in operands)))
    return values[-1]
