"""How much other processes disturbed a timing."""

import os
import time
from collections.abc import Callable, Sequence

from jitdnn.core import system

MOST_INTERFERENCE = 0.1
BUSY_NOTE = (
    f"* Other processes or the hypervisor took over {MOST_INTERFERENCE:.0%} of the CPUs. "
    "Run these again."
)


class Interference:
    """Watches what other processes and the hypervisor take of the CPUs from now on."""

    def __init__(self, children: Sequence[Callable[[], float]] = ()) -> None:
        """`children` give the CPU time of processes that work for this one."""
        self._own_clocks = [time.process_time, *children]
        self._foreign, self._start = self._foreign_seconds(), time.perf_counter()

    def share(self) -> float:
        """0 where the system does not say."""
        taken = max(0.0, self._foreign_seconds() - self._foreign)
        return taken / (os.cpu_count() or 1) / (time.perf_counter() - self._start)

    def _foreign_seconds(self) -> float:
        if (busy := system.busy_seconds()) is None:
            return 0.0
        return busy - sum(clock() for clock in self._own_clocks)
