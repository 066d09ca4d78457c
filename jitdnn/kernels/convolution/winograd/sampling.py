"""How one spatial axis of each tensor is cut into Winograd tiles, with any stride or dilation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.index import Index, ceil_div
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.convolution.winograd.matrices import Matrix, transforms


@dataclass(frozen=True)
class Sampling:
    """Each position of `window` holds `ways` interleaved Winograd tiles.

    `matrix` takes a tile's elements to its points. A dilation interleaves *residues*, which are
    separate convolutions with the same weights. A stride interleaves *subgrids*, which have their
    own weights and so act as further channels.
    """

    window: Window
    # The name of the axis that tells interleaved tiles apart.
    way_axis: str
    ways: int
    matrix: Matrix

    @property
    def name(self) -> str:
        return self.window.name

    @property
    def has_subgrids(self) -> bool:
        return self.ways > 1 and self.way_axis == self.window.subgrid

    @property
    def point(self) -> str:
        return f"{self.name}_point"


def taps_per_subgrid(w: Window) -> int:
    return math.ceil(w.taps / w.stride)


def residues(w: Window) -> int:
    return w.dilation if w.taps > 1 else 1


def subgrids(windows: Sequence[Window]) -> tuple[int, int]:
    """By how much strides multiply the channels of the source, and of the destination."""
    count = math.prod(w.stride for w in windows)
    return (1, count) if windows[0].transposed else (count, 1)


def obstacle(w: Window) -> str | None:
    """Why the axis cannot be cut into tiles, if it cannot."""
    if w.stride > w.taps:
        return f"the stride along {w.name} is larger than the kernel"
    if residues(w) > 1 and w.stride > 1:
        return f"{w.name} is dilated, and also strided"
    # A size is left for run time only if it is larger than the dilation.
    if isinstance(w.inputs, int) and residues(w) > max(w.inputs, cast(int, w.outputs), 1):
        return f"the dilation along {w.name} is longer than the axis"
    return None


def periods(w: Window, size: int) -> Index:
    """How many groups of interleaved tiles, of `size` outputs each, cover the axis."""
    if w.transposed:
        return ceil_div(w.outputs + w.padding % w.stride, size * residues(w) * w.stride)
    return ceil_div(w.outputs, size * residues(w))


def samplings(w: Window, size: int) -> tuple[Sampling, Sampling, Sampling]:
    """For the source, the weights and the destination, with `size` outputs in a tile."""
    inputs, taps, outputs = transforms(size, taps_per_subgrid(w))
    by_stride, by_dilation = (w.subgrid, w.stride), (f"{w.name}_residue", residues(w))
    by_either = by_stride if w.stride > 1 else by_dilation

    def sampling(
        extent: Index, origin: int, count: Index, way: tuple[str, int], matrix: NDArray[np.float64]
    ) -> Sampling:
        axis, ways = way
        window = Window(w.name, extent, count, len(matrix[0]) * ways, size * ways, 1, -origin)
        return Sampling(window, axis, ways, tuple(map(tuple, matrix.tolist())))

    count = periods(w, size)
    if not w.transposed:
        return (
            sampling(w.inputs, -w.padding, count, by_either, inputs),
            sampling(w.taps, 0, 1, by_stride, taps),
            sampling(w.outputs, 0, count, by_dilation, outputs),
        )
    # Starting the outputs a whole stride from the padding lets all subgrids share their inputs.
    first = w.padding // w.stride - (taps_per_subgrid(w) - 1) * residues(w)
    return (
        sampling(w.inputs, first, count, by_dilation, inputs),
        sampling(w.taps, 0, 1, by_stride, np.fliplr(taps)),
        sampling(w.outputs, -(w.padding % w.stride), count, by_either, outputs),
    )
