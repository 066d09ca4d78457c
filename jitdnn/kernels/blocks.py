"""What the multiplying kernels share about cache blocks: their sizes, and which comes next."""

import math
from collections.abc import Mapping
from typing import Any, cast

from jitdnn.codegen.index import Index, ceil_div, clamp, evaluate, maximum, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tiling import Blocks, Tiles
from jitdnn.kernels.schedule import FEW_TASKS, SERVER_CORES, WANTED_TASKS

# So many tasks keep all of a server's cores busy for nearly the same time.
_PLENTY = 2 * SERVER_CORES
# For the first few tasks, a part of a sum may be so many times shorter than would repay.
_SHORTENING = 8


def at_most(axis: Tiles, length: int) -> Blocks:
    """An axis of constant size in near-equal blocks, of at most `length` or else of one tile."""
    return axis.in_blocks(math.ceil(cast(int, axis.count) / max(1, length // axis.size)))


def more_tasks(blocks: Blocks, other_tasks: Index, wanted: Index = WANTED_TASKS) -> Blocks:
    """The same blocks, or smaller ones if the other axes give too few tasks for the workers."""
    tasks = other_tasks * blocks.count
    if blocks.count == blocks.tiles.count or (isinstance(tasks, int) and tasks >= _PLENTY):
        return blocks
    count = clamp(ceil_div(wanted, other_tasks), blocks.count, blocks.tiles.count)
    return blocks.tiles.in_blocks(count)


def count_parts(terms: Index, shortest: int, tasks: Index, finest_tasks: Index) -> Index:
    """Into how many parts to cut a sum, so that a large server has work.

    A part of `shortest` terms repays storing and adding up its own results. Idle cores cost more
    than that, so a few parts may be shorter if the other axes, cut finest, give hardly any tasks.
    The thread count has no say, as it must not change the order of summation.
    """
    few = minimum(terms // max(1, shortest // _SHORTENING), FEW_TASKS // finest_tasks)
    return maximum(1, maximum(few, minimum(terms // shortest, SERVER_CORES // tasks)))


def longest(blocks: Blocks) -> int:
    """The length of the longest block of an axis of constant size."""
    return min(cast(int, blocks.tiles.extent), cast(int, blocks.longest))


def describe_block(axes: Mapping[str, Blocks], sizes: Mapping[str, int]) -> str:
    """The largest block in words, such as "batch 1, h 14, w 56"."""
    lengths = {name: minimum(cut.longest, cut.tiles.extent) for name, cut in axes.items()}
    return ", ".join(f"{name} {evaluate(length, sizes)}" for name, length in lengths.items())


def next_k_block(
    k: KernelBuilder, done: Index, total: Index, parts: Blocks | None = None
) -> tuple[dict[str, Any], Index]:
    """What to prefetch for: the task that has the next K block, and where along K that starts.

    With the present block, this task has `done` so much of its `total`. If that is all, the next
    block is the first of the next task. With `parts`, each task starts at its own part of K.
    """
    is_last = done >= total  # This is 0 or 1 at run time, so a product stands in for an `if`.
    task = k.later_task(is_last)
    first = parts[task.get("part", 0)].start if parts else 0
    return task, first + done * (1 - is_last)
