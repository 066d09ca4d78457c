"""What the two directions of pooling check."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import prop_kind
from jitdnn.kernels.stencil.window import Window
from jitdnn.operators.layouts import channels_last, laid_out
from jitdnn.operators.pooling import AveragePooling, MaxPooling, Windows
from jitdnn.primitives.resizing import LIMIT, ResizingDesc

_ALGORITHMS = (
    Algorithm.pooling_max,
    Algorithm.pooling_avg_include_padding,
    Algorithm.pooling_avg_exclude_padding,
)
_LOWEST = {"strides": 1, "kernel": 1, "padding_l": 0, "padding_r": 1 - LIMIT, "dilates": 0}


class PoolingDesc(ResizingDesc):
    algorithm: Algorithm
    strides: Sequence[int]
    kernel: Sequence[int]
    padding_l: Sequence[int]
    padding_r: Sequence[int]
    dilates: Sequence[int]

    def __post_init__(self) -> None:
        self._check_tensors()
        self._require_algorithm("algorithm", _ALGORITHMS)
        self._check_images()
        for name, lowest in _LOWEST.items():
            vars(self)[name] = self._per_axis(name, lowest)
        if math.prod(self.kernel) >= LIMIT:
            self._refuse(f"kernel is {self.kernel}, but its volume must be below 2**31")
        for window, right in zip(self._along_axes(), self.padding_r, strict=True):
            self._check_window(window, right)

    def _per_axis(self, name: str, lowest: int) -> tuple[int, ...]:
        given, count = vars(self)[name], self._images[0].ndims - 2
        try:
            values = tuple(map(operator.index, () if given is None else given))
        except TypeError:
            self._refuse(f"{name} must be a sequence of integers, but got {given!r}")
        if name == "dilates" and not values:
            return (0,) * count
        if len(values) != count:
            self._refuse(f"{name} is {given!r}, but needs a value for each of {count} spatial axes")
        if not all(lowest <= value < LIMIT for value in values):
            self._refuse(f"{name} is {values}, but each must be from {lowest} to 2**31 - 1")
        return values

    def _check_window(self, w: Window, right: int) -> None:
        spare = w.inputs + w.padding + right - (w.taps - 1) * w.dilation - 1
        dilation = f", dilates {w.dilation - 1}" if w.dilation > 1 else ""
        problem = (
            f"{w.name} {w.inputs} with kernel {w.taps}{dilation}, stride {w.stride} "
            f"and padding ({w.padding}, {right})"
        )
        # DNNL rounds towards zero, which keeps a window that overhangs by less than a stride.
        further = -(-spare // w.stride) if spare < 0 else spare // w.stride
        if (expected := max(further + 1, 0)) != w.outputs:
            self._refuse(
                f"{self._names[1]} has {w.name} {w.outputs}, but {problem} gives {expected}"
            )
        if self.algorithm is Algorithm.pooling_avg_exclude_padding and not w.forward().count.all():
            self._refuse(
                f"{problem} has a window wholly in the padding, "
                "so pooling_avg_exclude_padding has nothing to average"
            )

    def _windows(self) -> Windows:
        dilations = tuple(gaps + 1 for gaps in self.dilates)
        return Windows(tuple(self.kernel), tuple(self.strides), tuple(self.padding_l), dilations)

    def _along_axes(self) -> list[Window]:
        src, dst = self._images
        return self._windows().along_axes(src.dims[2:], dst.dims[2:])

    def _forward(self) -> MaxPooling | AveragePooling:
        sizes = self._images[1].dims[2:]
        if self.algorithm is Algorithm.pooling_max:
            return MaxPooling(sizes, self._windows())
        counts_padding = self.algorithm is Algorithm.pooling_avg_include_padding
        divisor = math.prod(self.kernel) if counts_padding else None
        return AveragePooling(sizes, self._windows(), divisor=divisor)

    def _get(self, name: str) -> MemoryDesc:
        is_inference = vars(self).get("prop_kind") is prop_kind.forward_inference
        if name != "workspace" or is_inference or self.algorithm is not Algorithm.pooling_max:
            return super()._get(name)
        dims, dtype = self._images[1].dims, self._forward().result_type(name, {})
        return laid_out(MemoryDesc(dims, dtype, "any"), channels_last(len(dims)))

    def _notation(self) -> str:
        parts = ["mb{}ic{}".format(*self._images[0].dims)]
        for w in self._along_axes():
            sizes = w.inputs, w.outputs, w.taps, w.stride, w.dilation - 1, w.padding
            pairs = zip("ioksdp", sizes, strict=True)
            parts.append("".join(f"{key}{w.name[0]}{n}" for key, n in pairs if n or key != "d"))
        return "_".join(parts)
