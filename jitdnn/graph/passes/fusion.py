"""Fuses formulas: elementwise work, with the sums and maxima beside it, becomes one kernel.

A formula joins a group if that group alone reads its result. So no value is computed twice, and
none is fused into the operand of a product, which would read each element many times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.traced_math import cast as rounded
from jitdnn.core.tracing import Formula, Traced
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.operators.compute import Compute

# Beyond these, a kernel would run out of registers and take long to compile.
MOST_STEPS, MOST_INPUTS = 160, 12


@dataclass(eq=False)
class _Group:
    """Equations from the last to the first, of which only the last has a result in memory."""

    members: list[Equation] = field(default_factory=list)
    inputs: set[Value] = field(default_factory=set)
    steps: int = 0
    # None while all its members are logic, which any type can compute.
    arithmetic: data_type | None = None
    # The size of each axis that is not 1 throughout, as text so as to tie no symbol to its value.
    sizes: dict[int, str] = field(default_factory=dict)

    def takes(self, equation: Equation) -> bool:
        own, arithmetic = _operator(equation), _arithmetic(equation)
        if arithmetic and self.arithmetic and arithmetic is not self.arithmetic:
            return False
        # A sum along an axis may be broadcast along it to another size, but a kernel has only one.
        if any(self.sizes.get(axis, size) != size for axis, size in _sizes(equation).items()):
            return False
        inputs = self.inputs.union(equation.inputs.values()) - {equation.result}
        return self.steps + len(own.formula.steps) <= MOST_STEPS and len(inputs) <= MOST_INPUTS

    def add(self, equation: Equation) -> None:
        self.members.append(equation)
        self.inputs.update(equation.inputs.values())
        self.inputs.discard(equation.result)
        self.steps += len(_operator(equation).formula.steps)
        self.arithmetic = self.arithmetic or _arithmetic(equation)
        self.sizes |= _sizes(equation)


def fuse_formulas(graph: Graph) -> Graph:
    users, groups = graph.users(), dict[Equation | None, _Group]()
    for equation in reversed(graph.equations):
        if isinstance(equation.operator, Compute):
            group, *others = {groups.get(user) for user in users[equation.result]}
            if others or group is None or not group.takes(equation):
                group = _Group()
            group.add(equation)
            groups[equation] = group
    equations = []
    for equation in graph.equations:
        if equation not in groups:
            equations.append(equation)
        elif groups[equation].members[0] is equation:
            equations.append(_fused(groups[equation].members[::-1]))
    return replace(graph, equations=tuple(equations))


def _fused(members: Sequence[Equation]) -> Equation:
    *earlier, last = members
    if not earlier:
        return last
    inner = {equation.result for equation in earlier}
    arithmetic = next(filter(None, map(_arithmetic, members)), _operator(last).arithmetic)
    read = dict.fromkeys(value for equation in members for value in equation.inputs.values())
    sources = [value for value in read if value not in inner]

    def function(*elements: Traced) -> Traced:
        at = dict(zip(sources, elements, strict=True))
        for equation in members:
            operator = _operator(equation)
            element = operator.formula(*(at[value] for value in equation.inputs.values()))
            at[equation.result] = as_stored(element, equation.result, arithmetic)
        return element

    formula = Formula.of(function, len(sources))
    operator = replace(_operator(last), formula=formula, count=len(sources), arithmetic=arithmetic)
    names = tuple(name for equation in members for name in equation.names)
    return Equation(operator, dict(zip(operator.inputs, sources, strict=True)), last.results, names)


def as_stored(element: Traced, value: Value, arithmetic: data_type) -> Traced:
    """Rounded as it would be on its way through memory, so that fusion changes no result."""
    stored = data_type_of(value.dtype)
    return element if stored in (arithmetic, data_type.boolean) else rounded(element, stored)


def _arithmetic(equation: Equation) -> data_type | None:
    is_logic = all(value.dtype == bool for value in (*equation.inputs.values(), equation.result))
    return None if is_logic else _operator(equation).arithmetic


def _sizes(equation: Equation) -> dict[int, str]:
    shapes = (map(repr, value.shape) for value in equation.inputs.values())
    return {axis: size for shape in shapes for axis, size in enumerate(shape) if size != "1"}


def _operator(equation: Equation) -> Compute:
    return cast(Compute, equation.operator)
