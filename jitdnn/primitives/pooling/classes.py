"""The two pooling primitives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.kernels.stencil.window import Window
from jitdnn.operators.layouts import channels_last, laid_out
from jitdnn.operators.pooling import AveragePooling, MaxPooling
from jitdnn.primitives.images import LIMIT, WindowDesc, output_count, spelled_window
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(WindowDesc):
    algorithm: Algorithm
    kernel: Sequence[int]

    _algorithms = (
        Algorithm.pooling_max,
        Algorithm.pooling_avg_include_padding,
        Algorithm.pooling_avg_exclude_padding,
    )

    def _check(self) -> None:
        self._check_resizing()
        if self.dilates is None or not self._integers("dilates"):
            self._set("dilates", (0,) * len(self._dims("src")[2:]))
        self._check_per_axis("strides", "kernel", "padding_l", "padding_r", "dilates")
        if math.prod(self.kernel) >= LIMIT:
            self._refuse(f"kernel is {self.kernel}, but its volume must be below 2**31")
        excludes_padding = self.algorithm is Algorithm.pooling_avg_exclude_padding
        for w, right in zip(self._along_axes(), self.padding_r, strict=True):
            if max(output_count(w, right), 0) != w.outputs:
                self._refuse_size(w, right)
            if excludes_padding and w.has_empty_window():
                self._refuse(
                    f"{w.name} {w.inputs} with {spelled_window(w, right)} has a window wholly in "
                    "the padding, so pooling_avg_exclude_padding has nothing to average"
                )

    def _along_axes(self) -> list[Window]:
        return self._windows(self.kernel).along_axes(self._dims("src")[2:], self._dims("dst")[2:])

    def _forward(self) -> MaxPooling | AveragePooling:
        sizes, windows = self._dims("dst")[2:], self._windows(self.kernel)
        is_max = self.algorithm is Algorithm.pooling_max
        if windows.are_global(self._dims("src")[2:], sizes):
            # With no window in it, an operator serves images of any size.
            return (
                MaxPooling(sizes, None, windows.have_few_taps) if is_max else AveragePooling(sizes)
            )
        if is_max:
            return MaxPooling(sizes, windows)
        counts_padding = self.algorithm is Algorithm.pooling_avg_include_padding
        divisor = math.prod(self.kernel) if counts_padding else None
        return AveragePooling(sizes, windows, divisor=divisor)

    def _get(self, name: str) -> MemoryDesc:
        is_inference = getattr(self, "prop_kind", None) is PropKind.forward_inference
        if name != "workspace" or is_inference or self.algorithm is not Algorithm.pooling_max:
            return super()._get(name)
        dims, dtype = self._dims("dst"), self._forward().result_type(name, {})
        return laid_out(MemoryDesc(dims, dtype, "any"), channels_last(len(dims)))

    def _notation(self) -> str:
        parts = ["mb{}ic{}".format(*self._dims("src"))]
        for w in self._along_axes():
            sizes = w.inputs, w.outputs, w.taps, w.stride, w.dilation - 1, w.padding
            pairs = zip("ioksdp", sizes, strict=True)
            parts.append("".join(f"{key}{w.name[0]}{n}" for key, n in pairs if n or key != "d"))
        return "_".join(parts)


class pooling_forward(primitive):
    """The maximum or the average of each window. Max pooling for training fills a workspace."""

    kind = primitive_kind.pooling

    @dataclass(frozen=True)
    class desc(_Desc):
        """Each sequence has a value for each spatial axis. `dilates` count from 0."""

        prop_kind: PropKind
        algorithm: Algorithm
        src_desc: MemoryDesc
        dst_desc: MemoryDesc
        strides: Sequence[int]
        kernel: Sequence[int]
        padding_l: Sequence[int]
        padding_r: Sequence[int]
        dilates: Sequence[int] = field(default=(), kw_only=True)

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True


class pooling_backward(primitive):
    """Gives each gradient to the winner of its window, or shares it out as the average did."""

    kind = primitive_kind.pooling

    @dataclass(frozen=True)
    class desc(_Desc):
        """As `pooling_forward.desc`."""

        algorithm: Algorithm
        diff_src_desc: MemoryDesc
        diff_dst_desc: MemoryDesc
        strides: Sequence[int]
        kernel: Sequence[int]
        padding_l: Sequence[int]
        padding_r: Sequence[int]
        dilates: Sequence[int] = field(default=(), kw_only=True)

    class primitive_desc(PrimitiveDesc):
        _forward = pooling_forward.primitive_desc
        _follows_hint = "diff_dst_desc"
