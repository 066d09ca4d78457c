"""Keeps in the disk cache the plans that take longer to make than their kernels take to load."""

import pickle
from collections.abc import Callable

from jitdnn.runtime import code, disk_cache, tuning_records, warming
from jitdnn.runtime.lowered import Lowered


def recalled(key: str, lower: Callable[[], Lowered]) -> Lowered:
    """What `lower` gives, or gave in an earlier process. Only specialised kernels are kept.

    An entry is trusted as the machine code beside it is.
    """
    if warming.is_recording() or tuning_records.exist():
        return lower()
    key = f"plan of {key}"
    if stored := disk_cache.load(key):
        lowered: Lowered = pickle.loads(stored)
        # Without the code, a layer that was warmed up must take its general kernel.
        if code.is_on_disk(lowered.kernel):
            return lowered
    lowered = lower()
    if not stored and not lowered.kernel.sizes:
        disk_cache.store(key, pickle.dumps(lowered))
    return lowered
