"""The two pooling primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.kernels.stencil.planner import plan
from jitdnn.kernels.stencil.step import Combine
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.pooling.descriptors import PoolingDesc, PoolingPrimitiveDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.stencil.descriptors import image


class pooling_forward(primitive):
    """The maximum or the average of each window. Max pooling for training fills a workspace."""

    kind = primitive_kind.pooling

    @dataclass(frozen=True)
    class desc(PoolingDesc):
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

        def __post_init__(self) -> None:
            self._require_forward(self.prop_kind)
            super().__post_init__()

    class primitive_desc(PoolingPrimitiveDesc):
        _inputs, _outputs = ("src",), ("dst", "workspace")
        _takes_post_ops = True
        _integers = data_type.s32, data_type.s8, data_type.u8

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            rank = desc.src_desc.ndims
            src, dst = (image(lowering, name, rank) for name in desc._names)
            then = lowering.epilogue(dst, ["batch"])
            if not lowering.elements(dst):
                return
            counts_padding = desc.algorithm is Algorithm.pooling_avg_include_padding
            plan(
                lowering,
                Combine.MAX if desc.algorithm is Algorithm.pooling_max else Combine.MEAN,
                src,
                dst,
                [window.forward() for window in desc._windows()],
                winners=image(lowering, "workspace", rank) if desc._has_workspace else None,
                divisor=math.prod(desc.kernel) if counts_padding else None,
                then=then,
            )


class pooling_backward(primitive):
    """Gives each gradient to the winner of its window, or shares it out as the average did."""

    kind = primitive_kind.pooling

    @dataclass(frozen=True)
    class desc(PoolingDesc):
        """As `pooling_forward.desc`."""

        algorithm: Algorithm
        diff_src_desc: MemoryDesc
        diff_dst_desc: MemoryDesc
        strides: Sequence[int]
        kernel: Sequence[int]
        padding_l: Sequence[int]
        padding_r: Sequence[int]
        dilates: Sequence[int] = field(default=(), kw_only=True)

        _names = "diff_src", "diff_dst"

    class primitive_desc(PoolingPrimitiveDesc):
        _inputs, _outputs = ("diff_dst", "workspace"), ("diff_src",)
        _direction, _forward = PropKind.backward_data, pooling_forward.primitive_desc
        _follows_hint = "diff_dst"

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            rank, windows = desc.diff_src_desc.ndims, desc._windows()
            diff_src, diff_dst = (image(lowering, name, rank) for name in desc._names)
            if not lowering.elements(diff_src):
                return
            if desc._has_workspace:
                winners = image(lowering, "workspace", rank)
                reads = [window.backward() for window in windows]
            else:
                counts_padding = desc.algorithm is Algorithm.pooling_avg_include_padding
                winners, reads = None, [window.shares(counts_padding) for window in windows]
            plan(lowering, Combine.SUM, diff_dst, diff_src, reads, winners=winners)
