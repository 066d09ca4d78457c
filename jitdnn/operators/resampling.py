"""Resampling to other spatial sizes, by nearest neighbour or by linear interpolation."""

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.stencil.planner import plan
from jitdnn.kernels.stencil.sampling import Linear, Nearest, Sampling, bits_of
from jitdnn.kernels.stencil.step import Combine
from jitdnn.operators.layouts import spatial_axes
from jitdnn.operators.operator import Shapes
from jitdnn.operators.pooling import Resizing
from jitdnn.operators.tensors import Tensors

# A step comes from a few operations in f64, so it may miss its bounds by this factor.
_ROUNDING = 1 + 2**-40


@dataclass(frozen=True)
class Resampling(Resizing):
    # "linear", or "nearest-exact", which samples pixels at their centres, or "nearest" at corners.
    mode: str
    # The distances between outputs, in inputs. With None they are the exact ratios of the sizes.
    steps: tuple[float, ...] | None = None
    aligns_corners: bool = False

    kind = "resampling"

    def shapes(self, given: Shapes) -> Shapes:
        """A kernel sizes its patches on the ratio of the sizes, so the steps must be near it."""
        shapes, src = super().shapes(given), given["src"]
        if self.steps is not None:
            axes = zip(src[2:], self.sizes, self.steps, strict=False)
            if len(self.steps) != len(self.sizes) or not all(_fits(*axis) for axis in axes):
                raise InvalidArgumentsError(
                    f"src has dims {src}, so steps of {self.steps} do not give {self.sizes} pixels"
                )
        return shapes

    @property
    def _unsized_settings(self) -> object:
        return self.mode, self.steps is None, self.aligns_corners

    @property
    def run_time_settings(self) -> Mapping[str, int]:
        if self.steps is None or self.aligns_corners:
            return {}
        axes = zip(spatial_axes(2 + len(self.steps)), self.steps, strict=True)
        return {f"{axis}.spacing": bits_of(step) for axis, step in axes}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        src, dst = self._images(tensors, "src", "dst")
        then = tensors.epilogue(dst)
        if schedule.elements(dst):
            plan(schedule, Combine.BLEND, src, dst, self._reads(schedule, tensors), then=then)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        dx, dy = self._images(tensors, "diff_src", "diff_dst")
        if schedule.elements(dy):
            readers = [each.backward() for each in self._reads(schedule, tensors)]
            plan(schedule, Combine.SUM, dy, dx, readers)
        else:
            schedule.copy(None, dx)

    def _reads(self, schedule: Schedule, tensors: Tensors) -> list[Sampling]:
        settings, reads = self.run_time_settings, list[Sampling]()
        for axis, inputs, outputs in self._axes(tensors):
            name = f"{axis}.spacing"
            spacing = schedule.run_time_constant(name, settings[name]) if settings else None
            if self.mode == "linear":
                reads.append(Linear(axis, inputs, outputs, spacing, self.aligns_corners))
            else:
                reads.append(Nearest(axis, inputs, outputs, spacing, self.mode == "nearest-exact"))
        return reads


def _fits(inputs: int, outputs: int, step: float) -> bool:
    return outputs * step <= inputs * _ROUNDING and inputs <= (outputs + 1) * step * _ROUNDING
