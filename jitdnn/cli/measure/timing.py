"""The tuner's way of timing, and how much other processes disturbed it."""

import os
import time
from pathlib import Path

from jitdnn.tuning.timing import alternate, turn_of, wait_for_idle_workers

__all__ = ["alternate", "foreign_seconds", "turn_of", "wait_for_idle_workers"]


def foreign_seconds() -> float:
    """CPU time, per CPU, that other processes and the hypervisor have taken. 0 if unknown."""
    try:
        ticks = Path("/proc/stat").read_text().split()[1:9]
    except OSError:
        return 0.0
    user, nice, system, _idle, _iowait, _irq, _softirq, stolen = map(int, ticks)
    busy = (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK")
    return (busy - time.process_time()) / (os.cpu_count() or 1)
