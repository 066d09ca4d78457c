"""Sorts a problem into a size class: all the problems that one general kernel serves.

The problems of a class have the same operator, types and order of axes. Their sizes and strides
that may vary are symbols, and each size lies in a range, such as 33 to 64. The general kernel is
planned from the class alone, and is found by it, so no size outside the ranges can reach it.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from jitdnn.codegen.index import Index
from jitdnn.codegen.view import Axis
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import SIZE_LIMIT, MemoryDesc
from jitdnn.core.layout import block_sizes
from jitdnn.core.tags import Blocks

# For each dim of a tensor, the name of its size if that may vary. Equal names mean equal sizes,
# except that a dim of 1 may broadcast.
DimNames = Sequence[str | None]
# A stride of up to this, as in `x[::2]`, stays a constant even if it leaves gaps.
_SHORT_STRIDE = 4
# Planners take any other gap to be this long, so that one plan serves them all.
_TYPICAL_GAP = range(1024, 1025)
# The range of a size that follows from others, as that of a convolution's result does.
RELATED = range(1, SIZE_LIMIT)
# The largest side of an image in each class. Small images suit other methods than large ones.
_IMAGE_SIDES = 0, 1, 2, 4, 8, *(4**power for power in range(2, 29))
_DILATED_SIDES = tuple(sorted({*_IMAGE_SIDES, 3, 6, 12}))
_WIDEST_ASPECT = 2.5


def octave(size: int, exact_up_to: int = 2) -> range:
    """The sizes above one power of two and up to the next. A very small size stands alone."""
    if size <= exact_up_to:
        return range(size, size + 1)
    top = 1 << (size - 1).bit_length()
    return range(top // 2 + 1, top + 1)


def image_classes(sizes: Mapping[str, int], dilations: Mapping[str, int]) -> dict[str, range]:
    """Wide ranges for the sides of an image, since a network compiles a kernel for each layer.

    The longest side decides for all that are near it. The bounds are powers of two, so that all the
    layers of a network pass them at the same sizes of its input.
    """
    if any(dilation > 1 for dilation in dilations.values()):
        return {axis: _dilated_class(size, dilations[axis]) for axis, size in sizes.items()}
    longest, ranges = max(sizes.values(), default=0), {}
    for axis, size in sizes.items():
        own = _between(longest if size * _WIDEST_ASPECT > longest else size, _IMAGE_SIDES)
        is_shared = len(sizes) > 1 and size * _WIDEST_ASPECT > longest and len(own) > 1
        ranges[axis] = range(int(own[0] / _WIDEST_ASPECT) + 1, own.stop) if is_shared else own
    return ranges


def _dilated_class(size: int, dilation: int) -> range:
    """A dilation interleaves small images, whose size decides which Winograd tile fits them."""
    own = _between(-(-size // dilation), _DILATED_SIDES)
    return range((own[0] - 1) * dilation + 1, own[-1] * dilation + 1)


def _between(size: int, bounds: Sequence[int]) -> range:
    top = bisect.bisect_left(bounds, size)
    return range(bounds[top - 1] + 1, bounds[top] + 1)


class Stride(NamedTuple):
    """A dim's stride is `sign` times the extent of the dims inside it plus a `gap`."""

    dim: int
    sign: int
    gap: int | str


class Layout(NamedTuple):
    """A memory descriptor in which a size or a gap may be the name of a run-time value."""

    data_type: data_type
    dims: tuple[int | str, ...]
    # How far each blocked dim is padded.
    padding: tuple[int, ...]
    inner_blocks: Blocks
    # From the innermost dim outwards. A dim with one element or block has none.
    strides: tuple[Stride, ...]

    @staticmethod
    def of(desc: MemoryDesc) -> Layout:
        """With nothing left for run time."""
        padding = tuple(
            whole - size for whole, size in zip(desc.padded_dims, desc.dims, strict=True)
        )
        blocks = block_sizes(desc.ndims, desc.inner_blocks)
        extent, strides = prod(blocks), []
        for dim in sorted(range(desc.ndims), key=lambda dim: abs(desc.strides[dim])):
            count, stride = -(-desc.padded_dims[dim] // blocks[dim]), desc.strides[dim]
            if count > 1 and stride and 0 not in desc.dims:
                strides.append(Stride(dim, 1 if stride > 0 else -1, abs(stride) - extent))
                extent = abs(stride) * count
        return Layout(desc.data_type, desc.dims, padding, desc.inner_blocks, tuple(strides))

    def shape(self, sizes: Mapping[str, Index]) -> tuple[Index, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.dims)

    def axes(self, sizes: Mapping[str, Index]) -> list[Axis]:
        """`sizes` has the index that each name stands for."""
        shape, block = self.shape(sizes), block_sizes(len(self.dims), self.inner_blocks)
        steps: list[Index] = [0] * len(shape)
        extent: Index = prod(block)
        for dim, sign, gap in self.strides:
            extent += sizes[gap] if isinstance(gap, str) else gap
            steps[dim] = sign * extent
            extent *= (shape[dim] + self.padding[dim] + block[dim] - 1) // block[dim]
        inner: list[list[tuple[int, int]]] = [[] for _ in shape]
        step = prod(block)
        for dim, size in self.inner_blocks:
            step //= size
            inner[dim].append((size, step))
        return [Axis(*axis) for axis in zip(shape, steps, map(tuple, inner), strict=True)]


class SizeClass(NamedTuple):
    """It is hashable, and equal for all the problems in it."""

    layouts: tuple[tuple[str, Layout], ...]
    ranges: tuple[tuple[str, range], ...]

    def share_of_largest(self, values: Mapping[str, int]) -> float:
        """Roughly how much work a problem is, beside the largest in the class."""
        ranges, shares = dict(self.ranges), []
        for _, layout in self.layouts:
            names = [name for name in layout.dims if isinstance(name, str)]
            if names and all(ranges[name] != RELATED for name in names):
                shares.append(prod(values[name] / ranges[name][-1] for name in names))
        return min(shares, default=1)


def named_sizes(
    descs: Mapping[str, MemoryDesc],
    names: Mapping[str, DimNames],
    fixed: Collection[tuple[str, int]],
) -> dict[str, int]:
    """The value of each named size, unless a tensor has that dim in blocks or among `fixed`."""
    sizes: dict[str, int] = {}
    for tensor, own in names.items():
        for name, size in zip(own, descs[tensor].dims, strict=True):
            if name is not None and sizes.get(name, 1) == 1:
                sizes[name] = size
    blocked = [(tensor, dim) for tensor in names for dim, _ in descs[tensor].inner_blocks]
    for tensor, dim in *blocked, *fixed:
        if tensor in names:
            sizes.pop(names[tensor][dim] or "", None)
    return sizes


def classify(
    descs: Mapping[str, MemoryDesc], names: Mapping[str, DimNames], ranges: Mapping[str, range]
) -> tuple[SizeClass, dict[str, int]] | None:
    """The class of these tensors and their run-time values, or None if they are in no class."""
    varying = {name: sizes for name, sizes in ranges.items() if len(sizes) > 1}
    layouts, values = [], dict[str, int]()
    for tensor, desc in descs.items():
        layout = Layout.of(desc)
        if tensor in names:
            dims: list[int | str] = list(desc.dims)
            for dim, (name, size) in enumerate(zip(names[tensor], desc.dims, strict=True)):
                if name in varying and size != 1:
                    known = values.setdefault(name, size)
                    assert known == size, f"{name} names two sizes, {known} and {size}"
                    dims[dim] = name
            strides = []
            for dim, sign, gap in layout.strides:
                assert isinstance(gap, int)
                if gap < 0:  # Its elements overlap, so the order of its axes could change.
                    return None
                if gap and abs(desc.strides[dim]) > _SHORT_STRIDE:
                    name = f"{tensor}.gap{dim}"
                    values[name], varying[name], gap = gap, _TYPICAL_GAP, name
                strides.append(Stride(dim, sign, gap))
            layout = layout._replace(dims=tuple(dims), strides=tuple(strides))
        layouts.append((tensor, layout))
    if not values:
        return None
    return SizeClass(tuple(layouts), tuple(varying.items())), values
