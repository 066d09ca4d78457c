"""Binary: arithmetic on two tensors, which broadcast."""

from dataclasses import dataclass
from typing import ClassVar

from jitdnn.core import keys
from jitdnn.core.activations import BINARY
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind, query
from jitdnn.operators.elementwise import Binary
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import QUERIES, PrimitiveDesc


class binary(primitive):
    """dst = src0 + src1, or sub, mul, div, min or max. dst may be src0 itself.

    `attr.set_scales` multiplies a source first, which brings quantized ones to common units.
    """

    kind = primitive_kind.binary

    @dataclass(frozen=True)
    class desc(OperationDesc):
        """The tensors have one rank. Each source broadcasts along its dims of 1."""

        algorithm: Algorithm
        src0_desc: MemoryDesc
        src1_desc: MemoryDesc
        dst_desc: MemoryDesc

        _algorithms = tuple(BINARY)

        def _forward(self) -> Binary:
            return Binary(self.algorithm)

        def _get(self, name: str) -> MemoryDesc:
            return super()._get(name.replace("_", ""))

    class primitive_desc(PrimitiveDesc):
        _queries: ClassVar = {**QUERIES, query.src_md: (keys.SRC_0, keys.SRC_1)}
        _takes_post_ops, _takes_scales = True, ("src_0", "src_1")

        def src0_desc(self) -> MemoryDesc:
            """The first source."""
            return self.src_desc(0)

        def src1_desc(self) -> MemoryDesc:
            """The second source."""
            return self.src_desc(1)
