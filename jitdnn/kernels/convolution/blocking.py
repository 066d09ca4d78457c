"""Cuts a convolution's output pixels into blocks that fit the cache."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jitdnn.codegen.index import Index
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.schedule import Schedule

# Fewer pixels than this do not repay fetching the weights, or a halo, once more.
_FEWEST_PIXELS = 192
# Rows are cut at multiples of this, so that vectors of any width stay whole.
_ROW_GRAIN = 16
# The most images in a block. The real batch size is known only at launch.
_MOST_IMAGES = 1 << 12


@dataclass(frozen=True)
class PixelBlocks:
    """A block is a range of the `cut` axis, with all of each inner axis and one of each outer.

    For example, with `cut` h a block is a few whole rows of one image.
    """

    grid: Mapping[str, Blocks]
    cut: str
    # The most that a block can have of each axis, whatever the batch size.
    longest: Mapping[str, int]
    # The sizes that blocks have in this problem, from the smallest to the largest.
    shapes: Sequence[Mapping[str, int]]


def block_pixels(
    schedule: Schedule,
    batch: Index,
    windows: Sequence[Window],
    fits: Callable[[Mapping[str, int]], bool],
    wanted: int = 1,
    row_grain: int = _ROW_GRAIN,
) -> PixelBlocks:
    """The largest blocks that `fits` accepts, or smaller ones to give `wanted` in all."""
    positions = {w.name: w.positions for w in windows}
    extents: dict[str, Index] = {"batch": batch, **positions}
    names, longest = list(extents), {"batch": _MOST_IMAGES if batch != 1 else 1, **positions}
    # Cut the outermost axis of which some length fits.
    for cut in names:
        grain = min(row_grain, longest[cut]) if cut == names[-1] else 1
        lengths = range(grain, longest[cut] + grain, grain)
        fitting = bisect.bisect(lengths, False, key=lambda n: not fits(longest | {cut: n}))
        # If only one image fits, cutting its rows gives the same block and can also give smaller.
        if fitting >= (2 if cut == "batch" else 1) or cut == names[-1]:
            longest[cut] = min(longest[cut], lengths[max(fitting - 1, 0)])
            break
        longest[cut] = 1

    outer, inner = names[: names.index(cut)], names[names.index(cut) + 1 :]
    extent, units = schedule.value(extents[cut]), tiles(extents[cut], grain)
    desired = math.ceil(wanted / math.prod(schedule.value(extents[name]) for name in outer))
    affordable = extent * math.prod(longest[name] for name in inner) // _FEWEST_PIXELS
    count = min(desired, affordable, schedule.value(units.count))
    count = max(count, math.ceil(extent / longest[cut]))
    is_whole = count == 1 and isinstance(extents[cut], int)
    blocks = units.in_blocks(1 if is_whole else schedule.run_time_size(f"{cut}.blocks", count))

    grid = {name: tiles(extents[name], 1).in_runs(1) for name in outer} | {cut: blocks}
    grid |= {name: tiles(extents[name], 1).in_blocks(1) for name in inner}
    shortest = schedule.value(units.count) // count * grain
    last = schedule.value(blocks[count - 1].size)
    sizes = {min(shortest, extent), schedule.value(blocks.longest), last}
    return PixelBlocks(grid, cut, longest, [longest | {cut: min(n, extent)} for n in sorted(sizes)])
