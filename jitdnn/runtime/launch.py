"""A plan, and running it: one native call with the plan's sizes, scratch and threads."""

from __future__ import annotations

import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from jitdnn.codegen.index import evaluate
from jitdnn.codegen.kernel import HEADER, Kernel, generate
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.core.buffers import address_of, allocate
from jitdnn.runtime import code, settings, threads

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
    def most_workers(self) -> int:
        return self.scratchpad_workers or max(1, self.estimated_cycles // _CYCLES_PER_WORKER)

    def with_callers_scratch(self) -> tuple[Plan, int]:
        """The plan and its bytes of scratch, for up to today's thread count and any alignment."""
        needed, workers = generate(self.kernel).scratch_bytes, self.launch_sizes()["workers"]
        size = max(evaluate(needed, {**self.sizes, "workers": n + 1}) for n in range(workers))
        return replace(self, scratchpad_workers=workers), size and size + CACHE_LINE

    def launch_sizes(self) -> dict[str, int]:
        """The value of every run-time symbol, at today's thread count."""
        return {"workers": min(settings.get_num_threads(), self.most_workers), **self.sizes}


class _Scratch(threading.local):
    """Each calling thread keeps its scratch, so that calls do not pay for fresh pages."""

    capacity = address = 0
    _storage: object

    def grow(self, size: int) -> None:
        self.capacity, self._storage = 0, None
        self._storage = allocate(size)
        self.capacity, self.address = size, address_of(self._storage)


_scratch = _Scratch()


class Executable:
    """A plan with its machine code. It trusts the addresses that it gets."""

    def __init__(self, plan: Plan) -> None:
        kernel = plan.kernel
        self._code = code.kernel_code(kernel)
        self._most_workers = plan.most_workers
        self._sizes = [plan.sizes[name] for name in kernel.sizes]
        words = f"{len(HEADER)}P{len(kernel.sizes)}q{len(kernel.tensors)}P"
        self._table = struct.Struct(words).pack
        self._scratch_bytes: dict[int, int] = {}
        self._plan, self._constants = plan, [address_of(array) for array in plan.constants]

    def __call__(self, addresses: list[int]) -> None:
        workers = min(settings.get_num_threads(), self._most_workers)
        scratch = addresses.pop() if self._plan.scratchpad_workers else None
        words = workers, *self._sizes, *addresses, *self._constants
        if scratch is None:
            if (needed := self._scratch_bytes.get(workers)) is None:
                needed = self._scratch_bytes[workers] = self._code.scratch_bytes(
                    self._table(0, 0, 0, *words)
                )
            if needed > _scratch.capacity:
                _scratch.grow(needed)
            scratch = _scratch.address
        parallel, pool = threads.with_workers(workers)
        self._code.run(self._table(parallel, pool, scratch + -scratch % CACHE_LINE, *words))
