"""Fuses formulas: elementwise work, with the sums and maxima beside it, becomes one kernel.

A formula joins a group if that group alone reads its result. If several do, it joins them all only
if computing it again costs no more than reading it. None is fused into the operand of a product,
which would read each element many times. Fusion changes no bit of any elementwise result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from jitdnn.codegen.formula import is_elementary, is_long
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.traced_math import cast as rounded
from jitdnn.core.tracing import Formula, Traced
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.operators.compute import Compute
from jitdnn.operators.static_quantization import Requantize

# Beyond these, a kernel would run out of registers and take long to compile.
MOST_STEPS, MOST_INPUTS = 160, 12
# A formula that is computed again goes into at most this many groups.
_MOST_COPIES = 8


@dataclass(eq=False)
class Group:
    """Equations from the last to the first, which one kernel can compute."""

    members: list[Equation] = field(default_factory=list)
    inputs: set[Value] = field(default_factory=set)
    steps: int = 0
    # None while all its members are logic, which any type can compute.
    arithmetic: data_type | None = None
    sizes: dict[int, str] = field(default_factory=dict)

    def takes(self, equation: Equation) -> bool:
        own, arithmetic = _operator(equation), _arithmetic(equation)
        if arithmetic and self.arithmetic and arithmetic is not self.arithmetic:
            return False
        # A sum along an axis may be broadcast along it to another size, but a kernel has only one.
        sizes = sizes_of(*equation.inputs.values())
        if any(self.sizes.get(axis, size) != size for axis, size in sizes.items()):
            return False
        inputs = self.inputs.union(equation.inputs.values()).difference(equation.results.values())
        return self.steps + _length(own) <= MOST_STEPS and len(inputs) <= MOST_INPUTS

    def add(self, equation: Equation) -> None:
        self.members.append(equation)
        self.inputs.update(equation.inputs.values())
        self.inputs.difference_update(equation.results.values())
        self.steps += _length(_operator(equation))
        self.arithmetic = self.arithmetic or _arithmetic(equation)
        self.sizes |= sizes_of(*equation.inputs.values())

    def fused(self, results: Sequence[Value]) -> Equation:
        """One equation for these results of its members."""
        members = self.members[::-1]
        if len(members) == 1:
            return members[0]
        arithmetic = self.arithmetic or _operator(members[-1]).arithmetic
        read = dict.fromkeys(value for equation in members for value in equation.inputs.values())
        sources = [value for value in read if value in self.inputs]

        def function(*elements: Traced) -> list[Traced]:
            at, exact = dict(zip(sources, elements, strict=True)), {}
            for equation in members:
                found = _operator(equation).formula.several(
                    *(at[v] for v in equation.inputs.values())
                )
                for value, element in zip(equation.results.values(), found, strict=True):
                    exact[value], at[value] = element, as_stored(element, value, arithmetic)
            return [exact[value] for value in results]

        formula = Formula.of_several(function, len(sources))
        first, *further = (data_type_of(value.dtype) for value in results)
        operator = Compute(
            formula if further else Formula(formula.steps),
            len(sources),
            arithmetic,
            first,
            (*further,),
        )
        return Equation(
            operator,
            dict(zip(operator.inputs, sources, strict=True)),
            dict(zip(operator.results, results, strict=True)),
            tuple(name for equation in members for name in equation.names),
        )


def fuse_formulas(graph: Graph) -> Graph:
    users, groups = graph.users(), dict[Equation | None, set[Group]]()
    led: dict[Equation, Group] = {}
    kept = _repeating_earlier_work(graph)
    for equation in reversed(graph.equations):
        if not isinstance(equation.operator, Compute):
            continue
        readers = users[equation.result]
        hosts = {group for reader in readers for group in groups.get(reader, ())}
        may_join = len(hosts) == 1 or (len(hosts) <= _MOST_COPIES and _is_cheap(equation))
        may_join = may_join and all(reader in groups for reader in readers)
        may_join = may_join and equation not in kept
        # What is rounded to 8 bits should leave its layer in 8 bits, whatever reads it.
        may_join = may_join and not isinstance(equation.operator, Requantize)
        if not (may_join and all(group.takes(equation) for group in hosts)):
            hosts = {led.setdefault(equation, Group())}
        for group in hosts:
            group.add(equation)
        groups[equation] = hosts
    equations = [
        led[each].fused([each.result]) if each in led else each
        for each in graph.equations
        if each in led or each not in groups
    ]
    return replace(graph, equations=tuple(equations))


def as_stored(element: Traced, value: Value, arithmetic: data_type) -> Traced:
    """Rounded as it would be on its way through memory, so that fusion changes no result."""
    stored = data_type_of(value.dtype)
    return element if stored in (arithmetic, data_type.boolean) else rounded(element, stored)


def sizes_of(*values: Value) -> dict[int, str]:
    """Those other than 1, by their axes. As text they tie no symbol to its value."""
    shapes = (map(repr, value.shape) for value in values)
    return {axis: size for shape in shapes for axis, size in enumerate(shape) if size != "1"}


def _repeating_earlier_work(graph: Graph) -> set[Equation]:
    """The formulas that share an elementary function with an earlier one of the same inputs.

    An activation's slope is one. It stays apart from its readers, so that `shared_loops.py` can
    compute it beside the activation.
    """
    first: dict[tuple[Value, ...], Formula] = {}
    found = set()
    for equation in graph.equations:
        operator, inputs = equation.operator, tuple(equation.inputs.values())
        if isinstance(operator, Compute) and is_long(own := operator.formula):
            earlier = first.setdefault(inputs, own)
            if earlier is not own and _share_a_function(earlier, own, len(inputs)):
                found.add(equation)
    return found


def _share_a_function(a: Formula, b: Formula, arity: int) -> bool:
    both = Formula.of_several(lambda *x: [a(*x), b(*x)], arity)
    together, *apart = (sum(is_elementary(step[0]) for step in f.steps) for f in (both, a, b))
    return together < sum(apart)


def _is_cheap(equation: Equation) -> bool:
    """Whether it takes few instructions, and reads no more memory than its result would fill."""
    operator, result = _operator(equation), equation.result
    if operator.reduces or is_long(operator.formula):
        return False
    whole = {value for value in equation.inputs.values() if sizes_of(value) == sizes_of(result)}
    return sum(value.dtype.itemsize for value in whole) <= result.dtype.itemsize


def _length(operator: Compute) -> int:
    return sum(step[0] != "input" for step in operator.formula.steps)


def _arithmetic(equation: Equation) -> data_type | None:
    values = *equation.inputs.values(), *equation.results.values()
    is_logic = all(value.dtype.kind == "b" for value in values)
    return None if is_logic else _operator(equation).arithmetic


def _operator(equation: Equation) -> Compute:
    return cast(Compute, equation.operator)
