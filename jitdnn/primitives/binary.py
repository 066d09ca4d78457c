"""Binary: arithmetic, comparison or selection on two tensors, which broadcast."""

from dataclasses import dataclass
from typing import ClassVar

from jitdnn.core import keys
from jitdnn.core.activations import BINARY
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind, query
from jitdnn.operators.elementwise import Binary
from jitdnn.primitives.operation import ABSENT, OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import QUERIES, PrimitiveDesc


class binary(primitive):
    """dst = src0 + src1, or sub, mul, div, min or max. dst may be src0 itself.

    A comparison gives 1 or 0. `binary_select` gives src0 where src2 is not 0, and elsewhere src1.

    `attr.set_scales` multiplies a source first, which brings quantized ones to common units.
    """

    kind = primitive_kind.binary

    @dataclass(frozen=True, init=False)
    class desc(OperationDesc):
        """desc(algorithm, src0_desc, src1_desc, [src2_desc,] dst_desc)

        The tensors have one rank. Each source broadcasts along its dims of 1. Only `binary_select`
        reads src2.
        """

        algorithm: Algorithm
        src0_desc: MemoryDesc
        src1_desc: MemoryDesc
        src2_desc: MemoryDesc = ABSENT
        dst_desc: MemoryDesc  # type: ignore[misc]

        _algorithms = tuple(BINARY)
        _optional = ("src2_desc",)

        def _check(self) -> None:
            if self.algorithm is Algorithm.binary_select and self.src2_desc.is_zero():
                self._refuse("binary_select needs src2_desc, the condition, before dst_desc")
            super()._check()

        def _forward(self) -> Binary:
            return Binary(self.algorithm)

        def _get(self, name: str) -> MemoryDesc:
            return super()._get(name.replace("_", ""))

    class primitive_desc(PrimitiveDesc):
        _queries: ClassVar = {**QUERIES, query.src_md: (keys.SRC_0, keys.SRC_1, keys.SRC_2)}
        _takes_post_ops, _takes_scales = True, ("src_0", "src_1")

        def src0_desc(self) -> MemoryDesc:
            """The first source."""
            return self.src_desc(0)

        def src1_desc(self) -> MemoryDesc:
            """The second source."""
            return self.src_desc(1)

        def src2_desc(self) -> MemoryDesc:
            """The condition of a select. If there is none, the zero descriptor."""
            return self.src_desc(2)
