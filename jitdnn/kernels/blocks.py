"""What the multiplying kernels share about cache blocks: their sizes, and which comes next."""

import math
from collections.abc import Mapping
from typing import Any, cast

from jitdnn.codegen.index import Index, evaluate, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tiling import Blocks, Tiles


def at_most(axis: Tiles, length: int) -> Blocks:
    """An axis of constant size in near-equal blocks, of at most `length` or else of one tile."""
    return axis.in_blocks(math.ceil(cast(int, axis.count) / max(1, length // axis.size)))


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
