"""Reduction: a sum, an extreme, a product or a norm along any dims."""

import math
from dataclasses import dataclass
from typing import Any

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import checked_number, speaking_of
from jitdnn.operators.attributes import check_broadcasts
from jitdnn.operators.reduction import NORMS, PLAIN, Reduction, unit_dims
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class reduction(primitive):
    """Reduces src along the dims where dst has a size of 1."""

    kind = primitive_kind.reduction

    @dataclass(frozen=True)
    class desc(OperationDesc):
        """The norms sum abs(src) ** p, and add eps or take the larger. The others ignore both."""

        algorithm: Algorithm
        src_desc: MemoryDesc
        dst_desc: MemoryDesc
        p: float = 0.0
        eps: float = 0.0

        _algorithms = (*PLAIN, *NORMS)

        def _checked(self, name: str, value: Any) -> Any:
            if name in ("p", "eps"):
                return checked_number(f"reduction: {name}", value)
            return super()._checked(name, value)

        def _check(self) -> None:
            with speaking_of("reduction"):
                check_broadcasts("dst", self.dst_desc.dims, self.src_desc.dims)
            if self.algorithm in NORMS and not 1 <= self.p < math.inf:
                self._refuse(f"a norm needs a finite p of 1 or more, but got {self.p}")

        def _forward(self) -> Reduction:
            numbers = (self.p, self.eps) if self.algorithm in NORMS else ()
            return Reduction(unit_dims(self.dst_desc.dims), self.algorithm, *numbers)

        def _settings(self) -> str:
            return f"{super()._settings()} p:{self.p:g} eps:{self.eps:g}"

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True
