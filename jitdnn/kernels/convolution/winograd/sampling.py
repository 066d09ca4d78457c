"""How one spatial axis of each tensor is cut into Winograd tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.convolution.winograd.matrices import Matrix, frozen, transforms


@dataclass(frozen=True)
class Sampling:
    """Each position of `window` holds `ways` interleaved tiles, which `matrix` takes to points.

    A dilation interleaves *residues*, which are separate convolutions with the same weights. A
    stride interleaves *phases*, which have their own weights and so act as further channels.
    """

    window: Window
    # The name of the axis that tells interleaved tiles apart.
    way: str
    ways: int
    matrix: Matrix

    @property
    def name(self) -> str:
        return self.window.name

    @property
    def has_phases(self) -> bool:
        return self.ways > 1 and self.way == self.window.phase

    @property
    def point(self) -> str:
        return f"{self.name}_point"


def taps_per_phase(w: Window) -> int:
    return -(-w.taps // w.stride)


def residues(w: Window) -> int:
    return w.dilation if w.taps > 1 else 1


def phases(windows: Sequence[Window]) -> tuple[int, int]:
    """By how much strides multiply the channels of the source, and of the destination."""
    count = math.prod(w.stride for w in windows)
    return (1, count) if windows[0].transposed else (count, 1)


def obstacle(w: Window) -> str | None:
    """Why the axis cannot be cut into tiles, if it cannot."""
    if w.stride > w.taps:
        return f"the stride along {w.name} is larger than the kernel"
    if residues(w) > 1 and w.stride > 1:
        return f"{w.name} is dilated, and also strided"
    if residues(w) > max(w.inputs, w.outputs, 1):
        return f"the dilation along {w.name} is longer than the axis"
    return None


def periods(w: Window, size: int) -> int:
    """How many groups of interleaved tiles, of `size` outputs each, cover the axis."""
    if w.transposed:
        return -(-(w.outputs + w.padding % w.stride) // (size * residues(w) * w.stride))
    return -(-w.outputs // (size * residues(w)))


def samplings(w: Window, size: int) -> tuple[Sampling, Sampling, Sampling]:
    """For the source, the weights and the destination."""
    inputs, taps, outputs = transforms(size, taps_per_phase(w))
    phases, spread = (w.phase, w.stride), (f"{w.name}_residue", residues(w))
    both = phases if w.stride > 1 else spread

    def sampling(
        extent: int, origin: int, count: int, way: tuple[str, int], matrix: Matrix
    ) -> Sampling:
        lines, period = len(matrix[0]) * way[1], size * way[1]
        return Sampling(Window(w.name, extent, count, lines, period, 1, -origin), *way, matrix)

    count = periods(w, size)
    if not w.transposed:
        return (
            sampling(w.inputs, -w.padding, count, both, frozen(inputs)),
            sampling(w.taps, 0, 1, phases, frozen(taps)),
            sampling(w.outputs, 0, count, spread, frozen(outputs)),
        )
    # Starting the outputs at a whole stride from the padding lets all phases share their inputs.
    first = w.padding // w.stride - (taps_per_phase(w) - 1) * residues(w)
    return (
        sampling(w.inputs, first, count, spread, frozen(inputs)),
        sampling(w.taps, 0, 1, phases, frozen(taps[:, ::-1])),
        sampling(w.outputs, -(w.padding % w.stride), count, both, frozen(outputs)),
    )
