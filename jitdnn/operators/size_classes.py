"""Sorts a problem into a size class: all the problems that one general kernel serves.

The problems of a class have the same operator, types and order of axes. Their sizes and strides
that may vary are symbols, and each size lies in a range, such as 33 to 64. The general kernel is
planned from the class alone, and is found by it, so no size outside the ranges can reach it.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Hashable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from jitdnn.codegen.index import Index
from jitdnn.codegen.view import Axis
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import SIZE_LIMIT, MemoryDesc, measures_of, outline_of
from jitdnn.core.layout import block_sizes
from jitdnn.core.outline import Outline
from jitdnn.core.tags import Blocks

# For each dim of a tensor, the name of its size if that may vary. Equal names mean equal sizes,
# except that a dim of 1 may broadcast.
DimNames = Sequence[str | None]
# Planners take any long gap to be this long, so that one plan serves them all.
_TYPICAL_GAP = range(1024, 1025)
# The range of a size that follows from others, as that of a convolution's result does.
RELATED = range(1, SIZE_LIMIT)
# The largest side of an image in each class. Small images suit other methods than large ones.
_IMAGE_SIDES = 0, 1, 2, 4, 8, *(4**power for power in range(2, 29))
# These sides waste least in Winograd tiles of 5, and those on both sides of them in tiles of 4. A
# class has one tile, so they are a class of their own.
_THREE_TILES = range(13, 16)
_DILATED_SIDES = tuple(sorted({*_IMAGE_SIDES, 3, 6, 12}))
# A side shares the class of the longest if that is less than this many times as long.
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
        if len(sizes) > 1 and size * _WIDEST_ASPECT > longest > 2:
            shared = _THREE_TILES if longest in _THREE_TILES else _between(longest, _IMAGE_SIDES)
            ranges[axis] = _sides_beside(shared)
        else:
            ranges[axis] = _between(size, _IMAGE_SIDES)
    return ranges


def _sides_beside(longest: range) -> range:
    """The sides that may share the class of an image whose longest side is in this range."""
    return range(int(longest[0] / _WIDEST_ASPECT) + 1, longest.stop)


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
        return Layout.measured(outline_of(desc), measures_of(desc))

    @staticmethod
    def measured(outline: Outline, measures: Sequence[int | str]) -> Layout:
        rank = len(outline.dims)
        gaps, strides = iter(measures[rank:]), []
        for dim, sign, gap in outline.strides:
            strides.append(Stride(dim, sign, next(gaps) if gap is None else gap))
        dims = tuple(measures[:rank])
        return Layout(
            outline.data_type, dims, outline.padding, outline.inner_blocks, tuple(strides)
        )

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

    def largest_tensors(self) -> dict[tuple[str, ...], int]:
        """The named dims of each tensor that the work grows with, and their greatest product."""
        ranges, largest = dict(self.ranges), {}
        for _, layout in self.layouts:
            names = tuple(name for name in layout.dims if isinstance(name, str))
            if names and all(ranges[name] != RELATED for name in names):
                largest[names] = prod(ranges[name][-1] for name in names)
        return largest

    def interval(self, values: Mapping[str, int]) -> Hashable:
        """If two problems have the same one, so do all between them. A warm-up relies on that.

        It is the class, except that `_THREE_TILES` cuts the class round it in two.
        """
        outer = _sides_beside(_between(_THREE_TILES.stop, _IMAGE_SIDES))
        sides = (values[name] for name, sizes in self.ranges if sizes == outer)
        return self, any(side >= _THREE_TILES.stop for side in sides)


class Family:
    """The problems of one operator whose tensors have the same outlines.

    What tells them apart is the measures of all their tensors, in one list. A family knows what
    each of those means, so that sorting a problem into its class takes a few microseconds.
    """

    def __init__(
        self,
        descs: Mapping[str, MemoryDesc],
        names: Mapping[str, DimNames],
        fixed: Collection[tuple[str, int]],
    ) -> None:
        """A size does not vary if a tensor has that dim in blocks, or among the `fixed`."""
        self._outlines = {tensor: outline_of(desc) for tensor, desc in descs.items()}
        blocked = [(tensor, dim) for tensor in names for dim, _ in descs[tensor].inner_blocks]
        pinned = {names[tensor][dim] for tensor, dim in (*blocked, *fixed) if tensor in names}
        # For each tensor, the name of each measure that may vary.
        self._names: dict[str, list[str | None]] = {}
        # Where each named size and gap is among the measures, and where the others are.
        self._sizes: dict[str, int] = {}
        self._gaps: dict[str, int] = {}
        self._constants: list[int] = []
        self._repeats: list[tuple[int, int]] = []
        self._overlaps = False
        measures: list[int] = []
        for tensor, desc in descs.items():
            own = self._names[tensor] = [None] * len(measures_of(desc))
            if tensor in names:
                strides = self._outlines[tensor].strides
                dims = [None if name in pinned else name for name in names[tensor]]
                own[:] = *dims, *(f"{tensor}.gap{dim}" for dim, _, gap in strides if gap is None)
                self._overlaps |= any(gap is not None and gap < 0 for _, _, gap in strides)
            for number, (name, size) in enumerate(zip(own, measures_of(desc), strict=True)):
                place = len(measures)
                measures.append(size)
                if name is None:
                    self._constants.append(place)
                elif number >= desc.ndims:
                    self._gaps[name] = place
                elif name not in self._sizes or measures[self._sizes[name]] == 1:
                    self._sizes[name] = place
                elif size != 1:
                    self._repeats.append((place, self._sizes[name]))

    def sizes(self, measures: Sequence[int]) -> dict[str, int]:
        """The value of each named size."""
        return {name: measures[place] for name, place in self._sizes.items()}

    def classify(
        self, measures: Sequence[int], ranges: Mapping[str, range]
    ) -> tuple[Hashable, dict[str, int]] | None:
        """A key that is equal for the problems of a class, and this problem's run-time values.

        None if it is in no class: if nothing in it may vary, if two sizes of one name differ, or if
        elements overlap, since the order of the axes could then change with the sizes.
        """
        key: list[object] = [self]
        key += map(measures.__getitem__, self._constants)
        values = {}
        for name, place in self._sizes.items():
            size, own = measures[place], ranges.get(name, ())
            if len(own) > 1:
                assert size in own, f"{name} is {size}, which is not in {own}"
                values[name] = size
            key.append(own if name in values else size)
        for name, place in self._gaps.items():
            values[name] = measures[place]
        for place, first in self._repeats:
            if measures[place] != measures[first]:
                return None
        return (tuple(key), values) if values and not self._overlaps else None

    def size_class(self, measures: Sequence[int], ranges: Mapping[str, range]) -> SizeClass:
        """That of a problem to which `classify` gives a key."""
        varying = {name: sizes for name, sizes in ranges.items() if len(sizes) > 1}
        varying |= dict.fromkeys(self._gaps, _TYPICAL_GAP)
        remaining, layouts = iter(measures), []
        for tensor, outline in self._outlines.items():
            own: list[int | str] = []
            for name, size in zip(self._names[tensor], remaining, strict=False):
                is_broadcast = size == 1 and name not in self._gaps
                own.append(name if name in varying and not is_broadcast else size)
            layouts.append((tensor, Layout.measured(outline, own)))
        return SizeClass(tuple(layouts), tuple(varying.items()))

    def fixed_dims(self, measures: Sequence[int]) -> list[tuple[object, ...]]:
        """Each tensor with its type and its dims, with a name for any that may vary."""
        remaining = iter(measures)
        found: list[tuple[object, ...]] = []
        for tensor, outline in self._outlines.items():
            own = [name or size for name, size in zip(self._names[tensor], remaining, strict=False)]
            found.append((tensor, outline.data_type, *own[: len(outline.dims)]))
        return found
