"""Packs a program's intermediate buffers into one arena. Those that never live together share."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from jitdnn.codegen.target import CACHE_LINE
from jitdnn.graph.graph import Value


class Arena(NamedTuple):
    offsets: dict[Value, int]
    size: int
    # The most bytes that are in use at one time, which no arena can be smaller than.
    live: int


def plan_arena(uses: Sequence[Collection[Value]]) -> Arena:
    """`uses` has the buffers that each kernel reads or writes.

    The largest buffer goes first, and each takes the lowest gap that is free for all its life.
    """
    lives: dict[Value, tuple[int, int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            lives[buffer] = lives.get(buffer, (time,))[0], time
    by_size = sorted(lives, key=_bytes, reverse=True)
    first, last = np.array([lives[each] for each in by_size], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(by_size)), np.int64)
    changes = np.zeros(len(uses) + 1, np.int64)
    for n, size in enumerate(map(_bytes, by_size)):
        neighbours = np.flatnonzero((first[:n] <= last[n]) & (last[:n] >= first[n]))
        neighbours = neighbours[starts[neighbours].argsort()]
        free_from = np.maximum.accumulate(np.append(0, ends[neighbours]))
        fits = np.append(starts[neighbours] - free_from[:-1] >= size, True)
        starts[n] = free_from[fits.argmax()]
        ends[n] = starts[n] + size
        changes[first[n]] += size
        changes[last[n] + 1] -= size
    offsets = dict(zip(by_size, starts.tolist(), strict=True))
    return Arena(offsets, int(ends.max(initial=0)), int(changes.cumsum().max()))


def _bytes(buffer: Value) -> int:
    return -(-prod(buffer.shape) * buffer.dtype.itemsize // CACHE_LINE) * CACHE_LINE
