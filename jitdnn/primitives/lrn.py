"""Local response normalization."""

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.layouts import spelled_image
from jitdnn.operators.local_response import LocalResponse
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    algorithm: Algorithm
    local_size: int
    alpha: float
    beta: float
    k: float

    _algorithms = Algorithm.lrn_across_channels, Algorithm.lrn_within_channel

    def _check(self) -> None:
        self._check_rank("data", 2)

    def _forward(self) -> LocalResponse:
        """A window of even size loses its last position, but the mean still counts it."""
        size, across = self.local_size, self.algorithm is Algorithm.lrn_across_channels
        radius = (size - 1) // 2
        return LocalResponse(size, (radius, radius), self.alpha, self.beta, self.k, across)

    def _notation(self) -> str:
        return f"{spelled_image(self._dims('data'))}ls{self.local_size}beta{self.beta:g}"


class lrn_forward(primitive):
    """dst = src * (k + alpha * the mean of src * src over a window) ** -beta."""

    kind = primitive_kind.lrn

    @dataclass(frozen=True)
    class desc(_Desc):
        """The window spans `local_size` channels, or as many positions on each spatial axis."""

        prop_kind: PropKind
        algorithm: Algorithm
        data_desc: MemoryDesc
        local_size: int
        alpha: float
        beta: float
        k: float = 1.0

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True


class lrn_backward(primitive):
    """The gradient of `lrn_forward`. It needs no workspace."""

    kind = primitive_kind.lrn

    @dataclass(frozen=True)
    class desc(_Desc):
        """As `lrn_forward.desc`."""

        algorithm: Algorithm
        data_desc: MemoryDesc
        diff_data_desc: MemoryDesc
        local_size: int
        alpha: float
        beta: float
        k: float = 1.0

    class primitive_desc(PrimitiveDesc):
        _forward = lrn_forward.primitive_desc
