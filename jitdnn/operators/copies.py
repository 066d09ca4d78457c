"""Operators that only move elements."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from jitdnn.codegen.index import Index, terms_of
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import View, scratch
from jitdnn.core.layout import block_sizes
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.elementwise import numbered_sources
from jitdnn.operators.layouts import any_axes, like, row_major, spelled_dims
from jitdnn.operators.operator import (
    AnyShape,
    Apply,
    Descs,
    Names,
    Pass,
    Shapes,
    Values,
)
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors

# With more run-time sizes in one offset, compile time would grow faster than their number.
_MOST_SIZES_IN_AN_OFFSET = 8


@dataclass(frozen=True)
class Reorder(AnyShape):
    """A copy between any two layouts and types."""

    kind = name = "reorder"
    direction = "undef"

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        src, dst = tensors.views(("src", "dst"), any_axes(len(tensors.shape("src")))).values()
        then = tensors.epilogue(dst).after_multiplying(tensors.scales(src))
        if zero_points := tensors.narrow_zero_points(src):
            schedule.map(lambda value, zero: value - zero, dst, src, zero_points, then=then)
        elif then:
            schedule.map(lambda value: value, dst, src, then=then)
        else:
            schedule.copy(src, dst)


@dataclass(frozen=True)
class Concat(AnyShape):
    """Joins `count` sources along an axis."""

    axis: int
    count: int

    kind, direction = "concat", "undef"

    @cached_property
    def inputs(self) -> Names:
        return numbered_sources(self.count)

    def shapes(self, given: Shapes) -> Shapes:
        first, lengths = given[self.inputs[0]], {n: given[n][self.axis] for n in self.inputs}
        lengths["dst"] = sum(lengths.values())
        before, after = first[: self.axis], first[self.axis + 1 :]
        return {name: (*before, length, *after) for name, length in lengths.items()}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        """Blocked like a source if the pieces are whole blocks, and else like a plain one."""
        sources, dst = [tensors[name] for name in self.inputs], tensors["dst"]
        for source in sorted(sources, key=lambda md: (not md.inner_blocks, 0 in md.dims)):
            block = block_sizes(source.ndims, source.inner_blocks)[self.axis]
            if all(piece.dims[self.axis] % block == 0 for piece in sources):
                return {**tensors, "dst": like(dst, source)}
        return {**tensors, "dst": row_major(dst)}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("dst")))
        dst, axis = tensors.view("dst", axes), axes[self.axis]
        start: Index = 0
        for name in self.inputs:
            piece = tensors.view(name, axes)
            place = dst.at(**{axis: Span(start, piece[axis].size)})
            if scales := tensors.scales(piece):
                schedule.map(lambda value, scale: value * scale, place, piece, scales)
            else:
                schedule.copy(piece, place)
            start += piece[axis].size
            if len(terms_of(start)) > _MOST_SIZES_IN_AN_OFFSET:
                start = schedule.define(f"{name}.end", start)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        found, start, before = {}, 0, (slice(None),) * self.axis
        for name in self.inputs:
            stop = start + tensors[name].shape[self.axis]
            found[f"diff_{name}"], start = tensors["diff_dst"][*before, start:stop], stop
        return found

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {name: _renamed(len(shapes["dst"]), self.axis, f"{name}.length") for name in shapes}

    def notation(self, shapes: Shapes) -> str:
        return spelled_dims(*(shapes[name] for name in self.inputs))


@dataclass(frozen=True)
class Shuffle(AnyShape):
    """Sees an axis as groups of `group_size`, and transposes it."""

    axis: int
    group_size: int

    kind = "shuffle"
    passes = (Pass(("diff_dst",), ("diff_src",)),)

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return {name: row_major(md) for name, md in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        self._transpose(schedule, tensors, ("src", "dst"), "group", "member")

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        self._transpose(schedule, tensors, ("diff_dst", "diff_src"), "member", "group")

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return dict.fromkeys(shapes, _renamed(len(shapes["src"]), self.axis, None))

    def _transpose(
        self, schedule: Schedule, tensors: Tensors, names: Sequence[str], outer: str, inner: str
    ) -> None:
        axes = any_axes(len(tensors.shape("src")))
        axis = axes[self.axis]
        source, result = tensors.views(names, axes).values()
        sizes = {"group": source[axis].size // self.group_size, "member": self.group_size}

        def unblocked(view: View) -> AbstractContextManager[View]:
            order = dict(sorted(view.sizes.items(), key=lambda item: item[0] == axis))
            dense = scratch(f"dense_{view.buffer.name}", view.dtype, order)
            return schedule.staged(view, dense if view[axis].blocks else None)

        with unblocked(source) as source, unblocked(result) as result:
            schedule.copy(
                source.split(axis, {outer: sizes[outer], inner: sizes[inner]}),
                result.split(axis, {inner: sizes[inner], outer: sizes[outer]}),
            )


def _renamed(rank: int, dim: int, name: str | None) -> DimNames:
    """The usual names for the sizes of a tensor, with another for one dim."""
    names = any_axes(rank)
    return [*names[:dim], name, *names[dim + 1 :]]
