"""Runs a list of kernels, and gives them an arena, in one native call."""

from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from struct import Struct
from time import perf_counter
from typing import NamedTuple

from jitdnn.codegen import sequence
from jitdnn.codegen.kernel import HEADER
from jitdnn.runtime import code, llvm, openmp
from jitdnn.runtime.launch import Executable, Launcher

_CALLS, _COUNT, _SCRATCH, _ZERO = map(sequence.WORDS.index, ("calls", "count", "scratch", "zero"))


class Address(NamedTuple):
    """So many bytes after the address that a word of the sequence's table holds."""

    word: int
    offset: int

    @staticmethod
    def fixed(address: int) -> "Address":
        return Address(_ZERO, address)

    @staticmethod
    def in_arena(offset: int) -> "Address":
        return Address(_SCRATCH, offset)

    @staticmethod
    def in_array(number: int, offset: int) -> "Address":
        """In one of the arrays that each call brings."""
        return Address(len(sequence.WORDS) + number, offset)


class Launchable:
    """A kernel with the parts of its records that come before and after its parameters."""

    def __init__(self, executable: Executable) -> None:
        table, places = executable.table, executable.places
        first = places[0] if places else len(table)
        assert [*places] == [*range(first, first + len(places))]
        call = sequence.Call(executable.address, executable.most_workers, len(table) - len(HEADER))
        sizes, tables = table[len(HEADER) : first], table[first + len(places) :]
        self.executable = executable
        self.head = _record(call, *map(Address.fixed, sizes))
        self.tail = _record(*map(Address.fixed, tables))


class Launch:
    """A kernel with the address of each of its parameters, as a record for the native loop."""

    __slots__ = "addresses", "executable", "record"

    def __init__(self, kernel: Launchable, addresses: Sequence[Address]) -> None:
        assert len(addresses) == len(kernel.executable.places)
        self.executable, self.addresses = kernel.executable, addresses
        self.record = kernel.head + _record(*addresses) + kernel.tail


def _record(*parts: Sequence[int]) -> bytes:
    return array("q", [*chain(*parts)]).tobytes()


class KernelSequence(Launcher):
    """The arena is part of the calling thread's scratch, so threads may call it at once."""

    def __init__(self, launches: Sequence[Launch], arrays: int, arena_bytes: int) -> None:
        self._executables = list(dict.fromkeys([each.executable for each in launches]))
        self._records = [each.record for each in launches]
        self._arena_bytes, self._calls = arena_bytes, array("q", b"".join(self._records))
        longest = max((len(each.table) for each in self._executables), default=0)
        self._fields = self._calls.buffer_info()[0], len(launches), arena_bytes, longest, 0
        table = array("q", [*[0] * len(HEADER), *self._fields, *[0] * arrays])
        self._pack = Struct(f"{len(table)}q").pack
        most_workers = max((each.most_workers for each in self._executables), default=1)
        places = range(len(sequence.WORDS), len(table))
        super().__init__(_code().address("run"), table, places, most_workers)

    def __call__(self, addresses: Sequence[int]) -> None:
        parallel, pool, scratch, workers, _owner = self.header()
        words = self._pack(parallel, pool, scratch, workers, *self._fields, *addresses)
        if workers > 1 and openmp.is_lending():
            openmp.run_in_team(self.address, array("q", words))
        else:
            self._function(words)

    def scratch_bytes(self, workers: int) -> int:
        needs = [each.scratch_bytes(min(workers, each.most_workers)) for each in self._executables]
        return self._arena_bytes + max(needs, default=0)

    def timed(self, addresses: Sequence[int]) -> list[float]:
        """Runs the kernels one by one, and gives the seconds of each, less the cost of a call."""
        header, seconds = self.header(), []
        words = self.filled(header, addresses)
        for start in [0, *accumulate(map(len, self._records))][:-1]:
            words[_CALLS], times = self.table[_CALLS] + start, []
            for count in 0, 0, 1:  # The first empty call warms the caches for the second.
                words[_COUNT], started = count, perf_counter()
                self.run(words)
                times.append(perf_counter() - started)
            seconds.append(max(times[2] - times[1], 0))
        return seconds


@cache
def _code() -> llvm.LoadedObject:
    return code.load("kernel sequence", sequence.sequence_ir)
