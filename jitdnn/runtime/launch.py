"""A plan, and running it: one native call with the plan's sizes, scratch and threads."""

import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jitdnn.codegen.kernel import HEADER, Kernel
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

    @property
    def most_workers(self) -> int:
        return max(1, self.estimated_cycles // _CYCLES_PER_WORKER)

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

    def __call__(self, addresses: Sequence[int]) -> None:
        workers = min(settings.get_num_threads(), self._most_workers)
        if (needed := self._scratch_bytes.get(workers)) is None:
            table = self._table(0, 0, 0, workers, *self._sizes, *addresses)
            needed = self._scratch_bytes[workers] = self._code.scratch_bytes(table)
        if needed > _scratch.capacity:
            _scratch.grow(needed)
        parallel, pool = threads.with_workers(workers)
        self._code.run(
            self._table(parallel, pool, _scratch.address, workers, *self._sizes, *addresses)
        )
