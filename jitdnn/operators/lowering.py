"""From an operator and its tensors to a kernel, under the forced, the tuned or the default plan."""

from contextlib import suppress
from dataclasses import dataclass

from jitdnn.codegen.kernel import Kernel
from jitdnn.codegen.target import Target
from jitdnn.core.arguments import Parameter, check_writable_layout
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Choices, Fields
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError, speaking_of
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.attributes import post_op_operands
from jitdnn.operators.operator import Descs, Operator, Shapes
from jitdnn.operators.tensors import Tensors
from jitdnn.runtime import tuning_records
from jitdnn.runtime.lowered import Label, Lowered, Origin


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
        """With None, a tuned plan is used if there is one."""
        if forced:
            return self._lower(forced, "forced")
        tuned = tuning_records.load(self.cache_key, self.target) if forced is None else None
        if tuned is None:
            return self._lower({}, "default")
        with suppress(InvalidArgumentsError, UnimplementedError):
            return self._lower(tuned, "tuned")
        # Another release or instruction set made the record. Some of its fields may still apply.
        default = self._lower({}, "default")
        if shared := {field: tuned[field] for field in tuned if field in default.choices}:
            with suppress(InvalidArgumentsError, UnimplementedError):
                return self._lower(shared, "tuned")
        return default

    def _lower(self, forced: Fields, origin: Origin) -> Lowered:
        operator, name = self.operator, self.label.name
        with speaking_of(name):
            parameters = self._parameters()
            outputs = {each.name for each in parameters if each.is_output}
            schedule = Schedule(self.target, Choices(forced), outputs)
            tensors = Tensors(schedule, parameters, self.attributes)
            operator.plan(schedule, tensors)
            schedule.choose.check_all_used()
            tensors.clear_padding()
        kernel = Kernel(
            name,
            self.target,
            flush_subnormals=operator.flushes_subnormals and self.attributes.flush_subnormals,
            sizes=tuple(sorted(schedule.sizes)),
            tensors=(*(each.name for each in parameters), *schedule.tables),
            steps=tuple(schedule.steps),
            works_in_place=bool(operator.in_place),
        )
        return Lowered(
            self.label,
            parameters,
            operator.in_place,
            kernel,
            schedule.sizes,
            tuple(schedule.tables.values()),
            costs.useful_workers(schedule.cycles),
            schedule.choose.made,
            origin,
            self.cache_key,
            self.lower,
        )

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
        return tuple(parameters)


def shapes_of(tensors: Descs) -> Shapes:
    """A gradient stands in for its tensor, if that is not there."""
    shapes = {name.removeprefix("diff_"): desc.dims for name, desc in tensors.items()}
    return shapes | {name: desc.dims for name, desc in tensors.items() if name in shapes}
