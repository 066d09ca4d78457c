"""Applies an operator for an op: to arrays or tracked values, and into the caller's `out`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import Ints
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, trace_of
from jitdnn.operators import eager
from jitdnn.operators.eager import Array, DType
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.operator import Names, Operator
from jitdnn.ops._arguments import checked_out
from jitdnn.ops._tape import Tracked
from jitdnn.runtime.lowered import Lowered


def apply(
    op: str,
    operator: Operator,
    tensors: Mapping[str, Any],
    out: object = None,
    shape: Ints | None = None,
    dtype: DType | None = None,
    then: Elementwise | None = None,
    others: Names = (),
) -> list[Array]:
    """The operator's first result, with any `shape`, `dtype` and place in `out`; then `others`.

    `then` is fused. Under `vjp` its input is not kept, so its result must show its slope, as a
    ReLU's does.
    """
    name, arrays, wanted, sources = operator.results[0], {**tensors}, [], []
    for each, value in tensors.items():
        if type(value) is Tracked:
            arrays[each] = value.value
            wanted.append(f"diff_{each}")
            sources.append(value)
        elif type(value) is Tracer:
            return _traced(op, operator, tensors, out, shape, dtype, others)
    names = (name, *others)
    if sources and operator.saved:
        names = tuple(dict.fromkeys(names + operator.saved))
    call = eager.prepare(operator, arrays, names, dtype, then)
    if out is None:
        found = call.run(arrays)
        first = found[name]
        values: list[Any] = [
            first if shape is None or shape == first.shape else first.reshape(shape)
        ]
    else:
        desc = call.results[name]
        first = checked_out(
            op, out, desc.dims if shape is None else shape, desc.data_type.numpy_dtype
        )
        direct, values = _as_planned(first, desc, arrays), [first]
        found = call.run({**arrays, name: direct})
        if direct is None:
            np.copyto(first, found[name].reshape(first.shape))
    for each in others:
        values.append(found[each])
    if not sources:
        return values

    # Statistics and the like are results too, but no gradient flows through them.
    count = len([each for each in names if each in operator.results]) if names[1:] else 1
    pullback = partial(_pull_back, operator, then, arrays | found, names[:count], tuple(wanted))
    values[:count] = sources[0].tape.record(sources, values[:count], pullback)
    return values


def _traced(
    op: str,
    operator: Operator,
    tensors: Mapping[str, Any],
    out: object,
    shape: Ints | None,
    dtype: DType | None,
    others: Names,
) -> list[Any]:
    if out is not None:
        raise unsupported(f"{op} with out or inplace", "use its result instead")
    names = tuple(dict.fromkeys([operator.results[0], *others, *operator.saved]))
    found = trace_of(*tensors.values()).apply(operator, tensors, names, dtype, name=op)
    first = found[names[0]]
    return [first if shape is None else first.reshape(shape), *(found[each] for each in others)]


def remembered(function: Any, x: object, y: object = None) -> Any:
    """A function with a cache, or without it for traced arrays, whose sizes a key would fix."""
    if type(x) is not Tracer and type(y) is not Tracer:
        return function
    if isinstance(function, MethodType):
        return partial(function.__wrapped__, function.__self__)  # type: ignore[attr-defined]
    return function.__wrapped__


def _pull_back(
    operator: Operator,
    then: Elementwise | None,
    kept: Mapping[str, Any],
    results: Names,
    wanted: Names,
    *gradients: Array,
) -> list[Array | None]:
    given = {**kept}
    for number, name in enumerate(results):
        gradient, shape = gradients[number], kept[name].shape
        given[f"diff_{name}"] = gradient if gradient.shape == shape else gradient.reshape(shape)
    if then:
        after = {"src": kept["dst"], "diff_dst": given["diff_dst"]}
        given["diff_dst"] = then.gradient(eager.apply, after, ["diff_src"])["diff_src"]
    return list(map(operator.gradient(eager.apply, given, wanted).get, wanted))


def _as_planned(out: Array, desc: MemoryDesc, inputs: Mapping[str, Array | None]) -> Array | None:
    """A view of `out` that the kernel can write, if it has the planned layout to itself."""
    if not out.flags.aligned or not out.dtype.isnative:
        return None
    for each in inputs.values():
        if each is not None and np.may_share_memory(each, out):
            return None
    with suppress(ValueError):  # No view has these dims.
        view = np.asarray(out).reshape(desc.dims, copy=False)
        axes = zip(desc.dims, view.strides, desc.strides, strict=True)
        if all(size == 1 or got == step * view.itemsize for size, got, step in axes):
            return view
    return None


def kernels(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[Lowered]:
    """Call `function(*args, **kwargs)`, and return each kernel that ops or converted layers ran.

    Like a primitive descriptor, a kernel has `plan`, `explain()`, `llvm_ir()`, `assembly()` and
    `hot_loops()`, and `jitdnn.tune` and `jitdnn.export` take it.
    """
    watched: list[Lowered] = []
    token = eager.watcher.set(watched)
    try:
        function(*args, **kwargs)
    finally:
        eager.watcher.reset(token)
    return list(dict.fromkeys(watched))
