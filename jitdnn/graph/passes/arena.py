"""Packs a program's intermediate buffers into one arena. Those that never live together share."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.target import CACHE_LINE
from jitdnn.graph.graph import Value

# Buffers are compared in pairs, and so only this many at a time. Most programs have fewer.
_BATCH = 4096

_Numbers = NDArray[np.int64]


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
    # For each buffer, in the order of their first uses.
    first, last = np.array([*lives.values()], np.int64).reshape(-1, 2).T
    sizes = np.array([room[buffer] for buffer in lives], np.int64)
    starts = np.zeros_like(sizes)
    for begin in range(0, len(lives), _BATCH):
        alive, batch = np.flatnonzero(last[:begin] >= first[begin]), slice(begin, begin + _BATCH)
        taken = _joined(starts[alive], starts[alive] + sizes[alive])
        starts[batch] = _fitted(first[batch], last[batch], sizes[batch], taken)
    offsets = dict(zip(lives, starts.tolist(), strict=True))
    return Arena(offsets, room, int((starts + sizes).max(initial=0)))


def _joined(starts: _Numbers, ends: _Numbers) -> tuple[_Numbers, _Numbers]:
    """The starts and ends of the unbroken runs that some ranges make, which do not overlap."""
    starts, ends = starts[starts < ends], ends[starts < ends]
    return np.setdiff1d(starts, ends), np.setdiff1d(ends, starts)


def _fitted(
    first: _Numbers, last: _Numbers, sizes: _Numbers, taken: tuple[_Numbers, _Numbers]
) -> _Numbers:
    """Where each buffer starts, outside the ranges that are `taken`."""
    by_size = np.argsort(-sizes, kind="stable")
    first, last = first[by_size], last[by_size]
    starts, ends = np.zeros((2, len(sizes)), np.int64)
    for n, size in enumerate(sizes[by_size]):
        neighbours = np.flatnonzero((first[:n] <= last[n]) & (last[:n] >= first[n]))
        lows, highs = np.append(taken[0], starts[neighbours]), np.append(taken[1], ends[neighbours])
        order = lows.argsort()
        free_from = np.maximum.accumulate(np.append(0, highs[order]))
        fits = np.append(lows[order] - free_from[:-1] >= size, True)
        starts[n] = free_from[fits.argmax()]
        ends[n] = starts[n] + size
    return starts[by_size.argsort()]
