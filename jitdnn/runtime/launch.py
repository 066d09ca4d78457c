"""A plan, and running it: one native call with the plan's sizes, scratch and threads."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from jitdnn.codegen.entry import SCRATCH_WORD
from jitdnn.codegen.index import evaluate
from jitdnn.codegen.kernel import HEADER, Kernel, generate
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.core.buffers import address_of, allocate
from jitdnn.runtime import code, openmp, settings

# Below a few microseconds of work each, a second thread costs more than it saves.
_CYCLES_PER_WORKER = 15_000


@dataclass(frozen=True)
class Plan:
    """A kernel and the run-time sizes that fit it to one problem. Many plans share a kernel."""

    kernel: Kernel
    sizes: Mapping[str, int]
    estimated_cycles: int
    # The kernel's last tensors, which no call gives.
    constants: tuple[NDArray[Any], ...] = ()
    # If a call's last argument is its scratch, the workers that has room for; otherwise 0.
    scratchpad_workers: int = 0

    @property
    def useful_workers(self) -> int:
        return max(1, self.estimated_cycles // _CYCLES_PER_WORKER)

    @property
    def most_workers(self) -> int:
        return self.scratchpad_workers or self.useful_workers

    def with_callers_scratch(self) -> tuple[Plan, int]:
        """The plan and its bytes of scratch, for up to today's thread count and any alignment."""
        workers, known = self.launch_sizes()["workers"], self._callers_scratch
        if workers not in known:
            needed = generate(self.kernel).scratch_bytes
            size = max(evaluate(needed, {**self.sizes, "workers": n + 1}) for n in range(workers))
            known[workers] = replace(self, scratchpad_workers=workers), size and size + CACHE_LINE
        return known[workers]

    def launch_sizes(self) -> dict[str, int]:
        """The value of every run-time symbol, at today's thread count."""
        return {"workers": min(settings.get_num_threads(), self.most_workers), **self.sizes}

    @cached_property
    def _callers_scratch(self) -> dict[int, tuple[Plan, int]]:
        """Kept for each count of workers, because finding it means writing the kernel's IR."""
        return {}


class _Scratch(threading.local):
    """Each calling thread keeps its scratch, so that calls do not pay for fresh pages."""

    # Its bytes, address and owner, as one value so that it is replaced at once.
    space: tuple[int, int, object] = (0, 0, None)

    def grow(self, size: int) -> tuple[int, int, object]:
        self.space = _Scratch.space  # frees the old first
        storage = allocate(size)
        space = self.space = size, address_of(storage), storage
        return space


_scratch = _Scratch()

# The words of a kernel's `HEADER`, then what keeps the scratch alive.
Header = tuple[int, int, int, int, object]


class Executable:
    """A plan with its machine code. It trusts the addresses that it gets."""

    def __init__(self, plan: Plan) -> None:
        kernel = plan.kernel
        self._plan, self._code = plan, code.kernel_code(kernel)
        self._most_workers = plan.most_workers
        self._scratch_bytes: dict[int, int] = {}
        self._pack = struct.Struct(f"{len(HEADER)}P{len(kernel.sizes)}q{len(kernel.tensors)}P").pack
        self.address = ctypes.cast(self._code.run, ctypes.c_void_p).value or 0

        sizes = [plan.sizes[name] for name in kernel.sizes]
        first, given = len(HEADER) + len(sizes), len(kernel.tensors) - len(plan.constants)
        # The kernel's table, with zeros for what a call brings.
        self.table = (*[0] * len(HEADER), *sizes, *[0] * given, *map(address_of, plan.constants))
        # The word of the table that takes each address of a call.
        self.places = [
            *range(first, first + given),
            *[SCRATCH_WORD] * (plan.scratchpad_workers > 0),
        ]

    def __call__(self, addresses: list[int]) -> None:
        header = self.header()
        words = [*header[:-1], *self.table[len(HEADER) :]]
        for place, address in zip(self.places, addresses, strict=True):
            words[place] = address
        words[SCRATCH_WORD] += -words[SCRATCH_WORD] % CACHE_LINE
        self._code.run(self._pack(*words))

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
        if self._plan.scratchpad_workers:
            return 0
        return int(
            self._code.scratch_bytes(self._pack(0, 0, 0, workers, *self.table[len(HEADER) :]))
        )
