"""Prefetches the rows that a task copies next, while it multiplies.

A head's rows are short and lie far apart, so the processor does not foresee them.
"""

from collections.abc import Sequence

from jitdnn.codegen.index import Index, ceil_div, maximum, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.view import View

# The processor fetches the rest of a longer row by itself.
_MOST_LINES = 16


class Lookahead:
    """Fetches `count` rows along `axis` of each view, in equal shares over so many `turns`.

    Unlike the general `Prefetcher`, it spends only one instruction on a line.
    """

    def __init__(
        self, k: KernelBuilder, views: Sequence[View], axis: str, count: Index, turns: Index
    ) -> None:
        self._k, self._axis, self._count = k, axis, count
        self._views = [view for view in views if view["feature"].step == 1]
        self._share = ceil_div(count, maximum(turns, 1))
        self._done = k.variable(k.integer(0), "fetched")

    def take_turn(self) -> None:
        k = self._k
        first = k.index("fetched", self._done.get())
        self._done.set(k.integer(first + self._share))
        for row in k.range("fetch", minimum(self._share, self._count - first)):
            for view in self._views:
                _prefetch_row(k, view.at(**{self._axis: first + row}))


def _prefetch_row(k: KernelBuilder, row: View) -> None:
    """It need not begin a line, so its last element may lie in one more."""
    size, line = row["feature"].size, CACHE_LINE // row.dtype.itemsize
    assert isinstance(size, int)
    for feature in [*range(0, size - 1, line), size - 1][:_MOST_LINES]:
        k.prefetch(row.at(feature=feature))
