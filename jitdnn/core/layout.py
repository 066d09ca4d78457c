"""The arithmetic of strided and blocked layouts. Everything here counts in elements."""

from collections.abc import Sequence
from math import prod
from typing import Protocol

from jitdnn.core.tags import Blocks

Ints = tuple[int, ...]


class _RuntimeDim(int):
    """Messages show it by its name."""

    def __repr__(self) -> str:
        return "RUNTIME_DIM_VAL"


RUNTIME_DIM_VAL: int = _RuntimeDim(-(2**63))
"""A dim or a stride that each call's argument gives."""
RUNTIME_SIZE_VAL = 2**63
"""The size of a descriptor that has one."""


def with_runtime_names(values: Ints) -> Ints:
    return tuple([RUNTIME_DIM_VAL if each == RUNTIME_DIM_VAL else each for each in values])


class Layout(Protocol):
    """The part of a memory descriptor that places its elements."""

    @property
    def dims(self) -> Ints: ...
    @property
    def padded_dims(self) -> Ints: ...
    @property
    def strides(self) -> Ints: ...
    @property
    def inner_blocks(self) -> Blocks: ...


def block_sizes(rank: int, blocks: Blocks) -> list[int]:
    """For each dim, the product of its inner blocks."""
    sizes = [1] * rank
    for dim, size in blocks:
        sizes[dim] *= size
    return sizes


def dense_layout(dims: Ints, order: Sequence[int], blocks: Blocks) -> tuple[Ints, Ints]:
    """The padded dims and strides of a gapless tensor whose dims lie in `order`."""
    block = block_sizes(len(dims), blocks)
    padded, strides, step = list(dims), [1] * len(dims), prod(block)
    for dim in reversed(order):
        if count := -(-dims[dim] // block[dim]):
            strides[dim] = step
            if count > 0:
                padded[dim] = count * block[dim]
            # All that lies outside a run-time dim has a run-time stride.
            step = step * count if count > 0 and step > 0 else RUNTIME_DIM_VAL
    return tuple(padded), tuple(strides)


def factors(layout: Layout) -> list[list[tuple[int, int]]]:
    """For each dim, the (size, stride) of its outer axis and then of its blocks."""
    block = block_sizes(len(layout.dims), layout.inner_blocks)
    by_dim = [
        [(-(-size // block[dim]), layout.strides[dim])]
        for dim, size in enumerate(layout.padded_dims)
    ]
    step = prod(block)
    for dim, size in layout.inner_blocks:
        step //= size
        by_dim[dim].append((size, step))
    return by_dim


def broadcast_dims(a: Ints, b: Ints) -> Ints | None:
    """The dims that both stretch to, or None unless they have one rank, and dims equal or 1."""
    if len(a) != len(b):
        return None
    if a == b:
        return a
    dims = list(a)
    for dim, size in enumerate(b):
        if dims[dim] == 1:
            dims[dim] = size
        elif size != 1 and size != dims[dim]:
            return None
    return tuple(dims)


def flat_factors(layout: Layout) -> list[tuple[int, int]]:
    """All `factors` in one list, which describes the layout as a strided array of higher rank."""
    return [factor for of_dim in factors(layout) for factor in of_dim]


def reach(layout: Layout) -> tuple[int, int]:
    """The lowest offset from element 0 and one past the highest, counting the blocks' padding."""
    if not layout.strides or 0 in layout.dims:
        return 0, 0
    first = last = 0
    plain = zip(layout.dims, layout.strides, strict=True)
    for size, stride in flat_factors(layout) if layout.inner_blocks else plain:
        if stride < 0:
            first += (size - 1) * stride
        else:
            last += (size - 1) * stride
    return first, last + 1


def reshaped_layout(old: Layout, dims: Ints) -> tuple[Ints, Ints, Blocks] | None:
    """Padded dims, strides and blocks that show a non-empty tensor as `dims`, if any do."""
    block = block_sizes(len(old.dims), old.inner_blocks)
    sources = [dim for dim, size in enumerate(old.dims) if size > 1 or block[dim] > 1]
    targets = list(range(len(dims)))
    padded, strides, moved_to = list(dims), [prod(block)] * len(dims), {}

    # From the innermost end, merge a run of old dims and split it into a run of new ones.
    while sources:
        source = sources.pop()
        size, step = old.dims[source], old.strides[source]
        while size > 1 and dims[targets[-1]] == 1:
            strides[targets.pop()] = step
        if not targets:
            return None
        target = moved_to[source] = targets.pop()
        covered, strides[target] = dims[target], step
        if covered == size:
            padded[target] = old.padded_dims[source]
        elif covered % block[source] or old.padded_dims[source] != size:
            return None
        while covered != size:
            if covered < size:
                target = targets.pop()
                strides[target] = step * (covered // block[source])
                covered *= dims[target]
            else:
                outer = sources.pop()
                if block[outer] > 1 or old.strides[outer] * block[source] != step * size:
                    return None
                size *= old.dims[outer]
    for target in targets:  # leading 1s
        strides[target] = max(1, reach(old)[1])
    return tuple(padded), tuple(strides), tuple((moved_to[d], n) for d, n in old.inner_blocks)
