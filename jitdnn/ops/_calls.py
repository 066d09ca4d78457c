"""Plans each shape once, and then runs its primitive with little overhead."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from jitdnn.core.arguments import at_any_address
from jitdnn.core.layout import Ints
from jitdnn.core.memory import memory
from jitdnn.ops._arguments import Array, checked_out, kernel_may_write
from jitdnn.ops._layouts import allocator
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.runtime import cache, settings, tuning_records
from jitdnn.runtime.shortcut import Shortcut

Planner = TypeVar("Planner", bound=Callable[..., Any])

_plans: dict[Hashable, Any] = {}


def per_shape(planner: Planner) -> Planner:
    """Remembers a function of arrays and hashable values by the arrays' shapes, strides and types.

    So it must not read or keep their elements. It is the place for checks on shapes, which then
    cost nothing on later calls. Arguments go by position.
    """

    @wraps(planner)
    def remembered(*arguments: Any) -> Any:
        parts: list[Hashable] = [planner, tuning_records.revision]
        for each in arguments:
            parts.append(
                (each.shape, each.strides, each.dtype) if type(each) is np.ndarray else each
            )
        plan = _plans.get(key := tuple(parts))
        if plan is None:
            plan = _plans[key] = planner(*arguments)
            for oldest in list(_plans)[: max(0, len(_plans) - cache.primitives.capacity)]:
                _plans.pop(oldest, None)
        return plan

    return cast(Planner, remembered)


class Call:
    """A planned primitive that takes its tensors by position, and allocates its outputs.

    Only the primitive cache keeps its code alive, so clearing or shrinking that cache frees it.
    """

    def __init__(self, kind: type[primitive], pd: PrimitiveDesc) -> None:
        self.pd, self._kind = pd, kind
        parameters = pd._lowered.parameters
        self._keys = [parameter.key for parameter in parameters]
        self._outputs = [parameter.desc for parameter in parameters if parameter.is_output]
        self._allocators = [allocator(desc) for desc in self._outputs]
        self._first_output = self._keys.index(pd.outputs[0])
        self._shortcut: Callable[[], Shortcut | None] = lambda: None

    def __call__(self, *inputs: Array | memory | None) -> list[Array]:
        """New arrays for `pd.outputs`, from values for `pd.inputs`. Each None is passed over."""
        outputs = [allocate() for allocate in self._allocators]
        self._run_into(outputs, inputs)
        return outputs

    def result(self, op: str, shape: Ints, out: object, *inputs: Array | memory | None) -> Array:
        """The first output, reshaped to `shape`, in the caller's `out` unless that is None."""
        if out is None:
            first = self(*inputs)[0]
            return first if first.shape == shape else first.reshape(shape)
        checked = checked_out(op, out, shape, self._outputs[0].data_type.numpy_dtype)
        if (view := self._as_first_output(checked, inputs)) is None:
            np.copyto(checked, self(*inputs)[0].reshape(shape))
        else:
            self._run_into([view, *(allocate() for allocate in self._allocators[1:])], inputs)
        return checked

    def run(self, *values: object) -> None:
        """Runs on the inputs, then the outputs, then the tensors of any post-ops."""
        shortcut = self._shortcut()
        if shortcut is None or settings.verbose_level() or not shortcut.run_in_order(values):
            made = self._kind(self.pd)
            if made._shortcut is not None:
                self._shortcut = weakref.ref(made._shortcut)
            made(dict(zip(self._keys, map(at_any_address, values), strict=True)))

    def _run_into(self, outputs: list[Array], inputs: tuple[object, ...]) -> None:
        values = [value for value in inputs if value is not None]
        values[self._first_output : self._first_output] = outputs
        self.run(*values)

    def _as_first_output(self, out: Array, inputs: tuple[object, ...]) -> Array | None:
        """A view of `out` that the kernel can write, if it has the planned layout to itself."""
        desc = self._outputs[0]
        if not kernel_may_write(out, inputs):
            return None
        with suppress(ValueError):  # No view has these dims.
            view = np.asarray(out).reshape(desc.dims, copy=False)
            axes = zip(desc.dims, view.strides, desc.strides, strict=True)
            if all(size == 1 or got == step * view.itemsize for size, got, step in axes):
                return view
        return None
