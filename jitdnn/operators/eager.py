"""Runs one operator on NumPy arrays, at once. It plans the first call of each kind."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.core.attributes import Attributes
from jitdnn.core.buffers import ALIGNMENT, address_of
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.descriptor import MemoryDesc, dense, describe, described
from jitdnn.core.engine import Engine
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.core.memory import memory
from jitdnn.operators.copies import Reorder
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.lowering import Problem
from jitdnn.operators.operator import Descs, Names, Operator
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import cache, host, plan_revision
from jitdnn.runtime.compiled import Compiled, compiled
from jitdnn.runtime.lowered import Lowered

Array = NDArray[Any]
DType = np.dtype[Any]
Arrays = Mapping[str, Array | None]

# Below this many bytes, aligning a result takes longer than it saves.
_WORTH_ALIGNING = 16 << 10
_NO_ATTRIBUTES = Attributes()

# While it is set, each kernel that runs is added to this list.
watcher: ContextVar[list[Lowered] | None] = ContextVar("watcher", default=None)


class Constant(np.ndarray[Any, Any]):
    """Weights that never change, or a view of them. They keep a copy in each layout in use."""

    copies: dict[Hashable, memory]

    def __array_finalize__(self, parent: object) -> None:
        self.copies = getattr(parent, "copies", {})

    def laid_out(self, desc: MemoryDesc) -> memory:
        key = self.strides, desc.identity()
        if (copy := self.copies.get(key)) is None:
            copy, tensors = memory(desc, Engine()), {"src": describe(self), "dst": desc}
            compiled(lower(Reorder(), tensors, _NO_ATTRIBUTES))((np.asarray(self), copy))
            self.copies[key] = copy
        return copy


def apply(
    operator: Operator, tensors: Arrays, results: Names = ("dst",), dtype: DType | None = None
) -> dict[str, Array]:
    """The results of these names. Any that is in `tensors` is written there, and the rest are new.

    `dtype` replaces the type of the first result.
    """
    return prepare(operator, tensors, results, dtype).run(tensors)


def prepare(
    operator: Operator,
    tensors: Arrays,
    results: Names,
    dtype: DType | None = None,
    then: Elementwise | None = None,
) -> Call:
    """The call for arrays that lie like these. `then` is fused, and finds its operands by name."""
    parts: list[object] = [
        operator.key,
        results,
        dtype,
        then.key if then else None,
        plan_revision.current,
    ]
    for name, array in tensors.items():
        if array is not None:
            parts += name, type(array), array.shape, array.strides, array.dtype
    key = tuple(parts)
    call: Call | None = cache.primitives.find(key)
    return call or cache.primitives.add(key, Call(operator, tensors, results, dtype, then))


class Call:
    """Compiled code, with the order of its arguments and a way to allocate each result."""

    def __init__(
        self,
        operator: Operator,
        tensors: Arrays,
        results: Names,
        dtype: DType | None,
        then: Elementwise | None,
    ) -> None:
        descs, self._constants = {}, []
        for name in operator.inputs:
            if (array := tensors.get(name)) is not None:
                descs[name] = describe(array)
                if type(array) is Constant:
                    self._constants.append(name)
            elif name not in operator.optional:
                raise InvalidArgumentsError(f"{operator.name}: {name} is missing or empty")
        self.results, self._allocators = {}, {}
        for name in results:
            if (array := tensors.get(name)) is not None:
                self.results[name] = describe(array)
            else:
                own_type = dtype if name == results[0] else None
                new = self.results[name] = dense(*result_layout(operator, name, tensors, own_type))
                self._allocators[name] = allocator(new.data_type.numpy_dtype, new.dims, new.strides)
        descs |= self.results
        # Only a forward pass gains from weights in a layout of its own.
        packs = "weights" in self._constants and isinstance(operator, Weighted)
        if packs:
            descs["weights"] = described(descs["weights"].dims, descs["weights"].data_type, "any")
        attributes, operands = _NO_ATTRIBUTES, then.inputs[1:] if then else ()
        if then:
            arrays: Any = map(tensors.get, operands)
            attributes = _as_post_op(then, *map(describe, arrays))
        lowered = lower(operator, descs, attributes)
        self._packed = lowered.parameters[[*descs].index("weights")].desc if packs else None
        self._compiled = Compiled(lowered, aligned_inputs=False)
        # With these, a caller who knows that its memory suits may skip `run`.
        self.executable = self._compiled.executable
        self.in_order = itemgetter(*descs, *operands)

    def run(self, tensors: Arrays) -> dict[str, Array]:
        values: dict[str, Any] = {**tensors}
        results = {}
        for name in self.results:
            if values.get(name) is None:
                values[name] = self._allocators[name]()
            results[name] = values[name]
        for name in self._constants:
            if name == "weights" and self._packed:
                values[name] = values[name].laid_out(self._packed)
            else:
                values[name] = np.asarray(values[name])
        self._compiled(self.in_order(values))
        if (watched := watcher.get()) is not None:
            watched.append(self._compiled.lowered)
        return results


def lower(operator: Operator, tensors: Descs, attributes: Attributes) -> Lowered:
    return Problem(operator, tensors, attributes, host.host_target()).lower()


@lru_cache(maxsize=256)
def _as_post_op(then: Elementwise, *operands: MemoryDesc) -> Attributes:
    return then.as_post_op(operands)


def result_layout(
    operator: Operator, name: str, tensors: Mapping[str, Any], dtype: DType | None
) -> tuple[Ints, data_type, Ints | None]:
    """The shape, type and order of axes of a new result, beside arrays or what stands for them."""
    own = name.removeprefix("diff_")
    model = tensors.get(own)
    if model is not None:
        shape, stored = model.shape, data_type_of(model.dtype)
    else:
        model, shapes, types = tensors[operator.inputs[0]], {}, {}
        for each, array in tensors.items():
            if array is not None:
                shapes[each], types[each] = array.shape, data_type_of(array.dtype)
        shape, stored = operator.shapes(shapes)[own], operator.result_type(name, types)
    if dtype is not None:
        stored = data_type_of(dtype)
    order = None
    if len(shape) == model.ndim:
        order = operator.result_order(name, model.shape, model.strides)
    return shape, stored, tuple(order) if order else None


def allocator(dtype: DType, shape: Ints, steps: Ints) -> Callable[[], Array]:
    """Makes uninitialized arrays with a dense layout, whose strides in elements are `steps`."""
    size = prod(shape) * dtype.itemsize
    if not size:
        return partial(np.empty, shape, dtype)
    strides = tuple([step * dtype.itemsize for step in steps])
    if size < _WORTH_ALIGNING:
        return lambda: np.ndarray(shape, dtype, None, 0, strides)

    def aligned() -> Array:
        # malloc hands back pages that are already mapped, which `buffers.allocate` never does.
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT, strides)

    return aligned
