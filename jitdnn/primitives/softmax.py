"""Softmax and logsoftmax along one axis."""

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.softmax import Softmax
from jitdnn.primitives.operation import ABSENT, OperationDesc, operation_name
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    axis: int

    def _forward(self) -> Softmax:
        return Softmax(self.axis, is_log=operation_name(type(self)).startswith("log"))


@dataclass(frozen=True)
class _ForwardDesc(_Desc):
    prop_kind: PropKind
    data_desc: MemoryDesc
    axis: int
    dst_desc: MemoryDesc = ABSENT
    _optional = ("dst_desc",)

    def _check(self) -> None:
        self._expect("dst", self.data_desc.dims, "data has")

    def _get(self, name: str) -> MemoryDesc:
        return self.dst_desc if name == "dst" and self.dst_desc.dims else super()._get(name)


@dataclass(frozen=True)
class _BackwardDesc(_Desc):
    diff_data_desc: MemoryDesc
    data_desc: MemoryDesc
    axis: int


class softmax_forward(primitive):
    """dst = exp(src) / sum(exp(src)) along an axis, without overflow. It may work in place."""

    kind = primitive_kind.softmax

    class desc(_ForwardDesc):
        """`axis` counts from 0, and is never negative.

        `dst_desc` is for a result in another type or layout than the data.
        """

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_scales = True, ("src", "dst")


class softmax_backward(primitive):
    """diff_src = dst * (diff_dst - sum(diff_dst * dst)). It may overwrite diff_dst."""

    kind = primitive_kind.softmax

    class desc(_BackwardDesc):
        """`data_desc` describes the forward pass's output."""

    class primitive_desc(PrimitiveDesc):
        _forward = softmax_forward.primitive_desc


class logsoftmax_forward(primitive):
    """dst = src - log(sum(exp(src))) along an axis, without overflow. It may work in place."""

    kind = primitive_kind.logsoftmax

    class desc(_ForwardDesc):
        """`axis` counts from 0, and is never negative.

        `dst_desc` is for a result in another type or layout than the data.
        """

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_scales = True, ("src", "dst")


class logsoftmax_backward(primitive):
    """diff_src = diff_dst - exp(dst) * sum(diff_dst). It may overwrite diff_dst."""

    kind = primitive_kind.logsoftmax

    class desc(_BackwardDesc):
        """`data_desc` describes the forward pass's output."""

    class primitive_desc(PrimitiveDesc):
        _forward = logsoftmax_forward.primitive_desc
