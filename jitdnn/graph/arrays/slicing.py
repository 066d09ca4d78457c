"""Slices, and the functions that give slices. All are views."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from operator import index
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.shaping import squeeze, viewed
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer, implements
from jitdnn.operators.views import Slice


class Positions(NamedTuple):
    """As a `range`, but its start and its length may be symbolic."""

    start: int
    length: int
    step: int

    @staticmethod
    def of(part: slice, size: int) -> "Positions":
        """Those that a slice takes from an axis of this size."""
        step = 1 if part.step is None else index(part.step)
        if step == 0:
            raise InvalidArgumentsError("slice step cannot be zero")
        if Tracer in (type(part.start), type(part.stop)):
            raise unsupported(
                "a slice whose bounds are traced",
                "index with start + np.arange(length), or name the argument in static_argnums",
            )
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def clamped(bound: Any, default: int) -> int:
            if bound is None:
                return default
            bound = as_integer(bound)
            return max(bound + size, low) if bound < 0 else min(bound, high)

        first, last = (low, high) if step > 0 else (high, low)
        start, stop = clamped(part.start, first), clamped(part.stop, last)
        span = stop - start if step > 0 else start - stop
        if span <= 0:
            return Positions(0, 0, 1)
        length = (span + abs(step) - 1) // abs(step)
        return Positions(start, length, step if length > 1 else 1)


def as_integer(value: Any) -> int:
    """A symbolic size stays so."""
    return value if is_size(value) else index(value)


def sliced(x: Tracer, parts: Mapping[int, slice]) -> Tracer:
    """With a slice of each of these axes."""
    if not parts:
        return x
    axes = [Positions.of(parts.get(axis, slice(None)), n) for axis, n in enumerate(x.shape)]
    starts, shape, steps = zip(*axes, strict=True)
    return viewed(x, Slice(starts, shape, steps))


def between(x: Tracer, axis: int, start: int | None, stop: int | None) -> Tracer:
    return sliced(x, {axis: slice(start, stop)})


@implements(np.flip)
def flip(m: Tracer, axis: Any = None) -> Tracer:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return sliced(m, dict.fromkeys(axes, slice(None, None, -1)))


@implements(np.array_split)
def array_split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    axis = normalize_axis_index(axis, ary.ndim)
    cuts: Sequence[int | None] = indices_or_sections
    if _is_count(indices_or_sections):
        count = _sections(indices_or_sections)
        each, rest = ary.shape[axis] // count, int(ary.shape[axis] % count)
        cuts = [number * each + min(number, rest) for number in range(1, count)]
    return [between(ary, axis, start, stop) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    size = ary.shape[normalize_axis_index(axis, ary.ndim)]
    if _is_count(indices_or_sections) and size % _sections(indices_or_sections):
        raise InvalidArgumentsError(
            f"split: an axis of size {size} has no {indices_or_sections} equal parts"
        )
    return array_split(ary, indices_or_sections, axis)


@implements(np.unstack)
def unstack(x: Tracer, *, axis: int = 0) -> tuple[Tracer, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(squeeze(between(x, axis, n, n + 1), axis) for n in range(x.shape[axis]))


def _is_count(value: Any) -> bool:
    return not isinstance(value, Sequence) and not getattr(value, "ndim", 0)


def _sections(value: Any) -> int:
    if (count := index(value)) < 1:
        raise InvalidArgumentsError(f"split: the number of parts is {count}, but must be positive")
    return count
