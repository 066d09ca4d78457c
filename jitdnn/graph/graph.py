"""A graph: a flat list of equations over typed values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jitdnn.core.data_types import data_type_of
from jitdnn.core.layout import Ints
from jitdnn.core.tracing import Formula
from jitdnn.graph.constants import Constant
from jitdnn.graph.sizes import is_size, resolved
from jitdnn.operators.eager import DType
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.operator import Backward, Operator


@dataclass(eq=False, slots=True)
class Value:
    """A tensor that is an input, a constant, a size, or the result of one equation."""

    # Any of these may be a `Size`.
    shape: Ints
    dtype: DType
    # Its axes from the outermost in memory, as they would lie if nothing were compiled.
    order: Ints
    constant: Constant | None = None
    # For a single number that is a symbolic size, such as the divisor of a mean.
    size: int | None = None

    @property
    def type(self) -> str:
        return f"{data_type_of(self.dtype).name}[{','.join(map(repr, self.shape))}]"


@dataclass(frozen=True, eq=False)
class Equation:
    """An operator with a value for each of its tensors, by their names."""

    operator: Operator
    inputs: Mapping[str, Value]
    results: Mapping[str, Value]
    # What the user called it, and then each operation that was fused into it.
    names: tuple[str, ...]
    # An epilogue for the first result. Its operands are among the inputs.
    then: Elementwise | None = None

    @property
    def result(self) -> Value:
        return next(iter(self.results.values()))

    def substituted(self, values: Mapping[Value, Value]) -> Equation:
        if values.keys().isdisjoint(self.inputs.values()):
            return self
        return replace(self, inputs={name: values.get(v, v) for name, v in self.inputs.items()})


class Check(NamedTuple):
    """Kernels clamp an index that is out of range. This reports it, after the program has run."""

    # One number: an index that is out of range, or else 0.
    offender: Value
    # The length of the axis, which may be a `Size`.
    length: int
    # What is raised, and its message, in which {index} and {length} stand for those two numbers.
    error: type[Exception]
    message: str


@dataclass(frozen=True, eq=False)
class Graph:
    """Each equation comes after those whose results it reads."""

    inputs: tuple[Value, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Value, ...]
    # Each output is a new dense array, with its axes in this order, or with None in any.
    output_orders: tuple[Ints | None, ...]
    checks: tuple[Check, ...] = ()

    @property
    def needed(self) -> list[Value]:
        """The values that a call must produce."""
        return [*self.outputs, *(check.offender for check in self.checks)]

    def producers(self) -> dict[Value, Equation]:
        return {value: each for each in self.equations for value in each.results.values()}

    def users(self) -> Mapping[Value, list[Equation | None]]:
        """The equations that read each value, with None if the caller needs it."""
        users: dict[Value, list[Equation | None]] = defaultdict(list)
        for equation in self.equations:
            for value in dict.fromkeys(equation.inputs.values()):
                users[value].append(equation)
        for value in self.needed:
            users[value].append(None)
        return users

    def scalars(self) -> list[Value]:
        """The values that are symbolic sizes."""
        return [value for value in dict.fromkeys(self._read()) if value.size is not None]

    def at_sizes(self, sizes: Mapping[str, int]) -> Graph:
        """The graph with a number, or another symbol, for each symbol."""
        if not sizes:
            return self
        new: dict[Value, Value] = {}
        for value in dict.fromkeys([*self.inputs, *self.producers(), *self._read()]):
            if value.size is not None:
                if is_size(size := resolved(value.size, sizes)):
                    new[value] = replace(value, size=size)
                else:
                    new[value] = Value(
                        (), value.dtype, (), Constant.of(np.array(size, value.dtype))
                    )
            elif (shape := resolved(value.shape, sizes)) is not value.shape:
                new[value] = Value(shape, value.dtype, value.order)

        def known(values: Mapping[str, Value]) -> dict[str, Value]:
            return {name: new.get(value, value) for name, value in values.items()}

        equations = [
            Equation(
                resolved(e.operator, sizes), known(e.inputs), known(e.results), e.names, e.then
            )
            for e in self.equations
        ]
        checks = [
            Check(new.get(offender, offender), resolved(length, sizes), error, message)
            for offender, length, error, message in self.checks
        ]
        inputs, outputs = (tuple(map(new.get, own, own)) for own in (self.inputs, self.outputs))
        return Graph(inputs, (*equations,), outputs, self.output_orders, (*checks,))

    def fingerprint(self) -> Hashable:
        """Equal for graphs with no symbols that compute the same."""
        numbers = {value: n for n, value in enumerate([*self.inputs, *self.producers()])}

        def known(values: Iterable[Value]) -> Hashable:
            return tuple([(numbers.get(v, v.constant), v.shape, v.dtype, v.order) for v in values])

        parts = [known(self.inputs), known(self.needed), self.output_orders]
        for each in self.equations:
            tensors = {**each.inputs, **each.results}
            parts.append((each.operator.key, each.then, *tensors, known(tensors.values())))
        return *parts, *(check[1:] for check in self.checks)

    def labels(self) -> dict[Value, str]:
        """x0, x1... for inputs, c0, c1... for constants, and v0, v1... for results."""
        labels = {value: f"x{number}" for number, value in enumerate(self.inputs)}
        labels |= {value: f"v{number}" for number, value in enumerate(self.producers())}
        constants: dict[Constant, str] = {}
        for value in self._read():
            if value.constant:
                labels[value] = constants.setdefault(value.constant, f"c{len(constants)}")
            elif value.size is not None:
                labels[value] = repr(value.size)
        return labels

    def _read(self) -> Iterator[Value]:
        for equation in self.equations:
            yield from equation.inputs.values()
        yield from self.needed

    def __str__(self) -> str:
        labels = self.labels()
        constants = {labels[value]: value for value in self._read() if value.constant}
        lines = [f"{labels[value]}: {value.type} = input" for value in self.inputs]
        lines += [f"{label}: {value.type} = constant" for label, value in constants.items()]
        lines += [spelled(equation, labels) for equation in self.equations]
        lines += [f"check {labels[check.offender]}" for check in self.checks]
        return "\n".join([*lines, f"return {', '.join(labels[each] for each in self.outputs)}"])

    __repr__ = __str__


def spelled(equation: Equation, labels: Mapping[Value, str]) -> str:
    """Such as `v1: f32[n,10] = linear(v0, c0, c1) | add | relu with x1`."""
    results = ", ".join(f"{labels[value]}: {value.type}" for value in equation.results.values())
    own = set(equation.operator.inputs)
    arguments = [labels[value] for name, value in equation.inputs.items() if name in own]
    operands = [labels[value] for name, value in equation.inputs.items() if name not in own]
    arguments += _settings(equation.operator)
    names = [equation.names[0]]
    for before, name in pairwise(equation.names):
        # One operation's gradient may be several equations.
        if name != before or not name.endswith("_gradient"):
            names.append(name)
    first, *fused = names
    if fused and not equation.then:
        return f"{results} = fused[{', '.join(names)}]({', '.join(arguments)})"
    text = " | ".join([f"{results} = {first}({', '.join(arguments)})", *fused])
    return f"{text} with {', '.join(operands)}" if operands else text


def _settings(operator: Operator) -> list[str]:
    """Those that are not at their defaults. A formula's name says what it is, and a type shows."""
    own = operator.forward if isinstance(operator, Backward) else operator
    given = {field.name: (getattr(own, field.name), field.default) for field in fields(own)}
    if any(isinstance(value, Formula) for value, _ in given.values()):
        return []
    return [
        f"{name}={value!r}"
        for name, (value, default) in given.items()
        if repr(value) != repr(default) and name not in ("kind", "shape")
    ]
