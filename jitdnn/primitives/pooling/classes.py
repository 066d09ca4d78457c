"""The two pooling primitives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.primitives.pooling.descriptors import PoolingDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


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

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True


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

    class primitive_desc(PrimitiveDesc):
        _forward = pooling_forward.primitive_desc
        _follows_hint = "diff_dst"
