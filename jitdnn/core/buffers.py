"""Aligned memory, and arrays by their addresses."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from jitdnn.core import system
from jitdnn.core.errors import OutOfMemoryError

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_SLAB, _MANY_PAGES = 4 * HUGE_PAGE, 128 << 10

_read_pointer = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """The address of element 0."""
    # NumPy's ABI puts it right after the object header; `array.ctypes.data` is ten times slower.
    return _read_pointer(id(array) + _OBJECT_HEADER).value


def allocate(size: int, is_brief: bool = False) -> NDArray[np.uint8]:
    """`size` zero bytes that start on a cache line, or on a huge page if they would fill one.

    If it `is_brief` and not tiny, its pages go back to the system, where malloc might keep them.
    """
    is_mapped = size >= (_MANY_PAGES if is_brief else HUGE_PAGE)
    alignment = HUGE_PAGE if size >= HUGE_PAGE else ALIGNMENT
    total = size + alignment
    # A last huge page that would be mostly empty is left to small ones, wherever the first starts.
    advised = (size + HUGE_PAGE // 4) // HUGE_PAGE * HUGE_PAGE + HUGE_PAGE - system.page_size()
    try:
        pages = system.huge_pages(total, advised) if is_mapped else None
        padded = np.zeros(total, np.uint8) if pages is None else np.frombuffer(pages, np.uint8)
    except (MemoryError, OSError, OverflowError, ValueError):
        raise OutOfMemoryError(f"could not allocate {size:,} bytes") from None
    start = -address_of(padded) % alignment
    return padded[start : start + size]


class Slabs:
    """Places buffers that are too small for a huge page side by side, so that they share some.

    It suits those that live and die together, since a slab is freed only with its last buffer.
    Calls must not overlap.
    """

    def __init__(self) -> None:
        self._slab: Callable[[], NDArray[np.uint8] | None] = lambda: None
        self._start = self._stop = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        if not _MANY_PAGES <= size < HUGE_PAGE:
            return allocate(size)
        if (slab := self._slab()) is None or self._start + size > self._stop:
            space = allocate(_SLAB)
            slab = cast(NDArray[np.uint8], space.base)  # This is what each slice keeps alive.
            self._slab, self._start = weakref.ref(slab), address_of(space) - address_of(slab)
            self._stop = self._start + _SLAB
        start, self._start = self._start, self._start + size + -size % ALIGNMENT
        return slab[start : start + size]


def array_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    itemsize: int = 1,
    owner: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Unsigned integers at `address`, which keep `owner` alive and are writable if it is."""
    interface = {
        "version": 3,
        "data": (address, owner is None or not owner.flags.writeable),
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"=u{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
