"""Any formula of elements, with sums and maxima along axes. Fusion makes large ones of small."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.target import Target
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.errors import InvalidArgumentsError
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
    # The type that every step computes in, and the type of dst.
    arithmetic: data_type
    dtype: data_type

    kind = name = "compute"
    direction = "undef"

    @cached_property
    def inputs(self) -> Names:
        return numbered_sources(self.count)

    @cached_property
    def reduces(self) -> bool:
        return any(isinstance(step[0], Reduce) for step in self.formula.steps)

    def shapes(self, given: Shapes) -> Shapes:
        sources = [given[name] for name in self.inputs]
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
        return {"dst": shapes[-1]}

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return self.dtype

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
            return {"dst": self.formula(*(at[name] for name in self.inputs))}

        inputs, results = {guide: sources[guide], **sources}, tensors.views(["dst"], axes)
        plan_rows(schedule, function, inputs, results, dtype=self.arithmetic)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        raise NotImplementedError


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
    """A formula of some tensors, in the floating-point type of `like`."""
    dtype = data_type_of(like.dtype)
    operator = Compute(Formula.of(function, len(sources)), len(sources), compute_type(dtype), dtype)
    return apply(operator, dict(zip(operator.inputs, sources, strict=True)))["dst"]


def summed_to(apply: Apply, terms: Any, shape: Ints) -> Any:
    """The gradient of broadcasting: `terms`, summed along the axes where `shape` has 1."""
    names = any_axes(len(shape))
    axes = [names[dim] for dim, size in enumerate(shape) if size == 1 and terms.shape[dim] != 1]
    return computed(apply, lambda x: along.sum(x, axes), terms, like=terms) if axes else terms
