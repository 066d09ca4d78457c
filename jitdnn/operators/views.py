"""Operators that compute nothing: their result is the same memory, seen another way."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jitdnn.core.layout import Ints
from jitdnn.operators.compute import summed_to
from jitdnn.operators.operator import Apply, Operator, Shapes, Values


class Strided(NamedTuple):
    """Where the elements of a tensor lie in a buffer, counted in elements."""

    shape: Ints
    strides: Ints
    offset: int = 0

    @staticmethod
    def dense(shape: Ints, order: Sequence[int] | None = None) -> "Strided":
        """`order` has the axes from the outermost in memory. None is C order."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], step = step, step * max(shape[axis], 1)
        return Strided(shape, tuple(strides))

    @staticmethod
    def of(array: NDArray[Any]) -> "Strided":
        """From its element 0."""
        return Strided(array.shape, tuple([step // array.itemsize for step in array.strides]))

    @property
    def order(self) -> Ints:
        """The axes from the outermost in memory. One that does not vary keeps its place."""
        varying = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        outer_first = iter(sorted(varying, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(outer_first) if a in varying else a for a in range(len(self.shape)))


@dataclass(frozen=True)
class Viewing(Operator):
    def viewed(self, src: Strided) -> Strided | None:
        """Where dst lies, or None if src must first be copied to C order."""
        raise NotImplementedError

    def undone(self, dst: Strided, shape: Ints) -> Strided | None:
        """Where a src of this shape must lie for dst to lie there, if that can be done."""
        return None


@dataclass(frozen=True)
class Alias(Viewing):
    """The same tensor as a value of its own, which gradients can tell from the first."""

    passes_gradient: bool = True

    kind = "alias"

    def viewed(self, src: Strided) -> Strided:
        return src

    def undone(self, dst: Strided, shape: Ints) -> Strided:
        return dst

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        return {"diff_src": tensors["diff_dst"] if self.passes_gradient else None}


@dataclass(frozen=True)
class Reshape(Viewing):
    shape: Ints

    kind = "reshape"

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": self.shape}

    def viewed(self, src: Strided) -> Strided | None:
        return _reshaped(src, self.shape)

    def undone(self, dst: Strided, shape: Ints) -> Strided | None:
        return _reshaped(dst, shape)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        return {"diff_src": tensors["diff_dst"].reshape(tensors["src"].shape)}


@dataclass(frozen=True)
class Transpose(Viewing):
    """Axis i of dst is axis `axes[i]` of src."""

    axes: Ints

    kind = "transpose"

    @property
    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": self.permuted(given["src"])}

    def permuted(self, values: Ints) -> Ints:
        return tuple(values[axis] for axis in self.axes)

    def viewed(self, src: Strided) -> Strided:
        return Strided(self.permuted(src.shape), self.permuted(src.strides), src.offset)

    def undone(self, dst: Strided, shape: Ints) -> Strided:
        return self.inverse.viewed(dst)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        return {"diff_src": tensors["diff_dst"].transpose(self.inverse.axes)}


@dataclass(frozen=True)
class Broadcast(Viewing):
    """Repeats src, which has the rank of `shape`, along its dims of 1."""

    shape: Ints

    kind = "broadcast"

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": self.shape}

    def viewed(self, src: Strided) -> Strided:
        strides = [0 if size == 1 else step for size, step in zip(*src[:2], strict=True)]
        return Strided(self.shape, tuple(strides), src.offset)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        return {"diff_src": summed_to(apply, tensors["diff_dst"], tensors["src"].shape)}


@dataclass(frozen=True)
class Slice(Viewing):
    """Along each axis, so many elements from a start on, a step apart. A step may be negative.

    It has no `gradient`, because `graph/gradient.py` takes all the slices of a tensor together.
    """

    starts: Ints
    shape: Ints
    steps: Ints

    kind = "slice"

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": self.shape}

    def viewed(self, src: Strided) -> Strided:
        axes = list(zip(self.starts, self.steps, src.strides, strict=True))
        offset = src.offset + sum(start * stride for start, _, stride in axes)
        return Strided(self.shape, tuple(step * stride for _, step, stride in axes), offset)


def merged_runs(old: Ints, new: Ints) -> list[tuple[list[int], list[int]]]:
    """Pairs the runs of axes that a reshape of a non-empty tensor exchanges. It omits dims of 1."""
    sources, targets = ([a for a, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while sources:
        run = [sources.pop(0)], [targets.pop(0)]
        had, has = old[run[0][0]], new[run[1][0]]
        while had != has:
            if had < has:
                run[0].append(sources.pop(0))
                had *= old[run[0][-1]]
            else:
                run[1].append(targets.pop(0))
                has *= new[run[1][-1]]
        runs.append(run)
    return runs


def _reshaped(src: Strided, shape: Ints) -> Strided | None:
    if 0 in shape:
        return Strided.dense(shape)
    strides = [0] * len(shape)
    for sources, targets in merged_runs(src.shape, shape):
        step = src.strides[sources[-1]]
        for axis in reversed(sources):
            if src.strides[axis] != step:
                return None
            step *= src.shape[axis]
        step = src.strides[sources[-1]]
        for axis in reversed(targets):
            strides[axis], step = step, step * shape[axis]
    return Strided(shape, tuple(strides), src.offset)
