"""Resampling to another spatial size, by nearest neighbour or by linear interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.errors import checked_number
from jitdnn.operators.layouts import spatial_axes
from jitdnn.operators.resampling import Resampling
from jitdnn.primitives.operation import operation_name
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.resizing import LIMIT, ResizingDesc

_ALGORITHMS = Algorithm.resampling_nearest, Algorithm.resampling_linear


class _Desc(ResizingDesc):
    algorithm: Algorithm
    factors: Sequence[float] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._bind(args, kwargs)
        self._require_algorithm("algorithm", _ALGORITHMS)
        self._check_rank()
        src, dst = self._images
        scaled = None if self.factors is None else self._scaled_sizes(src.dims[2:])
        if dst.is_zero():
            if scaled is None:
                self._refuse("desc needs factors or a dst_desc, but got neither")
            vars(self)["dst_desc"] = dst = MemoryDesc(src.dims[:2] + scaled, src.data_type, "any")
        # As in DNNL, only the sizes count from here on.
        vars(self)["factors"] = None
        self._check_images()
        if 0 in src.dims[2:] and 0 not in dst.dims:
            self._refuse(f"{self._names[0]} has dims {src.dims}, so no pixel to fill {dst.dims}")

    def _scaled_sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        given: Any = self.factors
        subject = f"{operation_name(type(self))}: each of factors"
        try:
            factors = [checked_number(subject, factor) for factor in given]
        except TypeError:
            self._refuse(f"factors must be a sequence of numbers, but got {given!r}")
        if len(factors) != len(sizes) or not all(0 < factor < LIMIT for factor in factors):
            self._refuse(
                f"factors is {given!r}, but needs a number between 0 and 2**31 "
                f"for each of {len(sizes)} spatial axes"
            )
        return tuple(map(int, np.array(sizes, np.float32) * np.array(factors, np.float32)))

    def _forward(self) -> Resampling:
        mode = "nearest-exact" if self.algorithm is Algorithm.resampling_nearest else "linear"
        return Resampling(self._images[1].dims[2:], mode)

    def _notation(self) -> str:
        src, dst = (image.dims for image in self._images)
        axes = zip(spatial_axes(len(src)), src[2:], dst[2:], strict=True)
        sizes = (f"i{name[0]}{inputs}o{name[0]}{outputs}" for name, inputs, outputs in axes)
        return "_".join([f"mb{src[0]}ic{src[1]}", *sizes])


class resampling_forward(primitive):
    """Resizes the spatial axes. Pixels are sampled at their centres, and edges repeat."""

    kind = primitive_kind.resampling

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(prop_kind, algorithm, [factors,] src_desc, [dst_desc])

        Without `dst_desc`, each size is that of src times its factor, rounded down.
        """

        prop_kind: PropKind
        algorithm: Algorithm
        factors: Sequence[float] | None
        src_desc: MemoryDesc
        dst_desc: MemoryDesc

        _optional = "factors", "dst_desc"

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True


class resampling_backward(primitive):
    """The adjoint of `resampling_forward`."""

    kind = primitive_kind.resampling

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(algorithm, [factors,] diff_src_desc, diff_dst_desc). The tensors' sizes decide."""

        algorithm: Algorithm
        factors: Sequence[float] | None
        diff_src_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

        _optional, _names = ("factors",), ("diff_src", "diff_dst")

    class primitive_desc(PrimitiveDesc):
        _forward = resampling_forward.primitive_desc
