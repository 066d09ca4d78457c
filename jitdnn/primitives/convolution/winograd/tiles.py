"""The sizes of Winograd tile that a layer allows, and what each costs before any blocking."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from jitdnn.primitives.convolution.layer import Layer
from jitdnn.primitives.convolution.winograd import sampling
from jitdnn.primitives.convolution.winograd.matrices import MOST_POINTS, magnification
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.register_tiles import panel_width

# This keeps the error in f32 well under 1e-4 of the largest result.
_MOST_MAGNIFICATION = 40
# Transforms are unrolled, so their code grows with the points.
_MOST_POINTS_IN_ALL = 100
# Cycles for one multiply-add of vectors, and for one vector at one point of a transform.
_PRODUCT_CYCLES, _TRANSFORM_CYCLES = 0.57, 5
# With fewer tiles than this, the products wait for each other.
_FEWEST_TILES = 4
CONSTRAINT = "a larger tile would be less accurate"


@dataclass(frozen=True)
class Tiling:
    sizes: tuple[int, ...]
    points: int
    tiles: int
    product_cycles: float
    # How many vectors each tensor makes at the points.
    src: int
    weights: int
    dst: int

    @property
    def pace(self) -> float:
        """Cycles to transform a vector. More points crowd the cache and take more arithmetic."""
        return _TRANSFORM_CYCLES * (0.5 + self.points / 72)

    @property
    def cycles(self) -> float:
        return self.product_cycles + self.pace * (self.src + self.weights + self.dst)


def obstacle(layer: Layer) -> str | None:
    """Why Winograd's algorithm does not apply, if it does not."""
    if all(sampling.taps_per_phase(w) == 1 for w in layer.windows):
        return "the kernel is no larger than the stride"
    if not any(_sizes(layer)):
        return "the kernel is too large for an accurate result"
    return next(filter(None, map(sampling.obstacle, layer.windows)), None)


def tilings(lowering: Lowering, layer: Layer) -> dict[str, Tiling]:
    target, windows, found = lowering.target, layer.windows, {}
    width, panel = target.lanes(layer.sum_type), panel_width(target, layer.sum_type)
    src_phases, dst_phases = sampling.phases(windows)
    run = panel if layer.outputs > panel else width
    inputs = -(-layer.inputs // width) * src_phases
    outputs = -(-layer.outputs // run) * run // width * dst_phases
    weights = layer.inputs * src_phases * outputs
    for sizes in _sizes(layer):
        points = _points(layer, sizes)
        tiles = lowering.value(layer.src["batch"].size) * math.prod(
            sampling.periods(w, size) * sampling.residues(w)
            for w, size in zip(windows, sizes, strict=True)
        )
        vectors = [layer.groups * points * n for n in (tiles * inputs, weights, tiles * outputs)]
        products = vectors[1] * max(tiles, _FEWEST_TILES) * _PRODUCT_CYCLES
        found["x".join(map(str, sizes))] = Tiling(sizes, points, tiles, products, *vectors)
    return found


def _sizes(layer: Layer) -> Iterator[tuple[int, ...]]:
    taps = [sampling.taps_per_phase(w) for w in layer.windows]
    for sizes in itertools.product(*(range(1, MOST_POINTS + 2 - n if n > 1 else 2) for n in taps)):
        is_accurate = math.prod(map(magnification, sizes, taps)) <= _MOST_MAGNIFICATION
        if max(sizes) > 1 and is_accurate and _points(layer, sizes) <= _MOST_POINTS_IN_ALL:
            yield sizes


def _points(layer: Layer, sizes: tuple[int, ...]) -> int:
    axes = zip(layer.windows, sizes, strict=True)
    return math.prod(size + sampling.taps_per_phase(w) - 1 for w, size in axes)
