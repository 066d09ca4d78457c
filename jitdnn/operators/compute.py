"""Any formula of elements, with sums and maxima along axes. Fusion makes large ones of small."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, cast

import numpy as np

from jitdnn.codegen.conversion import arithmetic_type
from jitdnn.codegen.target import Target
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.core.tracing import Formula, Number, Reduce, Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.elementwise import Pointwise, numbered_sources
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.operator import Apply, Descs, Names, Shapes, Values
from jitdnn.operators.tensors import Tensors


@dataclass(frozen=True)
class Compute(Pointwise):
    """dst = formula(sources...). They have one rank, and broadcast along their dims of 1.

    A reduction names its axes as `any_axes` does, and leaves dims of 1. Its operand must not have a
    dim of 1 along them, so that it means the same inside a larger formula.
    """

    formula: Formula
    count: int
    # The type that every step computes in: f32, f64, s32 or s64. Loading converts a source to it,
    # as NumPy's `astype` would. Then the type of dst, which is an integer only if that one is.
    arithmetic: data_type
    dtype: data_type
    # The types of dst_1, dst_2 and so on. Only the last pass over a graph makes such formulas.
    further_types: tuple[data_type, ...] = ()

    kind = name = "compute"
    direction = "undef"

    @cached_property
    def inputs(self) -> Names:
        return numbered_sources(self.count)

    @cached_property
    def results(self) -> Names:
        return "dst", *(f"dst_{number + 1}" for number in range(len(self.further_types)))

    @cached_property
    def reduces(self) -> bool:
        return any(isinstance(step[0], Reduce) for step in self.formula.steps)

    def shapes(self, given: Shapes) -> Shapes:
        shapes = self.step_shapes([given[name] for name in self.inputs])
        numbers = zip(self.results, self.formula.results or [-1], strict=True)
        return {name: shapes[number] for name, number in numbers}

    def step_shapes(self, sources: Sequence[Ints]) -> list[Ints]:
        """The shape of each step's value, from those of the sources."""
        axes, ones = any_axes(len(sources[0])), (1,) * len(sources[0])
        shapes: list[Ints] = []
        for operation, *operands in self.formula.steps:
            if operation == "input":
                shape = sources[operands[0]]
            elif operation == "constant":
                shape = ones
            else:
                shape = broadcast_shape([ones, *(shapes[each] for each in operands)])
            if isinstance(operation, Reduce):
                shape = tuple(
                    1 if axes[dim] in operation.axes else n for dim, n in enumerate(shape)
                )
            shapes.append(shape)
        return shapes

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return (self.dtype, *self.further_types)[self.results.index(name)]

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def simplified(self, tensors: Descs) -> Descs:
        return tensors if self.reduces else super().simplified(tensors)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("dst")))
        sources = {name: tensors.operand(name, axes) for name in self.inputs}
        # The first input guides the order of the loops.
        guide = max(sources, key=lambda name: len(sources[name].by_stride()))

        def function(**at: Traced) -> dict[str, Traced]:
            found = self.formula.several(*(at[name] for name in self.inputs))
            return dict(zip(self.results, found, strict=True))

        inputs, results = {guide: sources[guide], **sources}, tensors.views(self.results, axes)
        plan_rows(schedule, function, inputs, results, dtype=self.arithmetic, rounds_products=True)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        gradient = _Gradient(self, apply, tensors)
        positions = {f"diff_{name}": position for position, name in enumerate(self.inputs)}
        return {name: gradient.of_source(positions[name]) for name in wanted}


class _Gradient:
    """Writes the gradient of a `Compute` as further ones, so that it fuses and has its own.

    Reductions cut the formula into elementwise parts. Within a part, the gradient of a step is how
    far the part's last value moves when that step moves by the gradient of that value.
    """

    def __init__(self, operator: Compute, apply: Apply, tensors: Values) -> None:
        self._operator, self._apply, self._steps = operator, apply, operator.formula.steps
        self._known = [tensors[name] for name in ("dst", *operator.inputs)]
        self._shapes = operator.step_shapes([source.shape for source in self._known[1:]])
        # The last step of each part, with its gradient.
        self._parts = [(len(self._steps) - 1, tensors["diff_dst"])]
        for number in reversed(range(len(self._steps))):
            if isinstance(self._steps[number][0], Reduce):
                self._pass_through(number)

    def of_source(self, position: int) -> Any:
        if ("input", position) not in self._steps:
            return None
        dtype = data_type_of(self._known[1 + position].dtype)
        return self._of_step(self._steps.index(("input", position)), dtype)

    def _pass_through(self, number: int) -> None:
        (kind, axes), *operands = self._steps[number]
        if kind not in along.GRADIENTS:
            raise UnimplementedError(f"a formula with a {kind} has no gradient")
        dtype, rule = self._operator.arithmetic, along.GRADIENTS[kind]
        if (seed := self._of_step(number, dtype)) is not None:
            terms = self._computed(
                lambda dy, values: rule(dy, values[operands[0]], values[number], axes), seed, dtype
            )
            self._parts.append((operands[0], np.broadcast_to(terms, self._shapes[operands[0]])))

    def _of_step(self, number: int, dtype: data_type) -> Any:
        def term(last: int, dy: Traced, values: Sequence[Traced]) -> Number | None:
            return self._operator.formula.changes(values, self._steps[number], dy)[last]

        terms, shape = [], self._shapes[number]
        for last, seed in self._parts:
            # A sum's terms are not rounded.
            own_type = self._operator.arithmetic if _broadcast_axes(shape, seed.shape) else dtype
            if (found := self._computed(partial(term, last), seed, own_type)) is not None:
                terms.append(summed_to(self._apply, found, shape))
        return reduce(add, terms) if terms else None

    def _computed(self, function: Callable[..., Number | None], seed: Any, dtype: data_type) -> Any:
        """A function of a gradient and of the steps' values. It reads only what it needs."""
        tensors = [seed, *self._known]

        def whole(dy: Traced, result: Traced, *sources: Traced) -> Number | None:
            return function(dy, [*self._operator.formula.replay(sources)[:-1], result])

        if whole(*(Traced("input", n) for n in range(len(tensors)))) is None:
            return None
        formula, read = pruned(Formula.of(cast(Callable[..., Number], whole), len(tensors)))
        if len(formula.steps) == 1:
            return tensors[read[0]]
        operator = Compute(formula, len(read), self._operator.arithmetic, dtype)
        sources = {name: tensors[n] for name, n in zip(operator.inputs, read, strict=True)}
        return self._apply(operator, sources)["dst"]


def pruned(formula: Formula) -> tuple[Formula, list[int]]:
    """The formula as one of the inputs that it reads, and their former positions."""
    read = sorted(step[1] for step in formula.steps if step[0] == "input")
    steps = [("input", read.index(s[1])) if s[0] == "input" else s for s in formula.steps]
    return Formula(tuple(steps)), read


def broadcast_shape(shapes: Sequence[Ints]) -> Ints:
    """Of tensors of one rank."""
    whole: Ints | None = shapes[0]
    for shape in shapes[1:]:
        if whole is None or (whole := broadcast_dims(whole, shape)) is None:
            raise InvalidArgumentsError(
                f"the shapes {', '.join(map(str, shapes))} do not broadcast"
            )
    return whole or ()


def computed(apply: Apply, function: Callable[..., Number], *sources: Any, like: Any) -> Any:
    """A formula of some tensors, in the type of `like`."""
    dtype = data_type_of(like.dtype)
    operator = Compute(
        Formula.of(function, len(sources)), len(sources), arithmetic_type(dtype), dtype
    )
    return apply(operator, dict(zip(operator.inputs, sources, strict=True)))["dst"]


def summed_to(apply: Apply, terms: Any, shape: Ints) -> Any:
    """The gradient of broadcasting: `terms`, summed along the axes where `shape` has 1."""
    axes = _broadcast_axes(shape, terms.shape)
    return computed(apply, lambda x: along.sum(x, axes), terms, like=terms) if axes else terms


def _broadcast_axes(part: Ints, whole: Ints) -> list[str]:
    names = any_axes(len(part))
    return [names[dim] for dim, size in enumerate(part) if size == 1 and whole[dim] != 1]
