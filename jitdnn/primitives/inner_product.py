"""Inner product. Its three directions are one matrix product over different views."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast, overload

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import magnitude
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View, scratch
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.tags import Blocks
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.words import less_zero_point, terms_per_word
from jitdnn.primitives.layouts import laid_out, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.types import check_product_types
from jitdnn.primitives.weighted import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    Roles,
    WeightedPrimitiveDesc,
    plan_bias_gradient,
    spatial_axes,
)


class _Desc(OperationDesc):
    def _check(self, roles: Roles) -> None:
        src, weights, bias, dst = roles.descs(self)
        if not 2 <= src.ndims <= 5:
            self._refuse(f"{roles.src} has dims {src.dims}, but its rank must be 2 to 5")
        if weights.dims[1:] != src.dims[1:]:
            swapped = weights.ndims == src.ndims == 2 and weights.dims[0] == src.dims[1]
            self._refuse(
                f"{roles.weights} has dims {weights.dims}, but {roles.src} with dims {src.dims} "
                f"needs (output channels, {', '.join(map(str, src.dims[1:]))})"
                + "; for weights stored as (in, out), swap the dims and use the tag io"
                * swapped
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


class _PrimitiveDesc(WeightedPrimitiveDesc):
    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        """Source and weights agree on the order of features, so that those merge into one axis."""
        roles, width = cls._roles, panel_width(target, check_product_types(cls._name(), tensors))
        src, weights = tensors[roles.src], tensors[roles.weights]
        features = [*range(2, src.ndims), 1]
        if model := next((md for md in (src, weights) if not md.is_any), None):
            features.sort(key=lambda dim: -abs(model.strides[dim]) * (model.dims[dim] > 1))
        # Panels lie along the axis that is not summed, one register tile wide.
        along = features[-1] if roles is BACKWARD_DATA else 0
        size = weights.dims[along]
        blocks: Blocks = ((along, width),)
        if roles is not BACKWARD_WEIGHTS:
            summed, data = 0 if along else features[-1], tensors[roles.inputs[0]].data_type
            terms = math.prod(weights.dims[1:]) if summed else weights.dims[0]
            word = terms_per_word(target, data, weights.data_type, terms, terms)
            blocks += ((summed, word),) * (word > 1 and weights.dims[summed] % word == 0)
        if along == 0 and size > width // 2:
            weights = laid_out(weights, [0, *features], blocks)
        elif along and (size % width == 0 or (size > width and src.ndims == 2)):
            weights = laid_out(weights, [*features, 0], blocks)
        chosen = {
            roles.src: laid_out(src, [0, *features]),
            roles.weights: laid_out(weights, [0, *features]),
        }
        return {name: row_major(md) for name, md in tensors.items()} | chosen

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        roles = cls._roles
        features = ["channel", *spatial_axes(roles.descs(desc)[0].ndims)]
        src = lowering.view(roles.src, ["batch", *features], run_time=["batch"])
        weights = lowering.view(roles.weights, ["output", *features])
        dst = lowering.view(roles.dst, ["batch", "output"], run_time=["batch"])
        bias = lowering.optional_view(roles.bias, ["output"])

        src = less_zero_point(lowering, src, lowering.zero_points(src, ["batch"]), features[-1])
        weights = less_zero_point(lowering, weights, lowering.zero_points(weights), features[-1])

        order = _feature_order(features, weights, src)
        with (
            lowering.staged(src, _dense_unless_merging(src, "batch", order)) as src,
            lowering.staged(weights, _dense_unless_merging(weights, "output", order)) as weights,
        ):
            x, w = (cast(View, view.merged("feature", order)) for view in (src, weights))
            if roles is FORWARD:
                then = lowering.epilogue(dst, ["batch"]).after_adding(bias)
                plan_product(lowering, x, w, dst, then, axes=("batch", "output", "feature"))
            elif roles is BACKWARD_DATA:
                plan_product(lowering, dst, w, x, Epilogue(), axes=("batch", "feature", "output"))
            else:
                plan_product(lowering, x, dst, w, Epilogue(), axes=("feature", "output", "batch"))
                plan_bias_gradient(lowering, dst, bias)

    def _problem(self) -> str:
        src, weights, _, _ = self._roles.descs(self._desc)
        keys = ["mb", "ic", *(f"i{axis[0]}" for axis in spatial_axes(src.ndims)), "oc"]
        return "".join(map("{}{}".format, keys, (*src.dims, weights.dims[0])))


def _feature_order(features: list[str], *views: View) -> list[str]:
    """The order in which the first view that has one holds its features as a single axis."""
    for view in views:
        order = sorted(features, key=lambda name: -magnitude(view[name].step))
        if view.merged("feature", order):
            return order
    return features


def _dense_unless_merging(view: View, outer: str, order: list[str]) -> View | None:
    if view.merged("feature", order):
        return None
    sizes = {name: view[name].size for name in (outer, *order)}
    return scratch(f"dense_{view.buffer.name}", view.dtype, sizes)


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

        @overload
        def __init__(
            self,
            prop_kind: PropKind,
            src_desc: MemoryDesc,
            weights_desc: MemoryDesc,
            bias_desc: MemoryDesc | None,
            dst_desc: MemoryDesc,
        ) -> None: ...
        @overload
        def __init__(
            self,
            prop_kind: PropKind,
            src_desc: MemoryDesc,
            weights_desc: MemoryDesc,
            dst_desc: MemoryDesc,
        ) -> None: ...
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._bind(args, kwargs)
            self._require_forward(self.prop_kind)
            self._check(FORWARD)

    class primitive_desc(_PrimitiveDesc):
        _roles = FORWARD


class inner_product_backward_data(primitive):
    """diff_src[n, ...] = the sum of diff_dst[n, o] * weights[o, ...]."""

    kind = primitive_kind.inner_product

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(diff_src_desc, weights_desc, diff_dst_desc)

        The source is (batch, channels, ...), the weights (outputs, channels, ...), the bias
        (outputs) and the destination (batch, outputs). Any layout may be `any`.
        """

        diff_src_desc: MemoryDesc
        weights_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

        def __init__(
            self, diff_src_desc: MemoryDesc, weights_desc: MemoryDesc, diff_dst_desc: MemoryDesc
        ) -> None:
            self._bind((diff_src_desc, weights_desc, diff_dst_desc), {})
            self._check(BACKWARD_DATA)

    class primitive_desc(_PrimitiveDesc):
        _roles, _forward = BACKWARD_DATA, inner_product_forward.primitive_desc


class inner_product_backward_weights(primitive):
    """diff_weights[o, ...] = the sum of diff_dst[n, o] * src[n, ...]; diff_bias sums diff_dst."""

    kind = primitive_kind.inner_product

    @dataclass(frozen=True, init=False)
    class desc(_Desc):
        """desc(src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc)

        The source is (batch, channels, ...), the weights (outputs, channels, ...), the bias
        (outputs) and the destination (batch, outputs). Any layout may be `any`.
        """

        src_desc: MemoryDesc
        diff_weights_desc: MemoryDesc
        diff_bias_desc: MemoryDesc
        diff_dst_desc: MemoryDesc
        _optional = ("diff_bias_desc",)

        @overload
        def __init__(
            self,
            src_desc: MemoryDesc,
            diff_weights_desc: MemoryDesc,
            diff_bias_desc: MemoryDesc | None,
            diff_dst_desc: MemoryDesc,
        ) -> None: ...
        @overload
        def __init__(
            self, src_desc: MemoryDesc, diff_weights_desc: MemoryDesc, diff_dst_desc: MemoryDesc
        ) -> None: ...
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._bind(args, kwargs)
            self._check(BACKWARD_WEIGHTS)

    class primitive_desc(_PrimitiveDesc):
        _roles, _forward = BACKWARD_WEIGHTS, inner_product_forward.primitive_desc
