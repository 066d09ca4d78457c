"""Runs a kernel: one native call with its run-time sizes, its scratch and its threads."""

import ctypes
import threading
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from jitdnn.codegen.entry import SCRATCH_WORD
from jitdnn.codegen.kernel import HEADER, Kernel
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.core.buffers import address_of, allocate
from jitdnn.runtime import code, openmp

# A call through this releases the GIL.
_RUN = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_NO_HEADER = (0,) * len(HEADER)
_WORKERS_WORD = list(HEADER).index("workers")


class _Scratch(threading.local):
    """Each calling thread keeps its scratch, so that calls do not pay for fresh pages."""

    # Its bytes, address and owner, as one value so that it is replaced at once.
    space: tuple[int, int, object] = (0, 0, None)

    def grow(self, size: int) -> tuple[int, int, object]:
        self.space = _Scratch.space  # frees the old first
        size += size // 8  # Sizes often grow a little with each call.
        storage = allocate(size)
        space = self.space = size, address_of(storage), storage
        return space


_scratch = _Scratch()

# The words of a kernel's `HEADER`, then what keeps the scratch alive.
Header = tuple[int, int, int, int, object]


class Launcher:
    """Machine code that takes a table of words, which starts with a kernel's `HEADER`.

    It trusts the addresses that it gets.
    """

    def __init__(
        self, address: int, table: "array[int]", places: Sequence[int], most_workers: int
    ) -> None:
        # The table has zeros for what a call brings. `places` has the word for each address.
        self.address, self.table, self.places = address, table, places
        self.most_workers, self._function = most_workers, _RUN(address)
        self._scratch_bytes: dict[int, int] = {}

    def __call__(self, addresses: Sequence[int]) -> None:
        header = self.header()
        self.run(self.filled(header, addresses))

    def filled(self, header: Header, addresses: Sequence[int]) -> "array[int]":
        """The table for one call."""
        words = self.table[:]
        words[: len(HEADER)] = array("q", header[:-1])
        for place, address in zip(self.places, addresses, strict=True):
            words[place] = address
        words[SCRATCH_WORD] += -words[SCRATCH_WORD] % CACHE_LINE
        return words

    def run(self, words: "array[int]") -> None:
        self._function(words.tobytes())

    def header(self) -> Header:
        """The threads and the scratch for a call that this thread makes now."""
        workers = self.most_workers
        if workers > 1 and (offered := openmp.thread_count()) < workers:
            workers = offered
        if (needed := self._scratch_bytes.get(workers)) is None:
            needed = self._scratch_bytes[workers] = self.scratch_bytes(workers)
        capacity, scratch, owner = _scratch.space
        if needed > capacity:
            del owner
            _, scratch, owner = _scratch.grow(needed)
        parallel, pool = openmp.with_workers(workers) if workers > 1 else (0, 0)
        return parallel, pool, scratch, workers, owner

    def scratch_bytes(self, workers: int) -> int:
        """How much of the calling thread's scratch it needs."""
        raise NotImplementedError


class Executable(Launcher):
    """A kernel's machine code.

    `tables` are the kernel's last tensors. If it `takes_scratch`, that is a call's last address.
    """

    def __init__(
        self,
        kernel: Kernel,
        sizes: Mapping[str, int],
        most_workers: int,
        tables: Sequence[NDArray[Any]] = (),
        takes_scratch: bool = False,
    ) -> None:
        self._code, self._tables = code.kernel_code(kernel), tables
        self._takes_scratch = takes_scratch
        words = [*_NO_HEADER, *map(sizes.__getitem__, kernel.sizes)]
        first, given = len(words), len(kernel.tensors) - len(tables)
        table = array("q", [*words, *[0] * given, *map(address_of, tables)])
        places: Sequence[int] = range(first, first + given)
        if takes_scratch:
            places = [*places, SCRATCH_WORD]
        super().__init__(self._code.address, table, places, most_workers)

    def scratch_bytes(self, workers: int) -> int:
        if self._takes_scratch:
            return 0
        words = self.table[:]
        words[_WORKERS_WORD] = workers
        return int(self._code.scratch_bytes(words.tobytes()))
