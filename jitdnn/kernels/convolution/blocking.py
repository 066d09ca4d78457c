"""Cuts a convolution's output pixels into blocks that fit the cache."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jitdnn.codegen.index import Index, ceil_div, evaluate, maximum, minimum, product
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.schedule import Schedule

# Rows are cut at multiples of this, so that vectors of any width stay whole.
_ROW_GRAIN = 16


@dataclass(frozen=True)
class PixelBlocks:
    """A block is a range of the `cut` axis, with all of each inner axis and one of each outer.

    For example, with `cut` h a block is a few whole rows of one image.
    """

    grid: Mapping[str, Blocks]
    cut: str
    # The most that a block has of each axis, which scratch must hold.
    longest: Mapping[str, Index]
    # For estimates: what that comes to, and sizes that blocks have, ending with the largest.
    largest: Mapping[str, int]
    shapes: Sequence[Mapping[str, int]]


def block_pixels(
    schedule: Schedule,
    batch: Index,
    windows: Sequence[Window],
    fits: Callable[[Mapping[str, int]], bool],
    wanted: int = 1,
    fewest_pixels: Index = 1,
    row_grain: int = _ROW_GRAIN,
    are_summed: bool = False,
    most_pixels: int = 0,
) -> PixelBlocks:
    """The largest blocks that `fits` accepts, or down to `fewest_pixels` to give `wanted` in all.

    If they `are_summed`, as K blocks, they affect the rounding. If `fits` only counts pixels,
    `most_pixels` is the most that it accepts, and no block has more.
    """
    extents: dict[str, Index] = {"batch": batch, **{w.name: w.positions for w in windows}}
    names = list(extents)
    # Without a strict limit, the largest images of a size class may have blocks that overflow.
    value = schedule.value if most_pixels else schedule.typical
    usual = {name: value(extent) for name, extent in extents.items()}
    cut, length = _cut(usual, fits, row_grain)
    if are_summed:
        cut = schedule.settle("pixels.cut", cut)
    outer, inner = names[: names.index(cut)], names[names.index(cut) + 1 :]
    units = tiles(extents[cut], 1 if inner else row_grain)
    inside = product(extents[name] for name in inner)

    # A smaller image of the same size class has more of its rows in a block.
    most_pixels = max(most_pixels, length * math.prod(usual[name] for name in inner))
    pixels = schedule.run_time_constant("block.pixels", most_pixels)
    desired = ceil_div(wanted, product(extents[name] for name in outer))
    count = minimum(minimum(desired, extents[cut] * inside // fewest_pixels), units.count)
    count = maximum(count, ceil_div(extents[cut], maximum(pixels // inside, 1)))
    if are_summed:
        count = schedule.settle("pixels.blocks", count)
    blocks = units.in_blocks(schedule.define(f"{cut}.blocks", count))

    grid = {name: tiles(extents[name], 1).in_runs(1) for name in outer} | {cut: blocks}
    grid |= {name: tiles(extents[name], 1).in_blocks(1) for name in inner}
    longest: dict[str, Index] = {**extents, **dict.fromkeys(outer, 1)}
    longest[cut] = schedule.define(f"{cut}.longest", minimum(blocks.longest, extents[cut]))
    largest = {name: schedule.value(size) for name, size in longest.items()}
    if isinstance(blocks.count, int) and isinstance(inside, int):
        shortest = minimum(units.count // blocks.count * units.size, extents[cut])
        lengths = map(schedule.value, {shortest, longest[cut], blocks[blocks.count - 1].size})
        shapes = [largest | {cut: n} for n in sorted(lengths)]
    else:
        samples = schedule.samples()
        shapes = [{name: evaluate(n, sizes) for name, n in longest.items()} for sizes in samples]
    return PixelBlocks(grid, cut, longest, largest, shapes)


def _cut(
    extents: Mapping[str, int], fits: Callable[[Mapping[str, int]], bool], row_grain: int
) -> tuple[str, int]:
    """The outermost axis of which some length fits, and the longest that does."""
    block, row = dict(extents), list(extents)[-1]
    for cut, extent in extents.items():
        grain = min(row_grain, extent) if cut == row else 1
        lengths = range(grain, extent + grain, grain)
        fitting = bisect.bisect(lengths, False, key=lambda n: not fits(block | {cut: n}))
        # If only one image fits, cutting its rows gives the same block and can also give smaller.
        if fitting >= (2 if cut == "batch" else 1) or cut == row:
            break
        block[cut] = 1
    return cut, lengths[max(fitting - 1, 0)]
