"""Finds a formula in a graph, however equations divide it up.

A pattern is a function of elements, such as `lambda x: x / (1 + exp(-x))`. It matches whatever the
order of the terms in a sum of two, and whatever the order and grouping of the factors in a product,
whose numbers only need to come to the same. Its sums and maxima are along `ROW`, which stands for
any axes that they share.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from math import inf, isclose, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.formula import is_elementary
from jitdnn.core.data_types import data_type, data_type_of, is_float
from jitdnn.core.layout import Ints
from jitdnn.core.traced_math import sqrt, where
from jitdnn.core.tracing import Formula, Number, Operation, Reduce, Traced, apply
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.queries import is_same, number_in, widens
from jitdnn.graph.sizes import is_symbolic
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.compute import Compute
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.views import Alias

ROW = ("row",)
# NumPy's `x ** -0.5` is 1 / sqrt(x) but for -0.0 and -inf, which are not what a pattern is about.
_PLAINER = {
    Formula.of(lambda x: where(x == -inf, 0, 1 / sqrt(x + 0)), 1): Formula.of(lambda x: x**-0.5, 1)
}
# No pattern needs more, and with these limits the work for one equation is bounded.
_MOST_FACTORS, _DEEPEST_PRODUCT = 3, 5
# How far a number may be from a pattern's: what writing it with a few digits too few would lose.
_TOLERANCE = {data_type.f64: 1e-14, data_type.f32: 1e-6, data_type.f16: 1e-3, data_type.bf16: 4e-3}


@dataclass(frozen=True, eq=False)
class _Step:
    operation: Operation
    operands: tuple[_Node, ...]
    # For a sum, how many terms it has, unless that is symbolic.
    count: int | None = None


# A string is a variable of a pattern.
_Node: TypeAlias = _Step | Value | float | str
# What each variable stands for, and the axes under the key `ROW`.
_Bound: TypeAlias = Mapping[Any, Any]


class _Product(NamedTuple):
    coefficient: float
    # Each with its power, which is 1 or -1.
    factors: tuple[tuple[_Node, int], ...] = ()

    def times(self, other: _Product) -> _Product:
        return _Product(self.coefficient * other.coefficient, self.factors + other.factors)

    def inverse(self) -> _Product:
        coefficient = 1 / self.coefficient if self.coefficient else np.nan
        return _Product(coefficient, tuple((node, -power) for node, power in self.factors))


class Pattern:
    """Any of several spellings. Their parameters are the variables."""

    def __init__(self, *spellings: Callable[..., Number]) -> None:
        self.roots: list[_Node] = []
        # The elementary functions in each spelling.
        self.functions: list[set[Operation]] = []
        for function in spellings:
            names = list(inspect.signature(function).parameters)
            formula = Formula.of(function, len(names))
            self.roots.append(_tree(formula, names))
            self.functions.append({step[0] for step in formula.steps if is_elementary(step[0])})


def may_hold(graph: Graph, patterns: Iterable[Pattern]) -> bool:
    """Whether the graph has all the elementary functions of some spelling. Most have none."""
    operators = (each.operator for each in graph.equations)
    formulas = (each.formula for each in operators if isinstance(each, Compute | Elementwise))
    present = {step[0] for formula in formulas for step in formula.steps}
    return any(own <= present for pattern in patterns for own in pattern.functions)


def stop_gradient(x: Traced) -> Traced:
    """In a pattern, `ops.stop_gradient`. Nothing else matches through one."""
    return apply("stop_gradient", x)


class Match(dict[str, Tracer]):
    """A tracer for each variable, and the axes that `ROW` stands for."""

    axes: Ints = ()


class Matcher:
    """For one rule's look at one equation. It remembers what it has read of the trace."""

    def __init__(self, trace: Trace, equation: Equation) -> None:
        self._trace, self._result = trace, equation.result
        self._tolerance = _TOLERANCE.get(data_type_of(equation.result.dtype), 0)
        self._root = _read(equation)
        self._opened: dict[Value, _Node | None] = {}
        self._products: dict[tuple[_Node, int], list[_Product]] = {}

    def all(self, pattern: Pattern) -> Iterator[Match]:
        """Each way in which the equation's result is the pattern."""
        for root in pattern.roots if self._root is not None else ():
            for bound in self._matches(root, self._root, {}):
                match = Match({n: self._tracer(v) for n, v in bound.items() if n is not ROW})
                names = any_axes(len(self._result.shape))
                match.axes = tuple(sorted(map(names.index, bound.get(ROW, ()))))
                yield match

    def first(self, pattern: Pattern) -> Match | None:
        """The first in which `x` is floating-point, and has the shape of the result."""
        for match in self.all(pattern):
            if is_float(match["x"].dtype) and is_same(match["x"].shape, self._result.shape):
                return match
        return None

    def _tracer(self, node: Value | float) -> Tracer:
        if isinstance(node, Value):
            return Tracer(self._trace, node)
        return self._trace.lifted(np.full((1,) * len(self._result.shape), node))

    def _matches(self, pattern: _Node, node: Any, bound: _Bound) -> Iterator[_Bound]:
        wanted = _flattened(pattern)
        for found in self._as_products(node, _DEEPEST_PRODUCT):
            if len(found.factors) != len(wanted.factors):
                continue
            if isclose(found.coefficient, wanted.coefficient, rel_tol=self._tolerance):
                for order in dict.fromkeys(permutations(found.factors)):
                    yield from self._each(self._factor, wanted.factors, order, bound)

    def _factor(self, wanted: Any, found: Any, bound: _Bound) -> Iterator[_Bound]:
        (pattern, power), (node, own_power) = wanted, found
        if power != own_power:
            return
        if isinstance(pattern, str):
            if not isinstance(node, _Step) and bound.get(pattern, node) == node:
                yield {**bound, pattern: node}
            return
        step = self._open(node)
        if not isinstance(step, _Step) or _kind(step) != _kind(pattern):
            return
        if isinstance(step.operation, Reduce):
            if bound.get(ROW, step.operation.axes) != step.operation.axes:
                return
            bound = {**bound, ROW: step.operation.axes}
        for order in permutations(step.operands) if step.operation == "add" else [step.operands]:
            yield from self._each(self._matches, pattern.operands, order, bound)

    def _each(
        self, match: Callable[..., Iterator[_Bound]], wanted: Any, found: Any, bound: _Bound
    ) -> Iterator[_Bound]:
        """The ways to match two sequences, pair by pair."""
        if not wanted:
            yield bound
            return
        for further in match(wanted[0], found[0], bound):
            yield from self._each(match, wanted[1:], found[1:], further)

    def _as_products(self, node: _Node, depth: int) -> list[_Product]:
        """Each way to read it as a product, from itself alone to its smallest factors."""
        if (node, depth) not in self._products:
            whole = _Product(1, ((node, 1),))
            self._products[node, depth] = [whole, *self._split(self._open(node), depth)]
        return self._products[node, depth]

    def _split(self, step: _Node | None, depth: int) -> list[_Product]:
        if isinstance(step, float):
            return [_Product(step)]
        if step is None or not depth:
            return []
        if not isinstance(step, _Step):
            return self._as_products(step, depth - 1)
        if step.count and isinstance(step.operation, Reduce):
            mean = _Step(Reduce("mean", step.operation.axes), step.operands)
            return [_Product(step.count, ((mean, 1),))]
        if step.operation not in ("multiply", "divide"):
            return []
        left, right = (self._as_products(each, depth - 1) for each in step.operands)
        if step.operation == "divide":
            right = [each.inverse() for each in right]
        products = (a.times(b) for a in left for b in right)
        return [each for each in products if len(each.factors) <= _MOST_FACTORS]

    def _open(self, node: _Node) -> _Node | None:
        """How a value is computed, if that is known."""
        if not isinstance(node, Value):
            return node
        if node not in self._opened:
            producer = self._trace.producers.get(node)
            self._opened[node] = _read(producer) if producer else number_in(node)
        return self._opened[node]


def _read(equation: Equation) -> _Node | None:
    """Floating-point arithmetic, as a tree over the equation's inputs."""
    operator, sources, dtype = equation.operator, [*equation.inputs.values()], equation.result.dtype
    if isinstance(operator, Alias) and not operator.passes_gradient:
        return _Step("stop_gradient", (*sources,))
    if not isinstance(operator, Compute | Elementwise) or not is_float(dtype) or equation.then:
        return None
    if isinstance(operator, Compute) and operator.arithmetic is not compute_type(operator.dtype):
        return None
    formula = _PLAINER.get(operator.formula, operator.formula)
    tree = _tree(formula, sources, [value.shape for value in sources])
    return None if isinstance(tree, Value) and not widens(tree.dtype, dtype) else tree


def _tree(formula: Formula, inputs: Sequence[_Node], shapes: Sequence[Ints] = ()) -> _Node:
    """It has no subtraction, negation or variance, so that there are fewer ways to say a thing."""
    nodes: list[_Node] = []
    for operation, *numbers in formula.steps:
        if operation == "input":
            nodes.append(inputs[numbers[0]])
        elif operation == "constant":
            nodes.append(float.fromhex(numbers[0]))
        else:
            nodes.append(_step(operation, [nodes[number] for number in numbers], shapes))
    return nodes[-1]


def _step(operation: Operation, operands: Sequence[_Node], shapes: Sequence[Ints]) -> _Node:
    if operation == "negate":
        return _Step("multiply", (-1.0, *operands))
    if operation == "subtract":
        return _Step("add", (operands[0], _step("negate", operands[1:], shapes)))
    if not isinstance(operation, Reduce):
        return _Step(operation, (*operands,))
    if operation.kind == "variance":
        mean = Reduce("mean", operation.axes)
        gap = _step("subtract", [operands[0], _Step(mean, (*operands,))], shapes)
        return _Step(mean, (_Step("multiply", (gap, gap)),))
    count = _count(operation, shapes) if shapes else None
    if operation.kind == "count" and count:
        return float(count)
    return _Step(operation, (*operands,), count if operation.kind == "sum" else None)


def _count(reduction: Reduce, shapes: Sequence[Ints]) -> int | None:
    axes = zip(any_axes(len(shapes[0])), zip(*shapes, strict=True), strict=True)
    sizes = tuple(own for name, own in axes if name in reduction.axes)
    return None if is_symbolic(sizes) else prod(map(max, sizes))


@lru_cache(maxsize=1024)
def _flattened(pattern: _Node) -> _Product:
    if isinstance(pattern, float):
        return _Product(pattern)
    if isinstance(pattern, _Step) and pattern.operation in ("multiply", "divide"):
        left, right = map(_flattened, pattern.operands)
        return left.times(right.inverse() if pattern.operation == "divide" else right)
    return _Product(1, ((pattern, 1),))


def _kind(step: _Step) -> object:
    own = step.operation
    return own.kind if isinstance(own, Reduce) else own, len(step.operands)
