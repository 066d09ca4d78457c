"""What an operator defines.

Tensors go by DNNL's names: `src`, `weights`, `dst` and so on. The gradient of `src` is `diff_src`,
and has its shape. An absent tensor, such as a bias, is simply not among them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from jitdnn.codegen.index import Index
from jitdnn.codegen.target import Target
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import Ints
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import (
    alike,
    any_axes,
    channels_last,
    is_channels_last,
    spelled_dims,
)
from jitdnn.operators.size_classes import DimNames, octave
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import common_float_type

Names = tuple[str, ...]
Shapes = Mapping[str, Ints]
Descs = Mapping[str, MemoryDesc]
# Arrays, or whatever stands for them.
Values = Mapping[str, Any]
# apply(operator, tensors, names) runs an operator, and gives the results of those names.
Apply = Callable[..., dict[str, Any]]


class Pass(NamedTuple):
    """One kernel of an operator's gradient."""

    reads: Names
    writes: Names
    # Further gradients that it gives if they are wanted.
    may_write: Names = ()
    direction: str = "backward_data"


@dataclass(frozen=True)
class Operator:
    """An operation with all its settings, as frozen data."""

    @classmethod
    @lru_cache(maxsize=1024)
    def of(cls, *settings: Any, **named: Any) -> Self:
        """As the constructor, but quicker to use when the same settings come again and again."""
        return cls(*settings, **named)

    @cached_property
    def key(self) -> str:
        """Its identity for caches. As text, it remembers its hash."""
        return repr(self)

    @property
    def kind(self) -> str:
        """DNNL's name for the kind of operation, if it has one."""
        raise NotImplementedError

    @property
    def flushes_subnormals(self) -> bool:
        """Whether subnormal numbers may count as zero, so that they cannot slow it down."""
        return False

    @property
    def inputs(self) -> Names:
        return ("src",)

    @property
    def optional(self) -> Names:
        """The inputs that may be absent, here and in the passes of its gradient."""
        return ("bias",)

    @property
    def results(self) -> Names:
        return ("dst",)

    @property
    def saved(self) -> Names:
        """Further results, which only its gradient needs."""
        return ()

    @property
    def in_place(self) -> tuple[tuple[str, str], ...]:
        """Each input and result that may be the same tensor."""
        return ()

    @property
    def takes_epilogue(self) -> bool:
        """Whether its plan applies `tensors.epilogue` to dst, so that work can be fused there."""
        return False

    @property
    def gradient_takes_epilogue(self) -> bool:
        """The same for diff_src, in a pass of its gradient that writes nothing else."""
        return False

    def shapes(self, given: Shapes) -> Shapes:
        """The shapes that its tensors must have, worked out from those of the main inputs."""
        return {"dst": given["src"]}

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return types[self.inputs[0]]

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        """For a result that is an array, its axes from the outermost in memory; None for C order.

        It may follow an array of this shape and these strides: the first input or, for a
        gradient, the tensor that it belongs to.
        """
        return channels_last(len(shape)) if is_channels_last(shape, strides) else None

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        """Checks the types, and gives the tensors with the best layout in place of each `any`.

        What it refuses must not depend on the sizes, as it is not asked again for each.
        """
        common_float_type(tensors)
        return alike(tensors)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        """Adds the steps that compute the results."""
        raise NotImplementedError

    # Sizes that vary from call to call. By default none does, and each shape has its own kernel.

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        """For the tensors that have any, a name for each size that a general kernel leaves open.

        The names may depend on the ranks, but not on the sizes.
        """
        return {}

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        """For each of those sizes, the range that shares a plan with it."""
        return {name: octave(size) for name, size in sizes.items()}

    def related_sizes(self, shapes: Mapping[str, Sequence[Index]]) -> Mapping[str, Index]:
        """The sizes whose range is `RELATED`, in terms of the others."""
        return {}

    @property
    def layer_key(self) -> str:
        """Its `key`, less any setting that only repeats a size."""
        return self.key

    @property
    def run_time_settings(self) -> Mapping[str, int]:
        """Settings that `layer_key` omits. Each replaces the `run_time_constant` of its name."""
        return {}

    def simplified(self, tensors: Descs) -> Descs:
        """The same memory under fewer dims, if more shapes then share a kernel."""
        return tensors

    def specialises(self, tensors: Descs) -> bool:
        """Whether knowing the sizes gains enough to be worth a kernel."""
        return True

    # The gradient.

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (Pass(("src", "diff_dst"), ("diff_src",)),)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        """Adds the steps of the pass whose tensors these are."""
        raise NotImplementedError

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        """The gradients of some inputs, from the inputs, the results and their gradients."""
        found: dict[str, Any] = {}
        for backward, names in self._backward_for(tuple(wanted)):
            found |= apply(backward, tensors, names)
        return found

    @cached_property
    def _backward_passes(self) -> dict[Names, list[tuple[Backward, Names]]]:
        return {}

    def _backward_for(self, wanted: Names) -> list[tuple[Backward, Names]]:
        """The passes that give these gradients, and the results to ask of each."""
        if (needed := self._backward_passes.get(wanted)) is not None:
            return needed
        needed = []
        for each in self.passes:
            optional = tuple(name for name in each.may_write if name in wanted)
            if optional or any(name in wanted for name in each.writes):
                needed.append((Backward(self, each), each.writes + optional))
        return self._backward_passes.setdefault(wanted, needed)

    # For people: messages, verbose lines and the names of functions.

    @property
    def name(self) -> str:
        return f"{self.kind}_forward"

    @property
    def direction(self) -> str:
        return "forward_training"

    @property
    def settings(self) -> str:
        return ""

    def operations(self, shapes: Shapes) -> int:
        """Twice the multiply-adds of a product, as its definition counts them. Others give 0."""
        return 0

    def notation(self, shapes: Shapes) -> str:
        """The problem as benchdnn writes it."""
        return spelled_dims(next(iter(shapes.values())))


@dataclass(frozen=True)
class Backward(Operator):
    """A pass of another operator's gradient, as an operator of its own."""

    forward: Operator
    own: Pass

    @property
    def kind(self) -> str:
        return self.forward.kind

    @property
    def flushes_subnormals(self) -> bool:
        return self.forward.flushes_subnormals

    @property
    def inputs(self) -> Names:
        return self.own.reads

    @property
    def optional(self) -> Names:
        return self.forward.optional

    @property
    def results(self) -> Names:
        return self.own.writes + self.own.may_write

    @property
    def in_place(self) -> tuple[tuple[str, str], ...]:
        return (("diff_dst", "diff_src"),) if ("src", "dst") in self.forward.in_place else ()

    @property
    def takes_epilogue(self) -> bool:
        return self.forward.gradient_takes_epilogue and self.results == ("diff_src",)

    def shapes(self, given: Shapes) -> Shapes:
        return self.forward.shapes(given)

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return self.forward.result_type(name, types)

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        return self.forward.result_order(name, shape, strides)

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return self.forward.layouts(tensors, target)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        self.forward.plan_backward(schedule, tensors)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return self.forward.run_time_dims(shapes)

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        return self.forward.size_classes(sizes, shapes)

    def related_sizes(self, shapes: Mapping[str, Sequence[Index]]) -> Mapping[str, Index]:
        return self.forward.related_sizes(shapes)

    @property
    def layer_key(self) -> str:
        return f"{self.forward.layer_key} {self.own}"

    @property
    def run_time_settings(self) -> Mapping[str, int]:
        return self.forward.run_time_settings

    def simplified(self, tensors: Descs) -> Descs:
        return self.forward.simplified(tensors)

    def specialises(self, tensors: Descs) -> bool:
        return self.forward.specialises(tensors)

    @property
    def name(self) -> str:
        is_only_pass = len(self.forward.passes) == 1
        return f"{self.kind}_backward" if is_only_pass else f"{self.kind}_{self.direction}"

    @property
    def direction(self) -> str:
        return self.own.direction

    @property
    def settings(self) -> str:
        return self.forward.settings

    def operations(self, shapes: Shapes) -> int:
        return self.forward.operations(shapes) * (2 if self.direction == "backward" else 1)

    def notation(self, shapes: Shapes) -> str:
        return self.forward.notation(shapes)


@dataclass(frozen=True)
class AnyShape(Operator):
    """An operator whose tensors have one rank, and may vary in every dim."""

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {name: any_axes(len(shape)) for name, shape in shapes.items()}

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        # The three or four channels of an image are too few to loop over.
        return {name: octave(size, exact_up_to=4) for name, size in sizes.items()}


@lru_cache(maxsize=1024)
def first_equal(operator: Operator) -> Operator:
    """An equal one that has already worked out its key, where `Operator.of` cannot be used."""
    return operator
