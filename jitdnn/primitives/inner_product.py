"""Inner product, in its three directions."""

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.dequantizing import dequantizing_if_needed
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    _optional = "bias_desc", "diff_bias_desc"

    def _forward(self) -> InnerProduct:
        return InnerProduct()

    def _check(self) -> None:
        self._check_rank("src", 2)
        src, weights = self._dims("src"), self._dims("weights")
        if weights[1:] != src[1:]:
            needs = f"needs (output channels, {', '.join(map(str, src[1:]))})"
            if len(weights) == len(src) == 2 and weights[0] == src[1]:
                needs += "; for weights stored as (in, out), swap the dims and use the tag io"
            self._refuse_dims("weights", f"{self._role('src')} with dims {src} {needs}")
        if 0 in weights:
            self._refuse_dims("weights", "must not be empty")
        outputs = f"the output channels of {self._role('weights')} give"
        self._expect("dst", (src[0], weights[0]), f"the batch of {self._role('src')} and {outputs}")
        self._expect("bias", weights[:1], outputs)


class inner_product_forward(primitive):
    """dst[n, o] = bias[o] + the sum of src[n, ...] * weights[o, ...]."""

    kind = primitive_kind.inner_product

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(prop_kind, src_desc, weights_desc, [bias_desc,] dst_desc)

        The source is (batch, channels, ...), the weights (outputs, channels, ...), the bias
        (outputs) and the destination (batch, outputs). Any layout may be `any`.
        """

        prop_kind: PropKind
        src_desc: MemoryDesc
        weights_desc: MemoryDesc
        bias_desc: MemoryDesc
        dst_desc: MemoryDesc

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_nibbles = True, ("weights",)
        _takes_scales = _takes_zero_points = "src", "weights", "dst"
        _adapted = staticmethod(dequantizing_if_needed)


class inner_product_backward_data(primitive):
    """diff_src[n, ...] = the sum of diff_dst[n, o] * weights[o, ...]."""

    kind = primitive_kind.inner_product

    @dataclass(frozen=True)
    class desc(_Desc):
        """desc(diff_src_desc, weights_desc, diff_dst_desc)"""

        diff_src_desc: MemoryDesc
        weights_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

    class primitive_desc(PrimitiveDesc):
        _forward = inner_product_forward.primitive_desc


class inner_product_backward_weights(primitive):
    """diff_weights[o, ...] = the sum of diff_dst[n, o] * src[n, ...]; diff_bias sums diff_dst."""

    kind = primitive_kind.inner_product

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc)"""

        src_desc: MemoryDesc
        diff_weights_desc: MemoryDesc
        diff_bias_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

    class primitive_desc(PrimitiveDesc):
        _forward = inner_product_forward.primitive_desc
