"""Shares out work that is bound by memory, and that may be cut along any of some axes."""

from collections.abc import Mapping

from jitdnn.codegen.index import Index
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.kernels.schedule import Schedule

TASK_ELEMENTS = 1 << 13


def in_tasks(
    schedule: Schedule, sizes: Mapping[str, Index], room: int = TASK_ELEMENTS
) -> dict[str, Blocks]:
    """Cuts axes, given from the outermost, into boxes of about `room` positions."""
    cuts = {}
    for axis, size in reversed([*sizes.items()]):
        whole = schedule.value(size)
        cuts[axis] = tiles(size, 1).in_blocks(1) if whole <= room else tiles(size, 1).in_runs(room)
        room = max(1, room // whole)
    return {axis: cuts[axis] for axis in sizes}
