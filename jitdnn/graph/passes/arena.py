"""Packs a program's intermediate buffers into one arena. Those that never live together share."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jitdnn.codegen.target import CACHE_LINE
from jitdnn.graph.graph import Value


class Arena(NamedTuple):
    offsets: dict[Value, int]
    # The bytes that each buffer may fill.
    room: Mapping[Value, int]
    size: int


def plan_arena(uses: Sequence[Collection[Value]], needs: Mapping[Value, int]) -> Arena:
    """`uses` has the buffers that each kernel reads or writes, and `needs` their bytes.

    The largest buffer goes first, and each takes the lowest gap that is free for all its life.
    """
    lives: dict[Value, tuple[int, int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            lives[buffer] = lives.get(buffer, (time,))[0], time
    room = {buffer: size + -size % CACHE_LINE for buffer, size in needs.items()}
    by_size = sorted(lives, key=room.__getitem__, reverse=True)
    first, last = np.array([lives[each] for each in by_size], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(by_size)), np.int64)
    for n, size in enumerate(map(room.__getitem__, by_size)):
        neighbours = np.flatnonzero((first[:n] <= last[n]) & (last[:n] >= first[n]))
        neighbours = neighbours[starts[neighbours].argsort()]
        free_from = np.maximum.accumulate(np.append(0, ends[neighbours]))
        fits = np.append(starts[neighbours] - free_from[:-1] >= size, True)
        starts[n] = free_from[fits.argmax()]
        ends[n] = starts[n] + size
    offsets = dict(zip(by_size, starts.tolist(), strict=True))
    return Arena(offsets, room, int(ends.max(initial=0)))
