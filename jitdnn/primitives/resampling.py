"""Resampling to another spatial size, by nearest neighbour or by linear interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.errors import checked_number
from jitdnn.kernels.stencil.planner import Reads, adjoint, plan
from jitdnn.kernels.stencil.step import Combine
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import operation_name
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.stencil.descriptors import LIMIT, StencilDesc, StencilPrimitiveDesc, image
from jitdnn.primitives.weighted import spatial_axes

_ALGORITHMS = Algorithm.resampling_nearest, Algorithm.resampling_linear


class _Desc(StencilDesc):
    algorithm: Algorithm
    factors: Sequence[float] | None

    def _check(self) -> None:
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

    def _sizes(self) -> list[tuple[int, int]]:
        src, dst = self._images
        return list(zip(src.dims[2:], dst.dims[2:], strict=True))

    def _reads(self) -> list[Reads]:
        along = _nearest if self.algorithm is Algorithm.resampling_nearest else _linear
        return [along(*sizes) for sizes in self._sizes()]


def _nearest(inputs: int, outputs: int) -> Reads:
    numbers = np.arange(outputs)
    return Reads((2 * numbers + 1) * inputs // (2 * outputs), np.ones_like(numbers), numbers)


def _linear(inputs: int, outputs: int) -> Reads:
    """An input of weight 0 is not read, so that its infinity makes no NaN."""
    numbers, unit = np.arange(outputs), 2 * outputs
    first, rest = np.divmod(
        np.clip((2 * numbers + 1) * inputs - outputs, 0, (inputs - 1) * unit), unit
    )
    weights = np.stack([unit - rest, rest], axis=1).ravel() / unit
    return Reads(first, 1 + (rest > 0), 2 * numbers, weights=weights)


class _PrimitiveDesc(StencilPrimitiveDesc):
    def _problem(self) -> str:
        desc: Any = self._desc
        dims = desc._images[0].dims
        axes = zip(spatial_axes(len(dims)), desc._sizes(), strict=True)
        sizes = (f"i{name[0]}{inputs}o{name[0]}{outputs}" for name, (inputs, outputs) in axes)
        return "_".join([f"mb{dims[0]}ic{dims[1]}", *sizes])


class resampling_forward(primitive):
    """Resizes the spatial axes. Pixels are sampled at their centres, and edges repeat."""

    kind = primitive_kind.resampling

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """Without `dst_desc`, each size is that of src times its factor, rounded down."""

        prop_kind: PropKind
        algorithm: Algorithm
        factors: Sequence[float] | None
        src_desc: MemoryDesc
        dst_desc: MemoryDesc

        _optional = "factors", "dst_desc"

        @overload
        def __init__(
            self,
            prop_kind: PropKind,
            algorithm: Algorithm,
            src_desc: MemoryDesc,
            dst_desc: MemoryDesc,
        ) -> None: ...

        @overload
        def __init__(
            self,
            prop_kind: PropKind,
            algorithm: Algorithm,
            factors: Sequence[float] | None,
            src_desc: MemoryDesc,
            dst_desc: MemoryDesc | None = None,
        ) -> None: ...

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._bind(args, kwargs)
            self._require_forward(self.prop_kind)
            self._check()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs = ("src",), ("dst",)
        _takes_post_ops = True

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            src, dst = (image(lowering, name, desc.src_desc.ndims) for name in desc._names)
            then = lowering.epilogue(dst, ["batch"])
            if lowering.elements(dst):
                plan(lowering, Combine.SUM, src, dst, desc._reads(), then=then)


class resampling_backward(primitive):
    """The adjoint of `resampling_forward`."""

    kind = primitive_kind.resampling

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """The sizes of the two tensors decide; `factors` are only checked for their form."""

        algorithm: Algorithm
        factors: Sequence[float] | None
        diff_src_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

        _optional, _names = ("factors",), ("diff_src", "diff_dst")

        @overload
        def __init__(
            self, algorithm: Algorithm, diff_src_desc: MemoryDesc, diff_dst_desc: MemoryDesc
        ) -> None: ...

        @overload
        def __init__(
            self,
            algorithm: Algorithm,
            factors: Sequence[float] | None,
            diff_src_desc: MemoryDesc,
            diff_dst_desc: MemoryDesc,
        ) -> None: ...

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._bind(args, kwargs)
            self._check()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs = ("diff_dst",), ("diff_src",)
        _direction, _forward = PropKind.backward_data, resampling_forward.primitive_desc

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            dims = desc.diff_src_desc.dims
            diff_src, diff_dst = (image(lowering, name, len(dims)) for name in desc._names)
            if not lowering.elements(diff_dst):
                lowering.copy(None, diff_src)
                return
            reads = list(map(adjoint, desc._reads(), dims[2:]))
            plan(lowering, Combine.SUM, diff_dst, diff_src, reads)
