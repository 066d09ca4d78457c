"""The sizes of Winograd tile that a layer allows, and what each costs before any blocking."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jitdnn.codegen.elements import INTEGERS
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.winograd import sampling
from jitdnn.kernels.convolution.winograd.matrices import MOST_POINTS, magnification
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.schedule import Schedule

# This keeps the error in f32 well under 1e-4 of the largest result.
_MOST_MAGNIFICATION = 40
# Transforms are unrolled, so their code grows with the points.
_MOST_POINTS_IN_ALL = 100
# The costs below were fitted to profiles of ResNet, VGG and DCGAN layers with AVX2.
# Cycles for one multiply-add of vectors, and to transform one vector of a tile with 36 points.
_PRODUCT_CYCLES, _TRANSFORM_CYCLES = 0.57, 5
# Weights have few taps, and seldom need a patch.
_READING_WEIGHTS = 0.6
# With fewer rows than this, products wait for each other. Starting a sum costs a few terms.
_FEWEST_ROWS, _START = 5, 3
CONSTRAINT = "it has a size for each spatial axis, and is limited by accuracy and code size"


class Transform(NamedTuple):
    vectors: int
    cycles_each: float

    @property
    def cycles(self) -> float:
        return self.vectors * self.cycles_each


@dataclass(frozen=True)
class Tiling:
    sizes: tuple[int, ...]
    points: int
    tiles: int
    product_cycles: float
    src: Transform
    # The other factor, and the result: the weights and dst, in the order of the direction.
    right: Transform
    result: Transform

    @property
    def cycles(self) -> float:
        return self.product_cycles + self.src.cycles + self.right.cycles + self.result.cycles


def obstacle(layer: Layer) -> str | None:
    """Why Winograd's algorithm does not apply, if it does not."""
    if layer.src.dtype in INTEGERS:
        return "integer sums must be exact"
    if all(sampling.taps_per_phase(w) == 1 for w in layer.windows):
        return "the kernel is no larger than the stride"
    if not any(_sizes(layer)):
        return "the kernel is too large for an accurate result"
    return next(filter(None, map(sampling.obstacle, layer.windows)), None)


def tilings(schedule: Schedule, layer: Layer, is_gradient: bool) -> dict[str, Tiling]:
    target, windows, found = schedule.target, layer.windows, {}
    width, panel = target.lanes(layer.sum_type), panel_width(target, layer.sum_type)
    src_phases, dst_phases = sampling.phases(windows)
    run = panel if layer.outputs > panel else width
    inputs = -(-layer.inputs // width) * src_phases
    outputs = -(-layer.outputs // run) * run // width * dst_phases
    weights = layer.inputs * src_phases * outputs
    for sizes in _sizes(layer):
        points = _points(layer, sizes)
        tiles = schedule.value(layer.src["batch"].size) * math.prod(
            sampling.periods(w, size) * sampling.residues(w)
            for w, size in zip(windows, sizes, strict=True)
        )
        # More points crowd the cache, and take more arithmetic each.
        each, pace = layer.groups * points, _TRANSFORM_CYCLES * (1 + points / 36) / 2
        src, dst = (Transform(each * tiles * n, pace) for n in (inputs, outputs))
        filters = Transform(each * weights, pace * (1 if is_gradient else _READING_WEIGHTS))
        rows, terms = (layer.inputs, tiles) if is_gradient else (tiles, layer.inputs * src_phases)
        columns = each * outputs * (src_phases if is_gradient else 1)
        products = columns * max(rows, _FEWEST_ROWS) * (terms + _START) * _PRODUCT_CYCLES
        others = (dst, filters) if is_gradient else (filters, dst)
        found["x".join(map(str, sizes))] = Tiling(sizes, points, tiles, products, src, *others)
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
