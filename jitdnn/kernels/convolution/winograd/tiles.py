"""The sizes of Winograd tile that a layer allows, and what each costs before any blocking.

A Winograd tile is a small box of outputs, such as 4 x 4, that one set of transforms computes.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

from jitdnn.codegen.elements import INTEGERS
from jitdnn.codegen.index import Index, evaluate, product
from jitdnn.kernels import costs
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.winograd import sampling
from jitdnn.kernels.convolution.winograd.matrices import MOST_POINTS, magnification
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.schedule import Schedule, class_mean

# This keeps the error in f32 well under 1e-4 of the largest result.
_MOST_MAGNIFICATION = 40
# Transforms are unrolled, so their code grows with the points.
_MOST_POINTS_IN_ALL = 100
# Only a kernel with at least so many taps may use the last two points.
_LONG_KERNEL = 5
CONSTRAINT = "it has a size for each spatial axis, and is limited by accuracy and code size"
# Frozen weights are kept as points up to so many bytes. Points are several times as large as the
# weights, and more would multiply a network's memory for a few percent of its time.
_MOST_KEPT = 4 << 20


class Transform(NamedTuple):
    """Transforming the whole of one tensor once."""

    vectors: int
    cycles: float


@dataclass(frozen=True)
class Tiling:
    # The outputs along each axis of a tile, the points of a tile, and the tiles in the layer.
    sizes: tuple[int, ...]
    points: int
    tiles: int
    product_cycles: float
    src: Transform
    # The weights and then dst for data, and the other way round for the gradient of the weights.
    right: Transform
    result: Transform
    # For frozen weights that may be kept as points, what that costs in place of their transform.
    fetch_cycles: float | None

    @property
    def cycles(self) -> float:
        right = self.right.cycles
        if self.fetch_cycles is not None:
            right = min(right, self.fetch_cycles)
        return self.product_cycles + self.src.cycles + right + self.result.cycles


def obstacle(layer: Layer) -> str | None:
    """Why Winograd's algorithm does not apply, if it does not."""
    if layer.src.dtype in INTEGERS:
        return "integer sums must be exact"
    if all(sampling.taps_per_subgrid(w) == 1 for w in layer.windows):
        return "the kernel is no larger than the stride"
    if not any(_sizes(layer)):
        return "the kernel is too large for an accurate result"
    return next(filter(None, map(sampling.obstacle, layer.windows)), None)


def tilings(schedule: Schedule, layer: Layer, is_gradient: bool) -> dict[str, Tiling]:
    """Each tiling by its name in a plan, such as "4x4"."""
    estimate = _estimator(schedule, layer, is_gradient, schedule.typical)
    return {"x".join(map(str, sizes)): estimate(sizes) for sizes in _sizes(layer)}


def class_factor(schedule: Schedule, layer: Layer, is_gradient: bool, usual: Tiling) -> float:
    """Scales an estimate for the typical image of a size class to the largest, as others are.

    It counts in that smaller images waste more of their tiles, and use each weight less often.
    """
    pixels = layer.src["batch"].size * product(w.outputs for w in layer.windows)
    each = []
    for sample in schedule.samples():
        value = partial(evaluate, values=sample)
        tiling = _estimator(schedule, layer, is_gradient, value)(usual.sizes)
        each.append(tiling.cycles / value(pixels))
    return class_mean(each) * schedule.value(pixels) / usual.cycles


def _estimator(
    schedule: Schedule, layer: Layer, is_gradient: bool, value: Callable[[Index], int]
) -> Callable[[tuple[int, ...]], Tiling]:
    """From the sizes of a tile to its costs, where `value` gives the sizes of the images."""
    target, is_frozen = schedule.target, schedule.is_frozen(layer.weights)
    windows = [replace(w, outputs=value(w.outputs)) for w in layer.windows]
    images = value(layer.src["batch"].size) * math.prod(map(sampling.residues, windows))
    lanes, panel = target.lanes(layer.sum_type), panel_width(target, layer.sum_type)
    src_subgrids, dst_subgrids = sampling.subgrids(windows)
    run = panel if layer.outputs > panel else lanes
    # These count the vectors of channels, for one group at one point.
    inputs = math.ceil(layer.inputs / lanes) * src_subgrids
    outputs = math.ceil(layer.outputs / run) * run // lanes * dst_subgrids
    groups, depth = layer.groups, layer.inputs * src_subgrids

    def transform(vectors: int, points: int) -> Transform:
        vectors *= groups * points
        return Transform(vectors, costs.winograd_transform_cycles(target, vectors, points))

    def estimate(sizes: tuple[int, ...]) -> Tiling:
        points = _points(layer, sizes)
        tiles = images * cast(int, product(map(sampling.periods, windows, sizes)))
        src, dst = transform(tiles * inputs, points), transform(tiles * outputs, points)
        weights = transform(depth * outputs, points)
        columns = groups * points * outputs
        if is_gradient:
            m, n, k = layer.inputs, columns * src_subgrids, tiles
            right, result = dst, weights
        else:
            m, n, k = tiles, columns, depth
            right, result = weights, dst
        cycles = costs.winograd_product_cycles(target, m, n, k, is_gradient)
        fetch = None
        if is_frozen:
            if weights.vectors * target.vector_bytes <= _MOST_KEPT:
                fetch = costs.fetch_cycles(target, weights.vectors, cycles)
            # A transform reads in bursts, and products hide only about half of that.
            wait = costs.fetch_cycles(target, schedule.elements(layer.weights) // lanes, 0) / 2
            right = weights._replace(cycles=weights.cycles + wait)
        return Tiling(sizes, points, tiles, cycles, src, right, result, fetch)

    return estimate


def _sizes(layer: Layer) -> Iterator[tuple[int, ...]]:
    taps = [sampling.taps_per_subgrid(w) for w in layer.windows]
    for sizes in itertools.product(*(range(1, _longest_tile(count) + 1) for count in taps)):
        is_accurate = math.prod(map(magnification, sizes, taps)) <= _MOST_MAGNIFICATION
        if max(sizes) > 1 and is_accurate and _points(layer, sizes) <= _MOST_POINTS_IN_ALL:
            yield sizes


def _longest_tile(taps: int) -> int:
    """The last two points triple the error, and spare only long kernels many products."""
    if taps == 1:
        return 1
    return (MOST_POINTS if taps >= _LONG_KERNEL else MOST_POINTS - 2) + 1 - taps


def _points(layer: Layer, sizes: tuple[int, ...]) -> int:
    axes = zip(layer.windows, sizes, strict=True)
    return math.prod(size + sampling.taps_per_subgrid(w) - 1 for w, size in axes)
