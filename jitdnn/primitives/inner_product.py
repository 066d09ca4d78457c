"""Inner product, in its three directions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.weighted import roles_of
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    def _forward(self) -> InnerProduct:
        return InnerProduct()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._bind(args, kwargs)
        roles = roles_of([field.removesuffix("_desc") for field in vars(self)])
        src, weights, bias, dst = map(self._get, roles)
        if not 2 <= src.ndims <= 5:
            self._refuse(f"{roles.src} has dims {src.dims}, but its rank must be 2 to 5")
        if weights.dims[1:] != src.dims[1:]:
            advice = ""
            if weights.ndims == src.ndims == 2 and weights.dims[0] == src.dims[1]:
                advice = "; for weights stored as (in, out), swap the dims and use the tag io"
            self._refuse(
                f"{roles.weights} has dims {weights.dims}, but {roles.src} with dims {src.dims} "
                f"needs (output channels, {', '.join(map(str, src.dims[1:]))}){advice}"
            )
        if 0 in weights.dims:
            self._refuse(f"{roles.weights} has dims {weights.dims}, but must not be empty")
        if dst.dims != (expected := (src.dims[0], weights.dims[0])):
            self._refuse(
                f"{roles.dst} has dims {dst.dims}, but the batch of {roles.src} and the output "
                f"channels of {roles.weights} give {expected}"
            )
        if not bias.is_zero() and bias.dims != weights.dims[:1]:
            self._refuse(
                f"{roles.bias} has dims {bias.dims}, but the output channels of {roles.weights} "
                f"give {weights.dims[:1]}"
            )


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
        _optional = ("bias_desc",)

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops, _takes_zero_points = True, ("src", "weights", "dst")


class inner_product_backward_data(primitive):
    """diff_src[n, ...] = the sum of diff_dst[n, o] * weights[o, ...]."""

    kind = primitive_kind.inner_product

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(diff_src_desc, weights_desc, diff_dst_desc)"""

        diff_src_desc: MemoryDesc
        weights_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

        def __init__(
            self, diff_src_desc: MemoryDesc, weights_desc: MemoryDesc, diff_dst_desc: MemoryDesc
        ) -> None:
            super().__init__(diff_src_desc, weights_desc, diff_dst_desc)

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
        _optional = ("diff_bias_desc",)

    class primitive_desc(PrimitiveDesc):
        _forward = inner_product_forward.primitive_desc
