"""Matrix multiplication, with batch dims that broadcast."""

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.operators.dequantizing import dequantizing_if_needed
from jitdnn.operators.matmul import MatMul
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class matmul(primitive):
    """dst[..., m, n] = bias + the sum of src[..., m, k] * weights[..., k, n].

    All tensors have one rank. A batch dim of src or weights, and any dim of the bias, may be 1 and
    is then broadcast. A transpose is a layout, such as `ba`; `any` means row-major.
    """

    kind = primitive_kind.matmul

    @dataclass(frozen=True, init=False)
    class desc(OperationDesc):
        """desc(src_desc, weights_desc, [bias_desc,] dst_desc)

        The dims are (..., M, K), (..., K, N) and (..., M, N). The bias has dst's, or 1 for any.
        A dim or a stride may be `RUNTIME_DIM_VAL`; such a dim is so in every tensor that has it.
        """

        src_desc: MemoryDesc
        weights_desc: MemoryDesc
        bias_desc: MemoryDesc
        dst_desc: MemoryDesc
        _optional = ("bias_desc",)
        _takes_runtime_dims = True

        def _forward(self) -> MatMul:
            return MatMul()

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_nibbles = True, ("weights",)
        _takes_scales = _takes_zero_points = "src", "weights", "dst"
        _adapted = staticmethod(dequantizing_if_needed)
