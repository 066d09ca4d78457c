"""What the descriptors of convolution, pooling and resampling share."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn, cast

from jitdnn.core.layout import Ints
from jitdnn.kernels.stencil.window import Window
from jitdnn.operators.layouts import spatial_axes
from jitdnn.operators.pooling import Windows
from jitdnn.primitives.operation import OperationDesc

# The kernels' tables hold 32-bit integers.
LIMIT = 2**31
_LOWEST = {"strides": 1, "kernel": 1, "dilates": 0, "padding_l": 0, "padding_r": 1 - LIMIT}


class ImageDesc(OperationDesc):
    """Its src and dst are (batch, channels, space...)."""

    def _check_batch(self) -> None:
        self._check_rank("src", 3)
        src, dst = self._dims("src"), self._dims("dst")
        if len(dst) != len(src) or dst[0] != src[0]:
            self._refuse_dims(
                "dst", f"needs the rank and the batch size of {self._role('src')}, which has {src}"
            )

    def _check_resizing(self) -> None:
        """For an operation on each channel by itself."""
        self._check_batch()
        if (src := self._dims("src"))[1] != self._dims("dst")[1]:
            self._refuse_dims("dst", f"needs the channels of {self._role('src')}, which has {src}")
        for name in "src", "dst":
            if max(self._dims(name)[2:]) >= LIMIT:
                self._refuse_dims(name, "spatial sizes end at 2**31 - 1")


class WindowDesc(ImageDesc):
    """A window slides over the image. Each of these has a value for each spatial axis."""

    strides: Sequence[int]
    dilates: Sequence[int]
    padding_l: Sequence[int]
    padding_r: Sequence[int]

    def _check_per_axis(self, *names: str) -> None:
        axes = spatial_axes(len(self._dims("src")))
        for name in names:
            values = self._integers(name)
            if len(values) != len(axes):
                self._refuse(
                    f"{name} is {values}, but needs {len(axes)} values, for {', '.join(axes)}"
                )
            for axis, value in zip(axes, values, strict=True):
                if not _LOWEST[name] <= value < LIMIT:
                    limit = f"at least {_LOWEST[name]}" if value < LIMIT else "below 2**31"
                    self._refuse(f"{name} has {value} for {axis}, but must be {limit}")

    def _integers(self, name: str) -> Ints:
        """Makes a parameter a tuple of integers."""
        given = getattr(self, name)
        try:
            values = tuple(map(operator.index, given))
        except TypeError:
            self._refuse(f"{name} must be a sequence of integers, but got {given!r}")
        self._set(name, values)
        return values

    def _windows(self, kernel: Sequence[int]) -> Windows:
        dilation = tuple([gaps + 1 for gaps in self.dilates])
        return Windows(tuple(kernel), tuple(self.strides), tuple(self.padding_l), dilation)

    def _refuse_size(self, w: Window, right: int, is_reversed: bool = False) -> NoReturn:
        """`is_reversed` means that src has the window's outputs, and dst its inputs."""
        given, found, expected = w.inputs, w.outputs, str(max(0, output_count(w, right)))
        if is_reversed:
            given, found, least = w.outputs, w.inputs, reach(w) - right
            expected = f"{least} to {least + w.stride - 1}" if w.stride > 1 else str(least)
        message = f"{self._role('dst')} has {w.name} {found}, but {w.name} {given} "
        message += f"with {spelled_window(w, right)} gives {expected}"
        if output_count(w, right) <= 0 and not is_reversed:
            message += ", as the kernel is larger than the padded input"
        if w.dilation > 1 and output_count(replace(w, dilation=w.dilation - 1), right) == w.outputs:
            message += "; the sizes would fit PyTorch's dilation, which counts from 1, "
            message += f"so pass {w.dilation - 2}"
        self._refuse(message)


def output_count(w: Window, right: int) -> int:
    """DNNL divides towards zero, so a first window may overhang."""
    spare = cast(int, w.inputs) + w.padding + right - (w.taps - 1) * w.dilation - 1
    steps = spare // w.stride if spare >= 0 else -(-spare // w.stride)
    return steps + 1


def reach(w: Window) -> int:
    """The number of inputs up to the end of the last window."""
    return cast(int, w.reach(w.outputs)) - w.padding


def spelled_window(w: Window, right: int) -> str:
    dilation = f", dilation {w.dilation - 1}" if w.dilation > 1 else ""
    return f"kernel {w.taps}, stride {w.stride}{dilation} and padding ({w.padding}, {right})"
