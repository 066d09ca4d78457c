"""Runs the planners of `primitives.routines` on arrays, and finds room for their results."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.ops._arguments import Array, DType, checked_out, kernel_may_write, refusal
from jitdnn.ops._calls import per_shape
from jitdnn.ops._layouts import allocator, dense_like, describe, is_channels_last
from jitdnn.primitives.routines.routine import Routine
from jitdnn.runtime import cache

Tensors = Mapping[str, Array | None]
Wanted = frozenset[str]

NO_GRADIENTS: Wanted = frozenset()


def run(
    plan: Callable[..., None], settings: tuple[Hashable, ...], inputs: Tensors, outputs: Tensors
) -> None:
    """Runs what `plan(lowering, *settings)` adds. It sees no tensor that is None."""
    key: list[Hashable] = [plan, settings]
    arrays = []
    for tensors in inputs, outputs:
        for name, array in tensors.items():
            if array is not None:
                key += name, array.shape, array.strides, array.dtype
                arrays.append(array)

    def create() -> Routine:
        return Routine(
            plan.__name__.lstrip("_"),
            lambda lowering: plan(lowering, *settings),
            _described(inputs),
            _described(outputs),
        )

    cache.primitives.get_or_create(tuple(key), create)(tuple(arrays))


def empty_like(model: Array, shape: Ints | None = None, dtype: DType | None = None) -> Array:
    """In C order, or with its channels last if the model has."""
    shape = model.shape if shape is None else shape
    return _allocator(model, shape, model.dtype if dtype is None else dtype)()


def destination(
    op: str,
    out: object,
    shape: Ints,
    model: Array,
    *others: Array | None,
    dtype: DType | None = None,
) -> Array:
    """Where a kernel that reads these arrays writes: `out` if that is safe, or else a new array."""
    if out is not None:
        checked = checked_out(op, out, shape, model.dtype if dtype is None else dtype)
        if (
            type(checked) is np.ndarray
            and _has_planned_layout(checked, model)
            and kernel_may_write(checked, (model, *others))
        ):
            return checked
    return empty_like(model, shape, dtype)


def delivered(op: str, result: Array, out: object) -> Array:
    """What an op returns, once the array that `destination` gave is full."""
    if out is None or result is out:
        return result
    np.copyto(checked := checked_out(op, out, result.shape, result.dtype), result)
    return checked


def laid_out_like(array: Array, model: Array) -> Array:
    """The array, or a copy if only one of the two has its channels last, which kernels dislike."""
    if array.strides == model.strides or is_channels_last(array) == is_channels_last(model):
        return array
    copy = empty_like(model, array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


def check_rank(op: str, x: Array, least: int, most: int = MAX_RANK) -> None:
    if not least <= x.ndim <= most:
        raise refusal(op, f"input has shape {x.shape}, but must have {least} to {most} axes")


@per_shape
def _allocator(model: Array, shape: Ints, dtype: DType) -> Callable[[], Array]:
    if not 2 < len(shape) <= MAX_RANK:
        flat = allocator(MemoryDesc((int(np.prod(shape)),), dtype))
        return lambda: flat().reshape(shape)
    return allocator(dense_like(model, shape, dtype))


@per_shape
def _has_planned_layout(out: Array, model: Array) -> bool:
    if not 2 < out.ndim <= MAX_RANK:
        return out.flags.c_contiguous
    return describe(out) == dense_like(model, out.shape, out.dtype)


def _described(tensors: Tensors) -> dict[str, MemoryDesc]:
    return {name: describe(array) for name, array in tensors.items() if array is not None}
