"""Resampling to other spatial sizes, by nearest neighbour or by linear interpolation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.stencil.planner import Reads, adjoint, plan
from jitdnn.kernels.stencil.step import Combine
from jitdnn.operators.pooling import Resizing
from jitdnn.operators.tensors import Tensors


@dataclass(frozen=True)
class Resampling(Resizing):
    # "linear", or "nearest-exact", which samples pixels at their centres, or "nearest" at corners.
    mode: str
    # The distances between outputs, in inputs. With None they are the exact ratios of the sizes.
    steps: tuple[float, ...] | None = None
    aligns_corners: bool = False

    kind = "resampling"

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        src, dst = self._images(tensors, "src", "dst")
        then = tensors.epilogue(dst)
        if schedule.elements(dst):
            plan(schedule, Combine.SUM, src, dst, self._reads(tensors), then=then)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        dx, dy = self._images(tensors, "diff_src", "diff_dst")
        if schedule.elements(dy):
            readers = list(map(adjoint, self._reads(tensors), self._inputs(tensors)))
            plan(schedule, Combine.SUM, dy, dx, readers)
        else:
            schedule.copy(None, dx)

    def _reads(self, tensors: Tensors) -> list[Reads]:
        along = self._linear if self.mode == "linear" else self._nearest
        steps = self.steps or [None] * len(self.sizes)
        return list(map(along, self._inputs(tensors), self.sizes, steps))

    def _nearest(self, inputs: int, outputs: int, step: float | None) -> Reads:
        numbers, halves = np.arange(outputs), 1 if self.mode == "nearest-exact" else 0
        if step is None:
            places = (2 * numbers + halves) * inputs // (2 * outputs)
        else:  # PyTorch finds the places in f32, which decides the ties.
            places = ((numbers + halves / 2) * np.float32(step)).astype(np.float32).astype(int)
        return Reads(np.minimum(places, inputs - 1), np.ones_like(numbers), numbers)

    def _linear(self, inputs: int, outputs: int, step: float | None) -> Reads:
        """An input of weight 0 is not read, so that its infinity makes no NaN."""
        numbers = np.arange(outputs)
        places: NDArray[Any]  # An output lies at places / unit.
        if self.aligns_corners or inputs == outputs:
            places, unit = numbers * (inputs - 1), max(outputs - 1, 1)
        elif step is None:
            places, unit = (2 * numbers + 1) * inputs - outputs, 2 * outputs
        else:
            places, unit = (numbers + 0.5) * step - 0.5, 1
        first, rest = np.divmod(np.clip(places, 0, (inputs - 1) * unit), unit)
        weights = np.stack([unit - rest, rest], axis=1).ravel() / unit
        return Reads(first.astype(int), np.where(rest > 0, 2, 1), 2 * numbers, weights=weights)
