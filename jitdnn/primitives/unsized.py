"""An operation with `RUNTIME_DIM_VAL` among its dims or strides, which each call fills in."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.target import Target
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Fields
from jitdnn.core.descriptor import MemoryDesc, describe
from jitdnn.core.errors import InvalidArgumentsError, speaking_of
from jitdnn.core.foreign_arrays import as_array
from jitdnn.core.layout import RUNTIME_DIM_VAL
from jitdnn.core.memory import memory
from jitdnn.operators.attributes import check_masks, masked_dims, post_op_operands
from jitdnn.operators.operator import Descs, Operator
from jitdnn.operators.per_call import quantities
from jitdnn.primitives.operation import DescribedProblem, OperationDesc, operation_name
from jitdnn.runtime import cache, plan_revision
from jitdnn.runtime.compiled import Compiled

_Tensor = memory | NDArray[Any]


class Unsized:
    """A call runs the kernel that a descriptor with its arguments' sizes would have.

    It keeps nothing of a call, so several threads may call it at once with different sizes.
    """

    def __init__(
        self,
        desc: OperationDesc,
        operator: Operator,
        attributes: Attributes,
        target: Target,
        plan: Fields | None,
    ) -> None:
        """Refuses what no call could make right."""
        self._desc, self._attributes, self._plan = desc, attributes, plan
        self._name, self.target = operation_name(type(desc)), target
        given = desc._tensors()
        with speaking_of(self._name):
            if plan:
                raise InvalidArgumentsError("a plan cannot be forced with run-time dims or strides")
            tensors = operator.layouts(given, target)
            self._operands = tuple(post_op_operands(attributes, tensors["dst"]))
            own = [Parameter(name, tensors[name], name not in operator.inputs) for name in given]
            own += self._operands
            # The sizes of the scales and zero points follow from those of their tensors.
            self._open = [i for i, each in enumerate(own) if each.desc.has_runtime_dims]
            for each in quantities(attributes, tensors):
                own.append(each.parameter(tensors[each.tensor].dims))
            self.parameters = tuple(own)
            _check_masks(attributes, tensors)
        self._operator, self._tensors = operator, given

    def __call__(self, values: tuple[object, ...]) -> None:
        """Runs on an array, a memory or a DLPack tensor for each parameter."""
        parts: list[object] = [self, plan_revision.current]
        tensors: list[Any] = list(values)
        for i in self._open:
            value = tensors[i]
            if isinstance(value, memory):
                parts.append(value.get_desc().identity())
                continue
            if type(value) is not np.ndarray:
                value = tensors[i] = as_array(value, f"{self._name}: {self.parameters[i].name}")
            parts += value.shape, value.strides
        key = tuple(parts)
        code = cache.primitives.find(key) or cache.primitives.add(key, self._compile(tensors))
        # It checks every argument as any primitive does, so the key need not tell all.
        code(tuple(tensors))

    def _compile(self, values: Sequence[_Tensor]) -> Compiled:
        sized = {}
        with speaking_of(self._name):
            for i in self._open:
                sized[self.parameters[i].name] = _sized(self.parameters[i], values[i])
        tensors, attributes = {**self._tensors, **sized}, self._attributes
        if self._operands:
            given = [desc for entry in attributes.post_ops for desc in entry.operands]
            names = [each.name for each in self._operands]
            attributes = attributes.with_operands(map(tensors.pop, names, given))
        problem = _SizedProblem(self._desc, self._operator, tensors, attributes, self.target)
        return Compiled(problem.lower(self._plan))


class _SizedProblem(DescribedProblem):
    """That of a descriptor with run-time dims, for the tensors of one call."""

    @property
    def desc(self) -> OperationDesc:
        sized = copy(self._desc)
        for name, tensor in self.tensors.items():
            sized._set(f"{name}_desc", tensor)
        return sized


def _check_masks(attributes: Attributes, tensors: Descs) -> None:
    """Values that are given at creation fix the dims along which they vary."""
    for name, dim in masked_dims(attributes, tensors):
        if (size := tensors[name].dims[dim]) == RUNTIME_DIM_VAL:
            raise InvalidArgumentsError(
                f"scales or zero points vary along dim {dim} of {name}, so it cannot be {size}"
            )
    check_masks(attributes, tensors)


def _sized(parameter: Parameter, value: _Tensor) -> MemoryDesc:
    """The value's descriptor, if it agrees with all that the parameter's does say."""
    name, wanted = parameter.name, parameter.desc
    if isinstance(value, memory):
        given = value.get_desc()
    elif value.dtype == wanted.data_type.numpy_dtype:
        given = describe(value)
    else:
        raise InvalidArgumentsError(
            f"{name} has type {value.dtype}, but the primitive expects "
            f"{wanted.data_type.name} ({wanted.data_type.numpy_dtype}); convert it first"
        )
    if not _has_dims(given, wanted):
        raise InvalidArgumentsError(
            f"{name} has dims {given.dims}, but the primitive expects {wanted.dims}"
        )
    if given.data_type is not wanted.data_type or not _lies_as(given, wanted):
        raise InvalidArgumentsError(
            f"{name} is {given} with strides {given.strides}, but the primitive expects {wanted} "
            f"with strides {wanted.strides}; reorder it first"
        )
    return given


def _has_dims(given: MemoryDesc, wanted: MemoryDesc) -> bool:
    if len(given.dims) != len(wanted.dims):
        return False
    for dim, size in enumerate(wanted.dims):
        if size != RUNTIME_DIM_VAL and size != given.dims[dim]:
            return False
    return True


def _lies_as(given: MemoryDesc, wanted: MemoryDesc) -> bool:
    if given.inner_blocks != wanted.inner_blocks:
        return False
    # The strides of empty tensors and of axes of 1 address nothing.
    for dim, stride in enumerate(wanted.strides):
        if (
            stride != RUNTIME_DIM_VAL
            and stride != given.strides[dim]
            and given.padded_dims[dim] > 1
        ):
            return 0 in given.dims
    return True
