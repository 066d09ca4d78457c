"""Max and average pooling. Each says which inputs an output reads; a stencil does the rest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jitdnn.codegen.index import Index, product
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.stencil.axis import Divisor
from jitdnn.kernels.stencil.planner import plan
from jitdnn.kernels.stencil.reads import Adaptive, Whole
from jitdnn.kernels.stencil.step import Combine
from jitdnn.kernels.stencil.window import Window
from jitdnn.operators.layouts import alike, channels_last, image_axes, spatial_axes
from jitdnn.operators.operator import Descs, Operator, Pass, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import check_types

_INTEGERS = data_type.s32, data_type.s8, data_type.u8


class Windows(NamedTuple):
    """A value of each for every spatial axis. Dilation counts from 1."""

    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints

    def counts(self, sizes: Sequence[int], ceil_mode: bool) -> Ints:
        """The output's spatial sizes, as in PyTorch. No window starts in the right padding."""
        counts = []
        for size, kernel, stride, padding, dilation in zip(sizes, *self, strict=True):
            spare = size + 2 * padding - dilation * (kernel - 1) - 1
            count = (spare + stride - 1 if ceil_mode else spare) // stride + 1
            if ceil_mode and (count - 1) * stride >= size + padding:
                count -= 1
            counts.append(count)
        return tuple(counts)

    def are_global(self, inputs: Ints, outputs: Ints) -> bool:
        """Whether there is one window, which is the whole image."""
        is_plain = not any(self.padding) and max(self.dilation) == 1
        return self.kernel == inputs and is_plain and all(size == 1 for size in outputs)

    def along_axes(self, inputs: Sequence[Index], outputs: Sequence[Index]) -> list[Window]:
        is_whole = all(len(each) == len(inputs) for each in self)
        if (
            not is_whole
            or min(*self.kernel, *self.stride, *self.dilation) < 1
            or min(self.padding) < 0
        ):
            raise InvalidArgumentsError(
                f"an input with {len(inputs)} spatial axes cannot have {self}"
            )
        places = _place_values(self.kernel)
        fields = inputs, outputs, self.kernel, self.stride, self.dilation, self.padding, places
        return [Window(*axis) for axis in zip(spatial_axes(2 + len(inputs)), *fields, strict=True)]

    @property
    def have_few_taps(self) -> bool:
        """Whether a tap's number fits in a byte."""
        return math.prod(self.kernel) < 256


def _place_values(sizes: Sequence[Index]) -> list[Index]:
    """What a step along each axis adds to a tap's row-major number."""
    return [product(sizes[axis + 1 :]) for axis in range(len(sizes))]


@dataclass(frozen=True)
class Resizing(Operator):
    """From (batch, channels, space...) to other spatial `sizes`, each channel by itself."""

    sizes: Ints

    takes_epilogue = True

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (Pass(("diff_dst", *self.saved), ("diff_src",)),)

    def shapes(self, given: Shapes) -> Shapes:
        if not 1 <= len(self.sizes) == len(given["src"]) - 2 <= 3:
            raise InvalidArgumentsError(f"src has dims {given['src']}, but dst {self.sizes} pixels")
        return dict.fromkeys(("dst", "workspace"), given["src"][:2] + self.sizes)

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        images = {name: md for name, md in tensors.items() if name != "workspace"}
        check_types(images, _INTEGERS if self.kind == "pooling" and "dst" in tensors else ())
        return {**tensors, **alike(images)}

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        axes = spatial_axes(2 + len(self.sizes))
        resized = ["batch", None, *(f"dst.{axis}" for axis in axes)]
        return {"src": ["batch", None, *axes], "dst": resized, "workspace": resized}

    @cached_property
    def layer_key(self) -> str:
        return repr((type(self).__name__, self._unsized_settings))

    @property
    def _unsized_settings(self) -> object:
        raise NotImplementedError

    def _pixels(self, tensors: Tensors) -> tuple[Sequence[Index], Sequence[Index]]:
        """The spatial sizes of src and of dst. A general plan must not use `sizes`."""
        return tensors.shape("src")[2:], tensors.shape("dst")[2:]

    def _axes(self, tensors: Tensors) -> list[tuple[str, Index, Index]]:
        """The name of each spatial axis, and its sizes in src and in dst."""
        return list(zip(spatial_axes(2 + len(self.sizes)), *self._pixels(tensors), strict=True))

    def _images(self, tensors: Tensors, *names: str) -> list[View]:
        return [tensors.view(name, image_axes(2 + len(self.sizes))) for name in names]


@dataclass(frozen=True)
class MaxPooling(Resizing):
    """The workspace has the number of each window's best tap."""

    # With None, one window is the whole image, so the operator serves images of any size.
    windows: Windows | None
    # Then this stands in for `Windows.have_few_taps`.
    has_few_pixels: bool = False

    kind = "pooling"
    saved = ("workspace",)

    @property
    def _unsized_settings(self) -> object:
        return self.windows

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        if name != "workspace":
            return types["src"]
        fits_a_byte = self.windows.have_few_taps if self.windows else self.has_few_pixels
        return data_type.u8 if fits_a_byte else data_type.s32

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        if name == "workspace":  # That is quickest, and lets any backward pass take it.
            return channels_last(len(shape))
        return super().result_order(name, shape, strides)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        src, dst = self._images(tensors, "src", "dst")
        then = tensors.epilogue(dst)
        if schedule.elements(dst):
            reads = self._boxes(tensors)
            winners = tensors.optional("workspace", list(dst.axes))
            plan(schedule, Combine.MAX, src, dst, reads, winners=winners, then=then)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        dx, dy, winners = self._images(tensors, "diff_src", "diff_dst", "workspace")
        if schedule.elements(dx):
            readers = [each.backward() for each in self._boxes(tensors)]
            plan(schedule, Combine.SUM, dy, dx, readers, winners=winners)

    def _boxes(self, tensors: Tensors) -> Sequence[Window | Whole]:
        """Along each axis, the inputs that each output compares."""
        inputs, outputs = self._pixels(tensors)
        if self.windows is not None:
            return self.windows.along_axes(inputs, outputs)
        axes = zip(self._axes(tensors), _place_values(inputs), strict=True)
        return [Whole(*axis, place_value) for axis, place_value in axes]


@dataclass(frozen=True)
class AveragePooling(Resizing):
    # With None it is adaptive: the windows share the input out as evenly as they can.
    windows: Windows | None = None
    # Whether padding counts towards the divisor. What a window overhangs beyond it never does.
    counts_padding: bool = False
    divisor: int | None = None

    kind = "pooling"

    @property
    def _unsized_settings(self) -> object:
        return self.windows, self.counts_padding, self.divisor

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        src, dst = self._images(tensors, "src", "dst")
        then = tensors.epilogue(dst)
        if schedule.elements(dst):
            reads, divisors = self._boxes(tensors)
            plan(schedule, Combine.MEAN, src, dst, reads, divisors=divisors, then=then)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        dx, dy = self._images(tensors, "diff_src", "diff_dst")
        if schedule.elements(dx) and schedule.elements(dy):
            reads, divisors = self._boxes(tensors)
            readers = [each.backward() for each in reads]
            plan(schedule, Combine.SHARES, dy, dx, readers, divisors=divisors)
        else:
            schedule.copy(None, dx)

    def _boxes(self, tensors: Tensors) -> tuple[Sequence[Window | Adaptive], Sequence[Divisor]]:
        """Along each axis, the inputs that each output sums, and its factor of the divisor."""
        if self.windows is None:
            adaptive = [Adaptive(*axis) for axis in self._axes(tensors)]
            return adaptive, adaptive
        windows = self.windows.along_axes(*self._pixels(tensors))
        if self.divisor is not None:
            return windows, [self.divisor, *[1] * (len(windows) - 1)]
        if self.counts_padding:
            return windows, [window.over_padding() for window in windows]
        return windows, windows
