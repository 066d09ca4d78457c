"""Applies an operator for an op: to arrays or tracked values, and into the caller's `out`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import Ints
from jitdnn.operators import eager
from jitdnn.operators.eager import Array, DType
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.operator import Names, Operator
from jitdnn.ops._arguments import checked_out
from jitdnn.ops._tape import Tracked, plain
from jitdnn.runtime.lowered import Lowered


def apply(
    op: str,
    operator: Operator,
    tensors: Mapping[str, Any],
    out: object = None,
    shape: Ints | None = None,
    *,
    results: Names = ("dst",),
    dtype: DType | None = None,
    then: Elementwise | None = None,
) -> list[Array]:
    """The results of these names. The first has any given `shape`, `dtype` and place in `out`.

    Under `vjp` they are tracked, and `then` must have the slope at its result that it has at
    its argument.
    """
    tracked = {name: each for name, each in tensors.items() if type(each) is Tracked}
    arrays, names = tensors, results
    if tracked:
        arrays = {name: plain(each) for name, each in tensors.items()}
        names = tuple(dict.fromkeys(results + operator.saved))
    call = eager.prepare(operator, arrays, names, dtype, then)
    desc = call.results[results[0]]
    if out is None:
        found = call.run(arrays)
        first = (
            found[results[0]] if shape in (None, desc.dims) else found[results[0]].reshape(shape)
        )
    else:
        first = checked_out(
            op, out, desc.dims if shape is None else shape, desc.data_type.numpy_dtype
        )
        direct = _as_planned(first, desc, arrays)
        found = call.run({**arrays, results[0]: direct})
        if direct is None:
            np.copyto(first, found[results[0]].reshape(first.shape))
    values = [first, *[found[name] for name in results[1:]]]
    if not tracked:
        return values

    kept, wanted = {**arrays, **found}, [f"diff_{name}" for name in tracked]
    # Statistics and the like are results too, but no gradient flows through them.
    own = [name for name in results if name in operator.results]

    def pullback(*gradients: Array | None) -> list[Array | None]:
        given = dict(kept)
        for name, gradient in zip(own, gradients, strict=True):
            given[f"diff_{name}"] = None if gradient is None else gradient.reshape(kept[name].shape)
        if then:
            after = {"src": kept["dst"], "diff_dst": given["diff_dst"]}
            given["diff_dst"] = then.gradient(eager.apply, after, ["diff_src"])["diff_src"]
        return list(map(operator.gradient(eager.apply, given, wanted).get, wanted))

    sources = list(tracked.values())
    recorded = sources[0].tape.record(sources, values[: len(own)], pullback)
    return cast(list[Array], recorded) + values[len(own) :]


def _as_planned(out: Array, desc: MemoryDesc, inputs: Mapping[str, Array | None]) -> Array | None:
    """A view of `out` that the kernel can write, if it has the planned layout to itself."""
    if not out.flags.aligned or not out.dtype.isnative:
        return None
    if any(each is not None and np.may_share_memory(each, out) for each in inputs.values()):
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
