"""The tuner's way of timing, and how much other processes disturbed it."""

import os
import time

from jitdnn.core import system
from jitdnn.tuning.timing import alternate, turn_of, wait_for_idle_workers

__all__ = ["alternate", "foreign_seconds", "turn_of", "wait_for_idle_workers"]


def foreign_seconds() -> float:
    """CPU time, per CPU, that other processes and the hypervisor have taken. 0 if unknown."""
    if (busy := system.busy_seconds()) is None:
        return 0.0
    return (busy - time.process_time()) / (os.cpu_count() or 1)
