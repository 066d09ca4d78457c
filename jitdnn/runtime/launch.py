"""Runs a kernel: one native call with its run-time sizes, its scratch and its threads."""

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


class Executable:
    """A kernel's machine code. It trusts the addresses that it gets.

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
        self._most_workers, self._takes_scratch = most_workers, takes_scratch
        self._scratch_bytes: dict[int, int] = {}
        self.address = self._code.address

        words = [*_NO_HEADER, *map(sizes.__getitem__, kernel.sizes)]
        first, given = len(words), len(kernel.tensors) - len(tables)
        # The kernel's table, with zeros for what a call brings.
        self.table = array("q", [*words, *[0] * given, *map(address_of, tables)])
        # The word of the table that takes each address of a call.
        self.places: Sequence[int] = range(first, first + given)
        if takes_scratch:
            self.places = [*self.places, SCRATCH_WORD]

    def __call__(self, addresses: list[int]) -> None:
        header, words = self.header(), self.table[:]
        words[: len(HEADER)] = array("q", header[:-1])
        for place, address in zip(self.places, addresses, strict=True):
            words[place] = address
        words[SCRATCH_WORD] += -words[SCRATCH_WORD] % CACHE_LINE
        self._code.run(words.tobytes())

    def header(self) -> Header:
        """The threads and the scratch for a call that this thread makes now."""
        workers = openmp.thread_count()
        if workers > self._most_workers:
            workers = self._most_workers
        if (needed := self._scratch_bytes.get(workers)) is None:
            needed = self._scratch_bytes[workers] = self._own_scratch_bytes(workers)
        capacity, scratch, owner = _scratch.space
        if needed > capacity:
            del owner
            _, scratch, owner = _scratch.grow(needed)
        parallel, pool = openmp.with_workers(workers) if workers > 1 else (0, 0)
        return parallel, pool, scratch, workers, owner

    def _own_scratch_bytes(self, workers: int) -> int:
        if self._takes_scratch:
            return 0
        words = self.table[:]
        words[_WORKERS_WORD] = workers
        return int(self._code.scratch_bytes(words.tobytes()))
