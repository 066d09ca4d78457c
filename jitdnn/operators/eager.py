"""Runs one operator on NumPy arrays, at once. It plans the first call of each kind."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.core.attributes import Attributes
from jitdnn.core.buffers import ALIGNMENT, address_of
from jitdnn.core.data_types import as_data_type
from jitdnn.core.descriptor import MemoryDesc, describe
from jitdnn.core.engine import Engine
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import dense_layout
from jitdnn.core.memory import memory
from jitdnn.operators.cache_keys import operator_key
from jitdnn.operators.copies import Reorder
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.lowering import Problem, shapes_of
from jitdnn.operators.operator import Descs, Names, Operator
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import cache, host, tuning_records
from jitdnn.runtime.compiled import Compiled, compiled
from jitdnn.runtime.lowered import Label, Lowered

Array = NDArray[Any]
DType = np.dtype[Any]
Arrays = Mapping[str, Array | None]

# Below this many bytes, aligning a result takes longer than it saves.
_WORTH_ALIGNING = 16 << 10

# While it is set, each kernel that runs is added to this list.
watcher: ContextVar[list[Lowered] | None] = ContextVar("watcher", default=None)


class Constant(np.ndarray[Any, Any]):
    """Weights that never change, or a view of them. They keep a copy in each layout in use."""

    copies: dict[Hashable, memory]

    def __array_finalize__(self, parent: object) -> None:
        self.copies = getattr(parent, "copies", {})

    def laid_out(self, desc: MemoryDesc) -> memory:
        key = self.strides, desc.identity()
        if key not in self.copies:
            copy, tensors = memory(desc, Engine()), {"src": describe(self), "dst": desc}
            compiled(lower(Reorder(), tensors, Attributes()))((np.asarray(self), copy))
            self.copies[key] = copy
        return self.copies[key]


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
        tuning_records.revision,
    ]
    for name, array in tensors.items():
        if array is not None:
            parts += name, type(array), array.shape, array.strides, array.dtype
    key = tuple(parts)
    return cache.primitives.find(key) or cache.primitives.get_or_create(
        key, partial(Call, operator, tensors, results, dtype, then)
    )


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
        arrays = {name: array for name, array in tensors.items() if array is not None}
        for name in operator.inputs:
            if name not in arrays and name not in operator.optional:
                raise InvalidArgumentsError(f"{operator.name}: {name} is missing or empty")
        inputs = {name: describe(arrays[name]) for name in operator.inputs if name in arrays}
        self._constants = [name for name in inputs if type(arrays[name]) is Constant]
        # Only a forward pass gains from weights in a layout of its own.
        self._packs = isinstance(operator, Weighted) and "weights" in self._constants
        if self._packs:
            inputs["weights"] = MemoryDesc(inputs["weights"].dims, arrays["weights"].dtype, "any")
        self.results = {
            name: _result(operator, name, arrays, dtype if name == results[0] else None)
            for name in results
        }
        operands = then.inputs[1:] if then else ()
        attributes = (
            then.as_post_op([describe(arrays[n]) for n in operands]) if then else Attributes()
        )
        lowered = lower(operator, inputs | self.results, attributes)
        self._compiled = Compiled(lowered, aligned_inputs=False)
        self._layouts = {parameter.name: parameter.desc for parameter in lowered.parameters}
        self._in_order = itemgetter(*inputs, *results, *operands)
        self._allocators = {name: _allocator(desc) for name, desc in self.results.items()}

    def run(self, tensors: Arrays) -> dict[str, Array]:
        values: dict[str, Any] = {**tensors}
        results = {}
        for name, allocate in self._allocators.items():
            if values.get(name) is None:
                values[name] = allocate()
            results[name] = values[name]
        for name in self._constants:
            values[name] = np.asarray(values[name])
        if self._packs:
            weights: Any = tensors["weights"]
            values["weights"] = weights.laid_out(self._layouts["weights"])
        self._compiled(self._in_order(values))
        if (watched := watcher.get()) is not None:
            watched.append(self._compiled.lowered)
        return results


def lower(operator: Operator, tensors: Descs, attributes: Attributes) -> Lowered:
    problem = operator.notation(shapes_of(tensors))
    words = operator.name, operator.kind, operator.direction, str(attributes), operator.settings
    key = operator_key(operator, tensors, attributes)
    return Problem(
        operator, tensors, attributes, host.host_target(), Label(*words, problem), key
    ).lower()


def _result(
    operator: Operator, name: str, arrays: Mapping[str, Array], dtype: DType | None
) -> MemoryDesc:
    if name in arrays:
        return describe(arrays[name])
    own = name.removeprefix("diff_")
    if own in arrays:
        model = arrays[own]
        shape, stored = model.shape, as_data_type(model.dtype)
    else:
        model = arrays[operator.inputs[0]]
        shape = operator.shapes({name: array.shape for name, array in arrays.items()})[own]
        types = {name: as_data_type(array.dtype) for name, array in arrays.items()}
        stored = operator.result_type(name, types)
    order: Sequence[int] | None = None
    if len(shape) == model.ndim:
        order = operator.result_order(name, model.shape, model.strides)
    strides = dense_layout(shape, order or range(len(shape)), ())[1]
    return MemoryDesc(shape, stored if dtype is None else dtype, strides)


def _allocator(desc: MemoryDesc) -> Callable[[], Array]:
    """Makes uninitialized arrays with a strided layout."""
    shape, dtype, size = desc.dims, desc.data_type.numpy_dtype, desc.get_size()
    strides = tuple(step * dtype.itemsize for step in desc.strides)
    if not prod(shape):
        return partial(np.empty, shape, dtype)
    if size < _WORTH_ALIGNING:
        return lambda: np.ndarray(shape, dtype, None, 0, strides)

    def aligned() -> Array:
        # malloc hands back pages that are already mapped, which `buffers.allocate` never does.
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT, strides)

    return aligned
