"""Memory for the large results of programs, which keeps its pages from one call to the next.

malloc gives large blocks back to the system, so a training step would fault in all its gradients
anew. Here a freed block joins its neighbours and serves any size, so the pages in use are about the
most that were ever needed at once.
"""

import ctypes
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from jitdnn.core import system
from jitdnn.core.buffers import ALIGNMENT, HUGE_PAGE

# malloc does as well with smaller blocks, and is quicker.
SMALLEST = 256 << 10
# Gaps may keep their pages while those come to no more than this share of the peak, and one more.
_SLACK, _SPARE_PAGES = 1 / 128, 1
# The results of one call often live until the next has ended.
_CALLS_ALIVE = 2

# A buffer whose bytes return to the heap when nothing refers to it any more.
Block = Any


class Share:
    """The right to so many bytes in each call. The heap holds no more than all the shares allow."""

    def __init__(self, size: int) -> None:
        self._heap, key = _heap(), object()
        weakref.finalize(self, self._heap.withdraw, key).atexit = False
        self._heap.budgets[key] = _CALLS_ALIVE * size

    def take(self, size: int, lasts: bool = False) -> Block | None:
        """Uninitialized, and on a cache line. None if the caller must allocate it another way.

        If it `lasts` longer than the blocks that are there, it goes above them, to leave one gap.
        """
        return self._heap.take(size, lasts) if size >= SMALLEST else None


def trim() -> None:
    """Gives the system all the pages that no block uses."""
    _heap().trim()


class _Loan(weakref.ref[Block]):
    __slots__ = "start", "stop"
    start: int
    stop: int


class _Heap:
    """One range of addresses, in which a block usually takes the lowest gap that it fits.

    Nothing waits for its turn, since a signal handler might wait for ever. An interrupt or a fork
    may cut a change short, and the next one then works out the gaps again from the loans.
    """

    def __init__(self, pages: system.Pages | None) -> None:
        self.budgets: dict[object, int] = {}
        self._pages, self._size = pages, 0
        # The one key is None. Unlike a lock, it tells an interrupted caller whether it got in.
        self._turn: dict[None, object] = {}
        system.after_fork(self._turn.clear)
        self._is_half_changed = False
        # The bytes in all blocks; and since the last trim, the most of those and the highest end.
        self._used = self._peak = self._top = 0
        # The numbers of the huge pages that blocks have touched.
        self._resident: set[int] = set()
        self._loans: dict[int, _Loan] = {}
        # Blocks die at any time and in any thread, so they only leave word here.
        self._returned = deque[_Loan]()
        if pages is not None:
            address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
            self._skipped = -address % HUGE_PAGE
            self._base = address + self._skipped
            self._size = len(pages) - self._skipped
        self._gaps = [(0, self._size)]

    def take(self, size: int, lasts: bool) -> Block | None:
        return self._change(self._take, size + -size % ALIGNMENT, lasts)

    def withdraw(self, key: object) -> None:
        self.budgets.pop(key, None)
        self.trim()

    def trim(self) -> None:
        if self._pages is not None:
            self._change(self._trim)

    def _change(self, change: Callable[..., Block | None], *arguments: object) -> Block | None:
        """Does nothing if another change is under way."""
        own = object()
        try:
            if self._turn.setdefault(None, own) is not own:
                return None
            if self._is_half_changed:
                self._recount()
            self._is_half_changed = True
            self._collect()
            result = change(*arguments)
            self._is_half_changed = False
            return result
        finally:
            # Python runs signal handlers after calls, so there is none here.
            if None in self._turn and self._turn[None] is own:
                del self._turn[None]

    def _take(self, size: int, lasts: bool) -> Block | None:
        found = self._fit(size, lasts)
        return None if found is None else self._lend(*found, size)

    def _trim(self) -> None:
        for start, stop in self._gaps:
            self._discard(start, stop)
        self._peak = self._used
        # A finalizer may run this inside a function of `torch.compile`, which refuses a generator.
        self._top = max([loan.stop for loan in self._loans.values()], default=0)

    def _recount(self) -> None:
        starts = sorted(self._loans)
        stops = [self._loans[start].stop for start in starts]
        between = zip([0, *stops], [*starts, self._size], strict=True)
        self._gaps = [(low, high) for low, high in between if low < high]
        self._used = sum(stops) - sum(starts)
        # A block may have left the queue and not yet the loans.
        self._returned.extend([loan for loan in self._loans.values() if loan() is None])

    def _fit(self, size: int, lasts: bool) -> tuple[int, int] | None:
        """The number of a gap, and a place in it."""
        fitting = [(n, *gap) for n, gap in enumerate(self._gaps) if gap[0] + size <= gap[1]]
        if not fitting or self._used + size > sum(self.budgets.copy().values()):
            return None
        # Blocks above the peak would leave as many bytes unused below it.
        for number, start, stop in reversed(fitting) if lasts else ():
            if (place := min(stop, self._peak) - size) >= start:
                return number, place
        return fitting[0][:2]

    def _lend(self, number: int, start: int, size: int) -> Block:
        (low, high), stop = self._gaps[number], start + size
        self._gaps[number : number + 1] = [(a, b) for a, b in ((low, start), (stop, high)) if a < b]
        self._used += size
        self._peak, self._top = max(self._peak, self._used), max(self._top, stop)
        self._resident.update(range(start // HUGE_PAGE, -(-stop // HUGE_PAGE)))
        self._shed()
        block = _block_type(size).from_address(self._base + start)
        loan = self._loans[start] = _Loan(block, self._returned.append)
        loan.start, loan.stop = start, stop
        return block

    def _shed(self) -> None:
        """Gives back pages of gaps that were too small, rather than hold more than the peak."""
        excess = len(self._resident) - int(self._peak * (1 + _SLACK)) // HUGE_PAGE - _SPARE_PAGES
        if excess > 0:
            free = [page for gap in self._gaps for page in self._resident_within(*gap)]
            for page in free[-excess:]:
                self._discard(page * HUGE_PAGE, (page + 1) * HUGE_PAGE)

    def _discard(self, start: int, stop: int) -> None:
        assert self._pages is not None
        self._resident.difference_update(self._resident_within(start, stop))
        system.discard_pages(self._pages, self._skipped + start, self._skipped + stop)

    def _resident_within(self, start: int, stop: int) -> list[int]:
        pages = range(-(-start // HUGE_PAGE), min(stop, self._top + HUGE_PAGE) // HUGE_PAGE)
        return [page for page in pages if page in self._resident]

    def _collect(self) -> None:
        """Turns the blocks that have died into gaps."""
        gaps = self._gaps
        while self._returned:
            loan = self._returned.popleft()
            start, stop = loan.start, loan.stop
            if self._loans.get(start) is not loan:  # `_recount` has queued it twice.
                continue
            del self._loans[start]
            self._used -= stop - start
            first = last = bisect(gaps, (start, stop))
            if first > 0 and gaps[first - 1][1] == start:
                first -= 1
                start = gaps[first][0]
            if last < len(gaps) and gaps[last][0] == stop:
                stop = gaps[last][1]
                last += 1
            gaps[first:last] = [(start, stop)]


@cache
def _heap() -> _Heap:
    pages = system.reserved_pages()
    # Blocks may outlive this module, while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))
    return _Heap(pages)


@lru_cache(1024)
def _block_type(size: int) -> Any:
    return ctypes.c_char * size
