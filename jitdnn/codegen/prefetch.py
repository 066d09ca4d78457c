"""Brings the next block into the cache a few lines at a time, while this one is multiplied."""

import itertools
from collections.abc import Sequence

from jitdnn.codegen.index import Index, ceil_div, magnitude, maximum, product, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.view import Axis, View

# The tiles of more operands would overflow the CPU's queue of misses, and lengthen the code.
_MOST_OPERANDS = 4


class Prefetcher:
    """Prefetches all of `views`, in equal shares over `turns` executions of `take_turn`."""

    def __init__(self, k: KernelBuilder, views: Sequence[View], turns: Index) -> None:
        self._k, self._walks = k, []
        for view in map(_in_lines, views):
            share = ceil_div(product(view.sizes.values()), maximum(turns, 1))
            counters = {name: k.variable(k.integer(0), "fetched") for name in view.axes}
            self._walks.append((view, share, counters))

    def take_turn(self) -> None:
        k = self._k
        for view, share, counters in self._walks:
            for _ in k.range("fetch", share):
                positions = {name: counter.get() for name, counter in counters.items()}
                where = {name: k.index(name, at) for name, at in positions.items()}
                k.prefetch(view.at(**where))
                carry = k.integer(1)  # The counters advance like the digits of an odometer.
                for name, counter in counters.items():
                    moved = positions[name] + carry
                    goes_on = moved < k.integer(view[name].size)
                    counter.set(moved.where(goes_on, 0))
                    carry = k.integer(0).where(goes_on, 1)


def prefetch_tile(k: KernelBuilder, views: Sequence[View], rows: str, columns: str) -> None:
    """Asks for a register tile's part of each view, to arrive while the tile is summed."""
    for view in views[:_MOST_OPERANDS]:
        if view[rows].is_constant or view[columns].step != 1:
            continue
        starts = range(0, upper_bound(view[columns].size), CACHE_LINE // view.dtype.itemsize)
        for row, column in itertools.product(range(upper_bound(view[rows].size)), starts):
            k.prefetch(view.at(**{rows: row, columns: column}))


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
    line = CACHE_LINE // view.dtype.itemsize
    if axes and isinstance(step := axes[0].stride, int) and 0 < step < line:
        axes[0] = Axis(ceil_div(axes[0].size * step, line), line)
    start = view.at(**dict.fromkeys(view.axes, 0))
    return start.with_axes(**{f"digit{number}": axis for number, axis in enumerate(axes)})
