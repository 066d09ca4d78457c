"""From an operator and its tensors to a kernel: specialised for the sizes, or general.

The first sizes that a layer sees get a kernel in which they are constants. All others run on the
general kernel of their size class. The class fixes the order of every sum, and a specialised kernel
keeps to it, so both give the same bits.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import repeat
from math import prod
from typing import NamedTuple

from jitdnn.codegen.target import Target
from jitdnn.core.arguments import Parameter, check_writable_layout
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Fields
from jitdnn.core.descriptor import MemoryDesc, measures_of, outline_of
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError, speaking_of
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import OrderUnavailable
from jitdnn.operators.attributes import check_masks, grouped_dims, masked_dims, post_op_operands
from jitdnn.operators.cache_keys import operator_key
from jitdnn.operators.operator import Descs, Operator, Shapes
from jitdnn.operators.per_call import quantities
from jitdnn.operators.planning import Planned, Planning
from jitdnn.operators.size_classes import DimNames, Family, SizeClass
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import cache, tuning_records, warming
from jitdnn.runtime.lowered import Label, Lowered, Origin, Wish

_ABSENT = MemoryDesc()


class _Class(NamedTuple):
    """What the problems of a size class share."""

    size_class: SizeClass
    general: Planned
    largest_tensors: Mapping[tuple[str, ...], int]
    # All but the layouts and the sizes that may vary. As text, it remembers its hash.
    layer: str

    def share_of_largest(self, values: Mapping[str, int]) -> float:
        """Roughly how much work a problem is, beside the largest in the class."""
        share = 1.0
        for names, largest in self.largest_tensors.items():
            share = min(share, prod(map(values.__getitem__, names)) / largest)
        return share


class Problem:
    """All that a kernel is made for. `tensors` has the inputs and then the results.

    Every new size makes one, so what only people and tuning records need waits until they ask.

    `frozen` names weights that are the same in every call. The caller must then run the kernel's
    `preparation` on them, if it has one.
    """

    def __init__(
        self,
        operator: Operator,
        tensors: Descs,
        attributes: Attributes,
        target: Target,
        frozen: str | None = None,
    ) -> None:
        self.operator, self.tensors = operator, tensors
        self.attributes, self.target, self.frozen = attributes, target, frozen

    @property
    def name(self) -> str:
        return self.operator.name

    @cached_property
    def label(self) -> Label:
        operator = self.operator
        words = operator.kind, operator.direction, str(self.attributes), operator.settings
        return Label(self.name, *words, operator.notation(shapes_of(self.tensors)))

    @cached_property
    def cache_key(self) -> str:
        return operator_key(self.operator, self.tensors, self.attributes, self.frozen)

    def identity(self) -> Hashable:
        return self.operator.key, tuple(self.tensors.items()), self.attributes, self.frozen

    def lower(self, forced: Fields | None = None, wish: Wish = None) -> Lowered:
        """With None for `forced`, a tuned plan is used if there is one."""
        with speaking_of(self.name):
            self._lay_out()
            if forced:
                return self._forced(forced, "forced")
            if forced is None and tuning_records.exist():
                tuned = tuning_records.load(self.cache_key, self.target)
                if tuned is not None:
                    return self._tuned(tuned)
            return self._default(wish)

    def _tuned(self, tuned: Fields) -> Lowered:
        with suppress(InvalidArgumentsError, UnimplementedError):
            return self._forced(tuned, "tuned")
        # Another release or instruction set made the record. Some of its fields may still apply.
        default = self._default("specialised")
        if shared := {field: tuned[field] for field in tuned if field in default.choices}:
            with suppress(InvalidArgumentsError, UnimplementedError):
                return self._forced(shared, "tuned")
        return default

    def _forced(self, forced: Fields, origin: Origin) -> Lowered:
        """A plan that was read from a default kernel gives that kernel, or its specialised twin."""
        default = self._default("specialised")
        if forced.items() <= default.plan.items():
            return replace(default, origin=origin)
        try:
            return self._for_these_sizes(self._planning().specialised(self._descs, forced), origin)
        except InvalidArgumentsError:
            general = self._default("general")
            if forced.items() <= general.plan.items():
                return replace(general, origin=origin)
            raise

    def _default(self, wish: Wish) -> Lowered:
        measures: list[int] = []
        for desc in self._descs.values():
            measures += measures_of(desc)
        family = self._family()
        sizes = family.sizes(measures)
        ranges = self.operator.size_classes(sizes, self._shapes)
        if (found := family.classify(measures, ranges)) is None:
            return self._for_these_sizes(self._planning().specialised(self._descs, {}), "default")
        key, values = found
        own: _Class = cache.plans.find(key) or cache.plans.get_or_create(
            key, partial(self._class, family, measures, ranges)
        )
        sizes |= values
        if self._may_specialise(own.layer, sizes, wish):
            order = own.general.order_at(values)
            with suppress(OrderUnavailable):
                planned = self._planning().specialised(self._descs, {}, order)
                if wish == "specialised" or warming.may_specialise(own.layer, planned.kernel):
                    return self._for_these_sizes(planned, "default")
        lowered = self._lowered(own.general, values, own.share_of_largest(values), "default")
        if warming.is_recording():
            warming.note_general(lowered, own.layer, sizes, own.size_class.interval(values))
        return lowered

    def _for_these_sizes(self, specialised: Planned, origin: Origin) -> Lowered:
        lowered = self._lowered(specialised, {}, 1, origin)
        warming.note_specialised(lowered)
        return lowered

    def _family(self) -> Family:
        descs, target = self._descs, self.target
        # The entry holds the target, so that its id stays its own. Its hash would take long.
        key = (
            self.name,
            self.operator.layer_key,
            self._unsized_attributes(),
            id(target),
            self.frozen,
            *descs,
            *map(outline_of, descs.values()),
        )
        entry: tuple[Family, Target] | None = cache.families.find(key)
        if entry is None:
            family = Family(descs, self._dim_names(), self._fixed_dims())
            entry = cache.families.get_or_create(key, lambda: (family, target))
        return entry[0]

    def _class(
        self, family: Family, measures: Sequence[int], ranges: Mapping[str, range]
    ) -> _Class:
        size_class = family.size_class(measures, ranges)
        settings = self.name, self.operator.layer_key, self._unsized_attributes(), self.target
        layer = repr((*settings, *family.fixed_dims(measures), *filter(None, [self.frozen])))
        general = self._planning().general(size_class)
        return _Class(size_class, general, size_class.largest_tensors(), layer)

    def _may_specialise(self, layer: str, sizes: dict[str, int], wish: Wish) -> bool:
        if not self.operator.specialises(self._descs):
            return False
        if wish in ("specialised", "general"):
            return wish == "specialised"
        if warming.is_recording():
            return False
        if wish == "fixed":
            return True
        first = cache.first_sizes.find(layer) or cache.first_sizes.get_or_create(layer, sizes.copy)
        return first == sizes

    def _planning(self) -> Planning:
        self.operator.layouts(self.tensors, self.target)  # It checks the types.
        outputs = {each.name for each in self._parameters if each.is_output}
        return Planning(
            self.name, self.operator, self.attributes, self.target, outputs, self.frozen
        )

    def _lowered(
        self, planned: Planned, values: Mapping[str, int], share: float, origin: Origin
    ) -> Lowered:
        """`share` is the problem's part of the work that the plan was estimated for."""
        settings = self.operator.run_time_settings if values else {}
        parameters, preparation = self._parameters, None
        if planned.prepared:
            result, kernel = planned.prepared
            [weights] = (each for each in parameters if each.name == self.frozen)
            taken = result._replace(is_output=False)
            parameters = tuple(taken if each is weights else each for each in parameters)
            workers = costs.useful_workers(costs.copy_cycles(self.target, result.desc.get_size()))
            preparation = Lowered(self, (weights, result), (), kernel, {}, (), workers, {}, origin)
        return Lowered(
            self,
            parameters,
            self.operator.in_place,
            planned.kernel,
            {**values, **planned.constants, **settings},
            planned.tables,
            costs.useful_workers(planned.cycles * share),
            planned.choices,
            origin,
            preparation,
        )

    @property
    def _finished(self) -> str:
        """The result that post-ops apply to."""
        return "diff_src" if "diff_src" in self.tensors else "dst"

    def _dim_names(self) -> dict[str, DimNames]:
        """Gradients and scales vary as their tensors do, and post-ops' operands as their result."""
        own, names = self.operator.run_time_dims(self._shapes), {}
        owners = {each.name: each.tensor for each in quantities(self.attributes, self.tensors)}
        for name in self._descs:
            owner = name if name in self.tensors else owners.get(name, self._finished)
            model = owner.removeprefix("diff_")
            if model in own:
                names[name] = own[model]
        return names

    def _fixed_dims(self) -> list[tuple[str, int]]:
        attributes, tensors = self.attributes, self.tensors
        return masked_dims(attributes, tensors) + grouped_dims(attributes, tensors)

    def _unsized_attributes(self) -> Attributes:
        """Without the post-ops' tensors, which are among the parameters."""
        if len(self._parameters) == len(self.tensors):
            return self.attributes
        return self.attributes.with_operands(repeat(_ABSENT))

    def _with_layouts(self) -> Descs:
        """The plan has no say in them, so that tuning never outdates a copy of the weights."""
        operator, tensors, target = self.operator, self.tensors, self.target
        others = [outline_of(desc) for name, desc in tensors.items() if name != "weights"]
        is_plain = all(each.is_dense and not each.inner_blocks for each in others)
        if not (isinstance(operator, Weighted) and is_plain):
            return operator.layouts(tensors, target)
        # Only the weights are open. Their layout follows the order of the others, not the sizes.
        key = operator.key, id(target), tensors["weights"], *tensors, *others
        entry = cache.weights_layouts.find(key) or cache.weights_layouts.add(
            key, (operator.layouts(tensors, target)["weights"], target)
        )
        return {**tensors, "weights": entry[0]}

    def _lay_out(self) -> None:
        """Finds the parameters, and the tensors as the kernel takes them.

        Generated code trusts the shapes, so they are checked here whoever the caller is. The types
        are checked when a plan is made, and a problem finds only a plan that was made for its own.
        """
        operator, tensors, attributes = self.operator, self.tensors, self.attributes
        shapes = shapes_of(tensors)
        expected, inputs = operator.shapes(shapes), operator.inputs
        for desc in tensors.values():
            if not desc.strides:
                tensors = self._with_layouts()
                break
        parameters, descs = [], {}
        for name in self.tensors:
            desc = descs[name] = tensors[name]
            if (dims := expected.get(name.removeprefix("diff_"), desc.dims)) != desc.dims:
                raise InvalidArgumentsError(
                    f"{name} has dims {desc.dims}, but the other tensors give {dims}"
                )
            if is_output := name not in inputs:
                check_writable_layout(name, desc)
            parameters.append(Parameter(name, desc, is_output))
        if attributes.post_ops:
            for operand in post_op_operands(attributes, tensors[self._finished]):
                parameters.append(operand)
                descs[operand.name] = operand.desc
        is_masked = False
        if attributes.has_scales or attributes.has_quantization:
            check_masks(attributes, tensors)
            for each in quantities(attributes, tensors):
                parameters.append(each.parameter(tensors[each.tensor].dims))
                descs[each.name] = each.desc(tensors[each.tensor].dims)
            is_masked = bool(self._fixed_dims())
        taken = descs if is_masked else operator.simplified(descs)
        if taken is not descs or len(descs) > len(tensors):
            shapes = shapes_of(taken)
        self._parameters, self._descs, self._shapes = tuple(parameters), taken, shapes


def shapes_of(tensors: Descs) -> Shapes:
    """A gradient stands in for its tensor, if that is not there."""
    shapes = {}
    for name, desc in tensors.items():
        own = name.removeprefix("diff_")
        if own == name or own not in shapes:
            shapes[own] = desc.dims
    return shapes
