"""Runs an operator's planner: for one problem, or for a whole size class."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jitdnn.codegen.index import Index, Sizes, symbol
from jitdnn.codegen.kernel import Kernel
from jitdnn.codegen.target import Target
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Choice, Choices, Fields
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.operator import Descs, Operator
from jitdnn.operators.size_classes import Layout, SizeClass
from jitdnn.operators.tensors import Tensors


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

    def general(self, size_class: SizeClass) -> Planned:
        layouts, ranges = dict(size_class.layouts), dict(size_class.ranges)
        symbols: dict[str, Index] = {name: symbol(name) for name in ranges}
        shapes = {name.removeprefix("diff_"): own.shape(symbols) for name, own in layouts.items()}
        related = self.operator.related_sizes(shapes)
        schedule = Schedule(self.target, Choices({}), self.outputs, ranges, related.values())
        return self._plan(schedule, layouts, {**symbols, **related})

    def specialised(
        self, descs: Descs, forced: Fields, order: Mapping[str, Any] | None = None
    ) -> Planned:
        schedule = Schedule(self.target, Choices(forced), self.outputs, kept_order=order)
        return self._plan(schedule, {name: Layout.of(desc) for name, desc in descs.items()}, {})

    def _plan(
        self, schedule: Schedule, layouts: Mapping[str, Layout], symbols: Mapping[str, Index]
    ) -> Planned:
        operator, tensors = self.operator, Tensors(schedule, layouts, symbols, self.attributes)
        operator.plan(schedule, tensors)
        schedule.choose.check_all_used()
        tensors.clear_padding()
        kernel = Kernel(
            self.name,
            self.target,
            flush_subnormals=operator.flushes_subnormals and self.attributes.flush_subnormals,
            sizes=tuple(sorted([*schedule.ranges, *schedule.constants])),
            tensors=(*layouts, *schedule.tables),
            steps=tuple(schedule.steps),
            works_in_place=bool(operator.in_place),
            definitions=tuple(schedule.definitions.items()),
        )
        tables, choices = tuple(schedule.tables.values()), schedule.choose.made
        return Planned(kernel, schedule.constants, tables, schedule.cycles, choices, schedule.order)
