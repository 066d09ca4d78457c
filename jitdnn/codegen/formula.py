"""A Python function of elements, traced once into data that a kernel key can hold."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.value import Value

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "greater": operator.gt,
    "where": lambda condition, a, b: a.where(condition, b),
}


class Traced:
    def __init__(self, operation: str, *operands: Any) -> None:
        self.operation, self.operands = operation, operands

    def __add__(self, other: Traced) -> Traced:
        return Traced("add", self, other)

    def __gt__(self, other: float) -> Traced:
        return Traced("greater", self, Traced("constant", other))


def where(condition: Traced, a: Traced, b: float) -> Traced:
    return Traced("where", condition, a, Traced("constant", b))


@dataclass(frozen=True)
class Formula:
    """Each step is an operation and the numbers of earlier steps. The last is the result."""

    steps: tuple[tuple[Any, ...], ...]

    @staticmethod
    def of(function: Callable[..., Traced], arity: int) -> Formula:
        steps: dict[tuple[Any, ...], int] = {}

        def record(node: Traced) -> int:
            operands = (record(o) if isinstance(o, Traced) else o for o in node.operands)
            return steps.setdefault((node.operation, *operands), len(steps))

        record(function(*(Traced("input", number) for number in range(arity))))
        return Formula(tuple(steps))

    def __call__(self, *inputs: Value) -> Value:
        values: list[Value] = []
        for operation, *operands in self.steps:
            if operation == "input":
                values.append(inputs[operands[0]])
            elif operation == "constant":
                values.append(inputs[0].like(operands[0]))
            else:
                values.append(_OPERATIONS[operation](*(values[number] for number in operands)))
        return values[-1]
