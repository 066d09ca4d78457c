"""Brings the next block into the cache a few lines at a time, while this one is multiplied."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from jitdnn.codegen.index import Index, ceil_div, magnitude, maximum, product, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tiling import even_size
from jitdnn.codegen.view import Axis, View

# The tiles of more operands would overflow the CPU's queue of misses, and lengthen the code.
_MOST_OPERANDS = 4
# Finding a line takes a dozen instructions, so up to this many neighbours are asked for together.
_BURST = 4
# A micro-kernel that asks for more lines of a tensor in one pass waits for them.
_MOST_LINES_IN_A_PASS = 2
# A micro-kernel prefetches along one run of memory, which must have at least so many lines.
_LONG_RUN = 32


class Prefetcher:
    """Prefetches all of `views`, in equal shares over `turns` register tiles.

    A tile that asks for many lines before it starts waits for them. So a view that lies in long
    runs flows from inside the micro-kernel instead, if `lines_per_pass` says how fast it must.
    """

    def __init__(
        self,
        k: KernelBuilder,
        views: Sequence[View],
        turns: Index,
        lines_per_pass: Sequence[int] = (),
    ) -> None:
        self._k, self._turns = k, maximum(turns, 1)
        self._bursts: list[_Walk] = []
        self._flows: list[_Walk] = []
        self._tracks: list[_Walk] = []
        for view, count in zip(views, lines_per_pass or [0] * len(views), strict=True):
            lines = _in_lines(view)
            run = lines["digit0"]
            is_long = len(lines.axes) == 1 or (isinstance(run.size, int) and run.size >= _LONG_RUN)
            if is_long and run.stride == _line_of(view) and 0 < count <= _MOST_LINES_IN_A_PASS:
                runs = product(lines.at(digit0=0).sizes.values())
                length = ceil_div(run.size, maximum(self._turns * count // maximum(runs, 1), 1))
                self._flows += [_in_stretches(k, lines, maximum(length, 1))] * count
            else:
                length = even_size(run.size, _BURST) if isinstance(run.size, int) else _BURST
                self._bursts.append(_in_stretches(k, lines, length))

    def track(self, view: View, along: Collection[str], lines: int) -> None:
        """For a view that has the micro-kernel's own loops, `along`, however short its runs are.

        Each tile then takes so many of the lines that the other axes span, all along those loops.
        """
        of_one_pass = _in_lines(view.at(**dict.fromkeys(along, 0)))
        self._tracks += [_Walk(self._k, of_one_pass, {name: view[name] for name in along})] * lines

    def take_turn(self) -> None:
        """Each tile calls this before it starts."""
        for walk in self._bursts:
            for _ in self._k.range("fetch", ceil_div(walk.count, self._turns)):
                burst = walk.next()
                for line in range(upper_bound(burst["line"].size)):
                    self._k.prefetch(burst.at(line=line))

    def flows(self, along: str, steps: Index) -> list[View]:
        """What a tile has `contract` prefetch, in an innermost loop of so many steps."""
        views = []
        for stretch in (walk.next() for walk in self._flows):
            pace = ceil_div(stretch["line"].size * stretch["line"].stride, maximum(steps, 1))
            views.append(stretch.at(line=0).with_axes(**{along: Axis(steps, pace)}))
        return views

    def tracks(self) -> list[View]:
        """What a tile has `contract` prefetch of the views that were given to `track`."""
        return [walk.next() for walk in self._tracks]


class _Walk:
    """Goes round the positions of a view, whose first axis moves fastest. Each has `kept` axes."""

    def __init__(self, k: KernelBuilder, view: View, kept: Mapping[str, Axis]) -> None:
        self._k, self._view, self._kept = k, view, kept
        self._counters = {name: k.variable(k.integer(0), "fetched") for name in view.axes}
        self.count = product(view.sizes.values())

    def next(self) -> View:
        k, where = self._k, {}
        carry = k.integer(1)  # The counters advance like the digits of an odometer.
        for name, counter in self._counters.items():
            position = counter.get()
            where[name], moved = k.index(name, position), position + carry
            goes_on = moved < k.integer(self._view[name].size)
            counter.set(moved.where(goes_on, 0))
            carry = k.integer(0).where(goes_on, 1)
        return self._view.at(**where).with_axes(**self._kept)


def _in_stretches(k: KernelBuilder, lines: View, length: Index) -> _Walk:
    run = lines["digit0"]
    stretches = lines.with_axes(digit0=Axis(ceil_div(run.size, length), run.stride * length))
    return _Walk(k, stretches, {"line": Axis(length, run.stride)})


def prefetch_tile(k: KernelBuilder, views: Sequence[View], rows: str, columns: str) -> None:
    """Asks for a register tile's part of each view, to arrive while the tile is summed."""
    for view in views[:_MOST_OPERANDS]:
        if not view[rows].is_constant and view[columns].step == 1:
            prefetch_lines(k, view, columns)


def prefetch_lines(k: KernelBuilder, view: View, contiguous: str) -> None:
    """Asks for all of a view whose sizes have small bounds, with no loop."""
    line = _line_of(view)
    starts = (
        range(0, upper_bound(size), line if name == contiguous else 1)
        for name, size in view.sizes.items()
    )
    for place in itertools.product(*starts):
        k.prefetch(view.at(**dict(zip(view.axes, place, strict=True))))


def _line_of(view: View) -> int:
    return CACHE_LINE // view.dtype.itemsize


def _in_lines(view: View) -> View:
    """The same memory with the fewest axes, innermost first. The first steps by cache lines."""
    digits = []
    for name in view.by_stride():
        axis, size = view[name], view[name].size
        for count, stride in reversed(axis.blocks):
            digits.append(Axis(count, stride))
            size = ceil_div(size, count)
        digits.append(Axis(size, axis.stride))
    axes: list[Axis] = []
    for digit in sorted(digits, key=lambda digit: magnitude(digit.stride)):
        if axes and (joined := digit.joined(axes[-1])):
            axes[-1] = joined
        elif digit.size != 1 and digit.stride != 0:
            axes.append(digit)
    line = _line_of(view)
    if axes and isinstance(step := axes[0].stride, int) and 0 < step < line:
        axes[0] = Axis(ceil_div(axes[0].size * step, line), line)
    start = view.at(**dict.fromkeys(view.axes, 0))
    return start.with_axes(**{f"digit{number}": axis for number, axis in enumerate(axes)})
