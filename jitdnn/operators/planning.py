"""Runs an operator's planner: for one problem, or for a whole size class."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from numpy.typing import NDArray

from jitdnn.codegen.index import Index, Sizes, symbol
from jitdnn.codegen.kernel import Kernel, padded_bytes
from jitdnn.codegen.target import Target
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Choice, Choices, Fields
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.operator import Descs, Operator
from jitdnn.operators.size_classes import Layout, SizeClass
from jitdnn.operators.tensors import Tensors


class Prepared(NamedTuple):
    """What a kernel takes in place of frozen weights, and the kernel that makes it from them."""

    result: Parameter
    kernel: Kernel


class Planned(NamedTuple):
    """What a schedule came to."""

    kernel: Kernel
    # The run-time values that are the same for all the problems that it serves.
    constants: Mapping[str, int]
    tables: tuple[NDArray[Any], ...]
    cycles: float
    choices: Mapping[str, Choice]
    # The decisions that affect rounding.
    order: Mapping[str, Any]
    prepared: Prepared | None

    def order_at(self, values: Mapping[str, int]) -> dict[str, Any]:
        """What those decisions come to at some run-time sizes."""
        sizes = Sizes({**values, **self.constants}, self.kernel.definitions)
        return {name: sizes.resolved(value) for name, value in self.order.items()}


@dataclass(frozen=True)
class Planning:
    """All that a plan depends on but the tensors' layouts."""

    name: str
    operator: Operator
    attributes: Attributes
    target: Target
    outputs: Collection[str]
    frozen: str | None

    def general(self, size_class: SizeClass) -> Planned:
        layouts, ranges = dict(size_class.layouts), dict(size_class.ranges)
        symbols: dict[str, Index] = {name: symbol(name) for name in ranges}
        shapes = {name.removeprefix("diff_"): own.shape(symbols) for name, own in layouts.items()}
        related = self.operator.related_sizes(shapes)
        schedule = Schedule(
            self.target, Choices({}), self.outputs, ranges, related.values(), frozen=self.frozen
        )
        return self._plan(schedule, layouts, {**symbols, **related})

    def specialised(
        self, descs: Descs, forced: Fields, order: Mapping[str, Any] | None = None
    ) -> Planned:
        schedule = Schedule(
            self.target, Choices(forced), self.outputs, kept_order=order, frozen=self.frozen
        )
        return self._plan(schedule, {name: Layout.of(desc) for name, desc in descs.items()}, {})

    def _plan(
        self, schedule: Schedule, layouts: Mapping[str, Layout], symbols: Mapping[str, Index]
    ) -> Planned:
        operator, tensors = self.operator, Tensors(schedule, layouts, symbols, self.attributes)
        operator.plan(schedule, tensors)
        schedule.choose.check_all_used()
        tensors.finish()
        names, (preparing, made) = [*layouts, *schedule.tables], schedule.preparation
        if made:
            names = [made.name if name == self.frozen else name for name in names]
        kernel = Kernel(
            self.name,
            self.target,
            flush_subnormals=operator.flushes_subnormals and self.attributes.flush_subnormals,
            sizes=tuple(sorted([*schedule.ranges, *schedule.constants])),
            tensors=tuple(names),
            steps=tuple(schedule.steps),
            works_in_place=bool(operator.in_place),
            definitions=tuple(schedule.definitions.items()),
        )
        tables, choices = tuple(schedule.tables.values()), schedule.choose.made
        constants, cycles, prepared = schedule.constants, schedule.cycles, None
        if made and self.frozen:
            # It has no run-time sizes, so its key is equal for all sizes whose plans agree.
            own = Kernel(
                f"{self.name}_preparation",
                self.target,
                kernel.flush_subnormals,
                sizes=(),
                tensors=(self.frozen, made.name),
                steps=preparing,
            )
            desc = MemoryDesc((cast(int, padded_bytes(made)),), "u8")
            prepared = Prepared(Parameter(made.name, desc, is_output=True), own)
        return Planned(kernel, constants, tables, cycles, choices, schedule.order, prepared)
