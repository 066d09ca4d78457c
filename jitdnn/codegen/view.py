"""A tensor as a kernel sees it: named axes over a buffer. Every operation here is pure."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from jitdnn.codegen.elements import Element, Word
from jitdnn.codegen.index import Index, alignment, ceil_div, constant_part, magnitude
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import Span
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import SIZE_LIMIT
from jitdnn.core.errors import OutOfMemoryError


@dataclass(frozen=True)
class Buffer:
    """Memory: an argument of the kernel or, if it has a `length` in elements, scratch."""

    name: str
    dtype: Element
    length: Index | None = None
    per_worker: bool = False
    # Whether stores are non-temporal: they bypass the caches, and so never read a line first.
    is_streamed: bool = False
    # Set when memory that was written as narrow elements is read as `Word`s of them.
    read_as: Word | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Axis:
    """`size` positions from `start` on, `stride` elements apart unless the layout is blocked.

    `blocks` holds (size, stride) pairs, outermost first, and `stride` then separates whole blocks.
    For the channels of nChw8c it is ((8, 1),), and channel c lies at c // 8 * stride + c % 8.
    """

    size: Index
    stride: Index
    blocks: tuple[tuple[int, Index], ...] = ()
    start: Index = 0

    def offset(self, position: Index) -> Index:
        position += self.start
        if not self.blocks:
            return position * self.stride
        offset: Index = 0
        for size, stride in reversed(self.blocks):
            offset += position % size * stride
            position //= size
        return offset + position * self.stride

    @property
    def step(self) -> Index:
        """The distance between neighbours in the innermost block."""
        return self.blocks[-1][1] if self.blocks else self.stride

    @property
    def is_constant(self) -> bool:
        return self.stride == 0 and all(stride == 0 for _, stride in self.blocks)

    def run(self, position: Index) -> int:
        """How many elements from `position` on are sure to be in one block, `step` apart."""
        if not self.blocks:
            return sys.maxsize
        if not isinstance(self.blocks[-1][0], int):
            return 1
        position += self.start
        aligned = alignment(position, self.blocks[-1][0])
        return aligned - constant_part(position) % aligned

    def simplified(self) -> Axis:
        """Without the blocks that make no difference to where its elements lie."""
        stride, blocks = self.stride, list(self.blocks)
        while blocks:
            size, inner_stride = blocks[0]
            fits = isinstance(self.size, int) and self.size <= math.prod(n for n, _ in blocks)
            if not fits and stride != size * inner_stride:
                break
            stride = blocks.pop(0)[1]
        return Axis(self.size, stride, tuple(blocks))

    def holds_vectors(self, width: int) -> bool:
        """Whether `width` elements from any multiple of `width` on are contiguous."""
        return self.step == 1 and (not self.blocks or self.blocks[-1][0] % width == 0)

    def vector_width(self, most: int) -> int:
        """`most`, or fewer lanes (but at least 4) if a vector then fits one block and one load."""
        within = math.gcd(most, self.blocks[-1][0]) if self.blocks else most
        return within if within >= 4 else most

    def joined(self, inner: Axis) -> Axis | None:
        """This axis and `inner` as one, if a step along this one just continues `inner`."""
        block = math.prod(size for size, _ in inner.blocks)
        if self.blocks or inner.start != 0 or inner.size % block != 0:
            return None
        if self.stride != inner.size // block * inner.stride:
            return None
        return replace(inner, size=self.size * inner.size)


@dataclass(frozen=True)
class View:
    """Named axes over a buffer, from `offset` on. It broadcasts along any axis that it lacks."""

    buffer: Buffer
    axes: Mapping[str, Axis]
    offset: Index = 0

    @property
    def dtype(self) -> Element:
        return self.buffer.read_as or self.buffer.dtype

    @property
    def sizes(self) -> dict[str, Index]:
        return {name: axis.size for name, axis in self.axes.items()}

    def __getitem__(self, name: str) -> Axis:
        return self.axes.get(name, _CONSTANT)

    def at(self, **where: Index | Span) -> View:
        """Narrows each named axis to a span, or fixes it at a position and drops it."""
        axes, offset = dict(self.axes), self.offset
        for name in where.keys() & axes.keys():
            axis, place = axes[name], where[name]
            if not isinstance(place, Span):
                offset += axes.pop(name).offset(place)
            elif axis.blocks:
                axes[name] = replace(axis, size=place.size, start=axis.start + place.start)
            else:
                axes[name] = Axis(place.size, axis.stride)
                offset += axis.offset(place.start)
        return View(self.buffer, axes, offset)

    def resized(self, sizes: Mapping[str, Index]) -> View:
        """The first `sizes` positions along the named axes."""
        return self.at(**{name: Span(0, size) for name, size in sizes.items()})

    def stepped(self, name: str, start: Index, size: Index, step: int) -> View:
        """Every `step`-th position of an axis that has no blocks."""
        axis = self[name]
        assert not axis.blocks
        offset = self.offset + start * axis.stride
        return View(self.buffer, {**self.axes, name: Axis(size, axis.stride * step)}, offset)

    def flattened(self, name: str, parts: Sequence[str]) -> View:
        """Like `merged`, but never fails: parts that are not adjacent in memory become blocks.

        The parts must have no blocks of their own. If an inner one has a run-time size, so has its
        block, and the axis then only serves to find single positions.
        """
        inner_first = [self[part] for part in reversed(parts) if self[part].size != 1]
        whole, *outer = inner_first or [_CONSTANT]
        count = whole.size  # The steps of `whole.stride` that it takes.
        for axis in outer:
            if axis.stride == count * whole.stride:
                whole, count = replace(whole, size=axis.size * whole.size), axis.size * count
            else:
                blocks = (cast(int, count), whole.stride), *whole.blocks
                whole, count = Axis(axis.size * whole.size, axis.stride, blocks), axis.size
        others = {other: axis for other, axis in self.axes.items() if other not in parts}
        return replace(self, axes={**others, name: whole})

    def split(self, name: str, halves: Mapping[str, Index]) -> View:
        """With an axis that has no blocks as two, the outer first. This undoes `merged`."""
        (outer, count), (inner, size) = halves.items()
        stride = self[name].stride
        axes = {outer: Axis(count, stride * size), inner: Axis(size, stride)}
        return self.at(**{name: 0}).with_axes(**axes)

    def renamed(self, **names: str) -> View:
        return replace(self, axes={names.get(name, name): a for name, a in self.axes.items()})

    def with_axes(self, **axes: Axis) -> View:
        return replace(self, axes={**self.axes, **axes})

    def by_stride(self) -> list[str]:
        """The axes along which it varies, from the outermost in memory to the innermost."""
        varying = [
            name for name, axis in self.axes.items() if axis.size != 1 and not axis.is_constant
        ]
        return sorted(varying, key=lambda name: -magnitude(self[name].step))

    def merged(self, name: str, parts: Sequence[str]) -> View | None:
        """With `parts`, outermost first, as one axis. None if they are not adjacent in memory."""
        view = self.at(**{part: 0 for part in parts if self[part].size == 1})
        whole, *inner = [view[part] for part in parts if part in view.axes] or [_CONSTANT]
        for axis in inner:
            if (joined := whole.joined(axis)) is None:
                return None
            whole = joined
        others = {other: axis for other, axis in view.axes.items() if other not in parts}
        return replace(view, axes={**others, name: whole})


_CONSTANT = Axis(1, 0)
# This buffer is not in memory. Its element at each offset is that offset, as a number.
INDICES = Buffer("index", data_type.f32, length=0)


def coordinate(axis: str, size: Index) -> View:
    """Each position along an axis as a number: 0, 1, 2 and so on."""
    return View(INDICES, {axis: Axis(size, 1)})


def scalar(value: Index) -> View:
    """An integer, such as a run-time size, as a number that broadcasts."""
    return View(INDICES, {}, value)


def odd_lines(length: Index, dtype: Element) -> Index:
    """Rounds up to an odd number of cache lines. Rows that far apart use all the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(length, line) // 2 * 2 + 1) * line


def scratch(
    name: str,
    dtype: Element,
    sizes: Mapping[str, Index],
    block: tuple[str, int] | None = None,
    per_worker: bool = False,
) -> View:
    """A dense temporary with axes in the order of `sizes`. `block` is an (axis, block size)."""
    blocked, width = block or ("", 1)
    axes: dict[str, Axis] = {}
    length: Index = width
    for axis, size in reversed(list(sizes.items())):
        axes[axis] = Axis(size, length, ((width, 1),) if axis == blocked else ())
        length *= ceil_div(size, width) if axis == blocked else size
    if isinstance(length, int) and length >= SIZE_LIMIT:
        raise OutOfMemoryError(f"the plan needs {length:,} elements of scratch for {name}")
    return View(Buffer(name, dtype, length, per_worker), dict(reversed(axes.items())))
