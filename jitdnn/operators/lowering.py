"""From an operator and its tensors to a kernel: specialised for the sizes, or general.

The first sizes that a layer sees get a kernel in which they are constants. All others run on the
general kernel of their size class. The class fixes the order of every sum, and a specialised kernel
keeps to it, so both give the same bits.
"""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jitdnn.codegen.index import Index, Sizes, symbol
from jitdnn.codegen.kernel import Kernel
from jitdnn.codegen.target import Target
from jitdnn.core.arguments import Parameter, check_writable_layout
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Choice, Choices, Fields
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError, speaking_of
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import OrderUnavailable, Schedule
from jitdnn.operators.attributes import check_masks, masked_dims, post_op_operands
from jitdnn.operators.operator import Descs, Operator, Shapes
from jitdnn.operators.size_classes import DimNames, Layout, SizeClass, classify, named_sizes
from jitdnn.operators.tensors import Tensors
from jitdnn.runtime import cache, tuning_records, warming
from jitdnn.runtime.lowered import Label, Lowered, Origin


class _Planned(NamedTuple):
    """What a schedule came to."""

    kernel: Kernel
    # The run-time values that are the same for all the problems that it serves.
    constants: Mapping[str, int]
    tables: tuple[NDArray[Any], ...]
    cycles: float
    choices: Mapping[str, Choice]
    order: Mapping[str, Any]


@dataclass(frozen=True)
class Problem:
    """All that a kernel is made for. `tensors` has the inputs and then the results."""

    operator: Operator
    tensors: Descs
    attributes: Attributes
    target: Target
    label: Label
    cache_key: str

    def lower(self, forced: Fields | None = None) -> Lowered:
        """With None, a tuned plan is used if there is one, and a general kernel if sizes vary."""
        with speaking_of(self.label.name):
            if forced:
                return self._forced(forced, "forced")
            if forced is not None:
                return self._default(may_generalize=False)
            tuned = tuning_records.load(self.cache_key, self.target)
            return self._default(may_generalize=True) if tuned is None else self._tuned(tuned)

    def _tuned(self, tuned: Fields) -> Lowered:
        with suppress(InvalidArgumentsError, UnimplementedError):
            return self._forced(tuned, "tuned")
        # Another release or instruction set made the record. Some of its fields may still apply.
        default = self._default(may_generalize=False)
        if shared := {field: tuned[field] for field in tuned if field in default.choices}:
            with suppress(InvalidArgumentsError, UnimplementedError):
                return self._forced(shared, "tuned")
        return default

    def _forced(self, forced: Fields, origin: Origin) -> Lowered:
        """A plan that was read from a default kernel, specialised or general, gives that kernel."""
        default = self._default(may_generalize=False)
        if forced.items() <= default.plan.items():
            return replace(default, origin=origin)
        try:
            return self._for_these_sizes(self._specialised(forced, order=None), origin)
        except InvalidArgumentsError:
            general = self._default(may_generalize=True, may_specialise=False)
            if forced.items() <= general.plan.items():
                return replace(general, origin=origin)
            raise

    def _for_these_sizes(self, specialised: _Planned, origin: Origin) -> Lowered:
        lowered = self._lowered(specialised, {}, 1, origin)
        warming.note_specialised(lowered)
        return lowered

    def _default(self, may_generalize: bool, may_specialise: bool = True) -> Lowered:
        names = self._dim_names()
        sizes = named_sizes(self._descs, names, masked_dims(self.attributes, self.tensors))
        ranges = self.operator.size_classes(sizes, shapes_of(self._descs))
        if (found := classify(self._descs, names, ranges)) is None:
            return self._for_these_sizes(self._specialised({}, order=None), "default")
        (size_class, values), layer = found, self._layer(names, sizes)
        general = cache.plans.get_or_create((layer, size_class), lambda: self._general(size_class))
        if may_specialise and self._may_specialise(layer, sizes | values, may_generalize):
            known = Sizes({**values, **general.constants}, general.kernel.definitions)
            order = {name: known.resolved(value) for name, value in general.order.items()}
            with suppress(OrderUnavailable):
                specialised = self._specialised({}, order)
                if not may_generalize or warming.may_specialise(layer, specialised.kernel):
                    return self._for_these_sizes(specialised, "default")
        lowered = self._lowered(general, values, size_class.share_of_largest(values), "default")
        warming.note_general(lowered, layer, sizes | values, size_class)
        return lowered

    def _may_specialise(
        self, layer: Hashable, sizes: Mapping[str, int], may_generalize: bool
    ) -> bool:
        if not self.operator.specialises(self._descs):
            return False
        if not may_generalize:
            return True
        if warming.is_recording():
            return False
        return cache.first_sizes.get_or_create(layer, lambda: sizes) == sizes

    def _general(self, size_class: SizeClass) -> _Planned:
        layouts, ranges = dict(size_class.layouts), dict(size_class.ranges)
        symbols: dict[str, Index] = {name: symbol(name) for name in ranges}
        shapes = {name.removeprefix("diff_"): own.shape(symbols) for name, own in layouts.items()}
        symbols |= self.operator.related_sizes(shapes)
        return self._plan(layouts, symbols, Schedule(self.target, Choices({}), ranges))

    def _specialised(self, forced: Fields, order: Mapping[str, Any] | None) -> _Planned:
        layouts = {name: Layout.of(desc) for name, desc in self._descs.items()}
        return self._plan(layouts, {}, Schedule(self.target, Choices(forced), kept_order=order))

    def _plan(
        self, layouts: Mapping[str, Layout], symbols: Mapping[str, Index], schedule: Schedule
    ) -> _Planned:
        operator = self.operator
        schedule.outputs = {each.name for each in self._parameters if each.is_output}
        tensors = Tensors(schedule, layouts, symbols, self.attributes)
        operator.plan(schedule, tensors)
        schedule.choose.check_all_used()
        tensors.clear_padding()
        kernel = Kernel(
            self.label.name,
            self.target,
            flush_subnormals=operator.flushes_subnormals and self.attributes.flush_subnormals,
            sizes=tuple(sorted([*schedule.ranges, *schedule.constants])),
            tensors=(*layouts, *schedule.tables),
            steps=tuple(schedule.steps),
            works_in_place=bool(operator.in_place),
            definitions=tuple(schedule.definitions.items()),
        )
        tables, choices = tuple(schedule.tables.values()), schedule.choose.made
        return _Planned(
            kernel, schedule.constants, tables, schedule.cycles, choices, schedule.order
        )

    def _lowered(
        self, planned: _Planned, values: Mapping[str, int], share: float, origin: Origin
    ) -> Lowered:
        """`share` is the problem's part of the work that the plan was estimated for."""
        return Lowered(
            self.label,
            self._parameters,
            self.operator.in_place,
            planned.kernel,
            {**values, **planned.constants},
            planned.tables,
            costs.useful_workers(planned.cycles * share),
            planned.choices,
            origin,
            self.cache_key,
            self.lower,
        )

    def _dim_names(self) -> dict[str, DimNames]:
        """Gradients vary as their tensors do, and the operands of post-ops as dst does."""
        own, names = self.operator.run_time_dims(shapes_of(self._descs)), {}
        for name in self._descs:
            model = name.removeprefix("diff_") if name in self.tensors else "dst"
            if model in own:
                names[name] = own[model]
        return names

    def _layer(self, names: Mapping[str, DimNames], sizes: Mapping[str, int]) -> Hashable:
        """All of the problem but its layouts and the sizes that may vary."""
        attributes, fixed = self.attributes, []
        if any(entry.operands for entry in attributes.post_ops):
            chain = tuple(replace(entry, operands=()) for entry in attributes.post_ops)
            attributes = replace(attributes, post_ops=chain)
        for tensor, desc in self._descs.items():
            dims = list[int | str](desc.dims)
            for dim, name in enumerate(names.get(tensor, ())):
                if name and name in sizes:
                    dims[dim] = name
            fixed.append((tensor, desc.data_type, *dims))
        return self.label.name, self.operator.layer_key, attributes, self.target, *fixed

    @cached_property
    def _descs(self) -> dict[str, MemoryDesc]:
        """The tensors as the kernel takes them."""
        descs = {parameter.name: parameter.desc for parameter in self._parameters}
        if masked_dims(self.attributes, self.tensors):
            return descs
        return dict(self.operator.simplified(descs))

    @cached_property
    def _parameters(self) -> tuple[Parameter, ...]:
        """Generated code trusts the shapes, so they are checked here whoever the caller is."""
        operator, parameters = self.operator, []
        expected = operator.shapes(shapes_of(self.tensors))
        # The plan has no say in layouts, so that tuning never outdates a copy of the weights.
        laid_out = operator.layouts(self.tensors, self.target)
        for name in self.tensors:
            desc, is_output = laid_out[name], name not in operator.inputs
            if (dims := expected.get(name.removeprefix("diff_"), desc.dims)) != desc.dims:
                raise InvalidArgumentsError(
                    f"{name} has dims {desc.dims}, but the other tensors give {dims}"
                )
            if is_output:
                check_writable_layout(name, desc)
            parameters.append(Parameter(name, desc, is_output))
        if self.attributes.post_ops:
            parameters += post_op_operands(self.attributes, laid_out["dst"])
        check_masks(self.attributes, self.tensors)
        return tuple(parameters)


def shapes_of(tensors: Descs) -> Shapes:
    """A gradient stands in for its tensor, if that is not there."""
    shapes = {name.removeprefix("diff_"): desc.dims for name, desc in tensors.items()}
    return shapes | {name: desc.dims for name, desc in tensors.items() if name in shapes}
