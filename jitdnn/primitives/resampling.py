"""Resampling to another spatial size, by nearest neighbour or by linear interpolation."""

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
from jitdnn.primitives.images import LIMIT, ImageDesc
from jitdnn.primitives.operation import operation_name
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(ImageDesc):
    algorithm: Algorithm
    factors: Sequence[float] | None

    _optional = "factors", "dst_desc"
    _algorithms = Algorithm.resampling_nearest, Algorithm.resampling_linear

    def _check(self) -> None:
        self._check_rank("src", 3)
        src = self._dims("src")
        scaled = None if self.factors is None else self._scaled_sizes(src[2:])
        if not self._dims("dst"):
            if scaled is None:
                self._refuse("desc needs factors or a dst_desc, but got neither")
            self._set("dst_desc", MemoryDesc(src[:2] + scaled, self._get("src").data_type, "any"))
        # As in DNNL, only the sizes count from here on.
        self._set("factors", None)
        self._check_resizing()
        if 0 in src[2:] and 0 not in (dst := self._dims("dst")):
            self._refuse(f"{self._role('src')} has dims {src}, so no pixel to fill {dst}")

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
        return Resampling(self._dims("dst")[2:], mode)

    def _notation(self) -> str:
        src, dst = self._dims("src"), self._dims("dst")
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

    class primitive_desc(PrimitiveDesc):
        _forward = resampling_forward.primitive_desc
