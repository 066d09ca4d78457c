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

# With more taps than the first, the points would leave too few outputs in a tile. Such a kernel is
# cut into pieces of up to the second.
_LONGEST_WHOLE, _LONGEST_PIECE = 7, 6


@dataclass(frozen=True)
class Sampling:
    """Each position of `window` holds `ways` interleaved Winograd tiles.

    `matrix` takes a tile's elements to its points. A dilation interleaves *residues*, which are
    separate convolutions with the same weights. A stride interleaves *subgrids*, which have their
    own weights and so act as further channels. So do the *pieces* into which a long kernel is cut.
    """

    window: Window
    # The name of the axis that tells interleaved tiles apart.
    way_axis: str
    ways: int
    matrix: Matrix
    # How many pieces the tensor has, and how far each begins after the one before.
    pieces: int
    piece_step: int

    @property
    def name(self) -> str:
        return self.window.name

    @property
    def piece_axis(self) -> str:
        return f"{self.name}_piece_subgrid"

    @property
    def subgrids(self) -> dict[str, int]:
        """The axes that act as further channels."""
        if self.pieces > 1:
            return {self.piece_axis: self.pieces}
        return {self.way_axis: self.ways} if self.ways > 1 and not self.residues else {}

    @property
    def residues(self) -> dict[str, int]:
        is_dilated = self.ways > 1 and self.way_axis != self.window.subgrid
        return {self.way_axis: self.ways} if is_dilated else {}

    @property
    def point(self) -> str:
        return f"{self.name}_point"


def taps_per_subgrid(w: Window) -> int:
    return math.ceil(w.taps / w.stride / pieces(w))


def pieces(w: Window) -> int:
    is_long = w.stride == 1 and w.taps > _LONGEST_WHOLE
    return math.ceil(w.taps / _LONGEST_PIECE) if is_long else 1


def residues(w: Window) -> int:
    return w.dilation if w.taps > 1 else 1


def subgrids(windows: Sequence[Window]) -> tuple[int, int]:
    """By how much strides and pieces multiply the channels of the source, and of dst."""
    count, of_src = math.prod(w.stride for w in windows), math.prod(map(pieces, windows))
    return (of_src, count) if windows[0].transposed else (of_src * count, 1)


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
    length = taps_per_subgrid(w)
    inputs, taps, outputs = transforms(size, length)
    by_stride, by_dilation = (w.subgrid, w.stride), (f"{w.name}_residue", residues(w))
    by_either = by_stride if w.stride > 1 else by_dilation

    def sampling(
        extent: Index,
        origin: int,
        count: Index,
        way: tuple[str, int],
        matrix: NDArray[np.float64],
        piece_step: int = 0,
    ) -> Sampling:
        (axis, ways), own_pieces = way, pieces(w) if piece_step else 1
        shifts = len(matrix[0]) * ways + (own_pieces - 1) * abs(piece_step)
        window = Window(w.name, extent, count, shifts, size * ways, 1, -origin)
        rows = tuple(map(tuple, matrix.tolist()))
        return Sampling(window, axis, ways, rows, own_pieces, piece_step)

    count, reach = periods(w, size), length * residues(w)
    if not w.transposed:
        return (
            sampling(w.inputs, -w.padding, count, by_either, inputs, reach),
            sampling(w.taps, 0, 1, by_stride, taps, length),
            sampling(w.outputs, 0, count, by_dilation, outputs),
        )
    # Starting the outputs a whole stride from the padding lets all subgrids share their inputs.
    first = w.padding // w.stride - (length * pieces(w) - 1) * residues(w)
    return (
        sampling(w.inputs, first, count, by_dilation, inputs, -reach),
        sampling(w.taps, 0, 1, by_stride, np.fliplr(taps), length),
        sampling(w.outputs, -(w.padding % w.stride), count, by_either, outputs),
    )
