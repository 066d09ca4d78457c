"""The inner product, which is PyTorch's linear layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import magnitude
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View, scratch
from jitdnn.core.tags import Blocks
from jitdnn.kernels.convolution.linear import plan_linear_gradient, suits_linear_gradient
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.words import terms_per_word
from jitdnn.kernels.zero_points import ZeroPoint, less_zero_point, source_of_product
from jitdnn.operators.layouts import laid_out, row_major, spatial_axes, spelled_image
from jitdnn.operators.operator import Descs, Shapes
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import check_product_types
from jitdnn.operators.weighted import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    Weighted,
    WordLayouts,
    roles_of,
    zero_point_of,
)


@dataclass(frozen=True)
class InnerProduct(Weighted):
    """dst[n, o] = bias[o] + the sum of src[n, ...] * weights[o, ...]."""

    kind = "inner_product"

    def shapes(self, given: Shapes) -> Shapes:
        (batch, *features), outputs = given["src"], given["weights"][0]
        return {"weights": (outputs, *features), "bias": (outputs,), "dst": (batch, outputs)}

    def layouts_for(self, tensors: Descs, target: Target, words: WordLayouts) -> Descs:
        """Source and weights agree on the order of features, so that those merge into one axis."""
        roles, width = roles_of(tensors), panel_width(target, check_product_types(tensors))
        src, weights = tensors[roles.src], tensors[roles.weights]
        features = [*range(2, src.ndims), 1]
        if model := next((md for md in (src, weights) if not md.is_any), None):
            features.sort(key=lambda dim: -abs(model.strides[dim]) if model.dims[dim] > 1 else 0)
        # Panels lie along the axis that is not summed, one register tile wide.
        along, summed = (features[-1], 0) if roles is BACKWARD_DATA else (0, features[-1])
        size = weights.dims[along]
        blocks: Blocks = ((along, width),)
        if roles is not BACKWARD_WEIGHTS:
            data = tensors["src" if roles is FORWARD else "diff_dst"].data_type
            terms = math.prod(weights.dims[1:]) if summed else weights.dims[0]
            word = terms_per_word(target, data, weights.data_type, terms, terms, words.shortest_run)
            if word > 1 and weights.dims[summed] % word == 0:
                blocks += ((summed, word),)
        if along == 0 and size > width // 2:
            weights = laid_out(weights, [0, *features], blocks)
        elif along and (size % width == 0 or (size > width and src.ndims == 2)):
            weights = laid_out(weights, [*features, 0], blocks)
        chosen = {
            roles.src: laid_out(src, [0, *features]),
            roles.weights: laid_out(weights, [0, *features]),
        }
        return {name: row_major(md) for name, md in tensors.items()} | chosen

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        roles = roles_of(tensors)
        features = ["channel", *spatial_axes(len(tensors.shape("src")))]
        src = tensors.view(roles.src, ["batch", *features])
        weights = tensors.view(roles.weights, ["output", *features])
        dst = tensors.view(roles.dst, ["batch", "output"])
        bias = tensors.optional(roles.bias, ["output"])
        scales = tensors.scales(src), tensors.scales(weights)
        weights = less_zero_point(schedule, weights, tensors.zero_points(weights), features[-1])
        zero = zero_point_of(tensors, src, "output")
        src, zero = source_of_product(schedule, src, weights, zero, features)
        zeros = [zero]
        if "weights_zero" in tensors:
            sums = tensors.view("src_sums", ["batch"])
            zeros.append(ZeroPoint(tensors.operand("weights_zero", ["output"]), sums))

        order = _feature_order(features, weights, src)
        with (
            schedule.staged(src, _dense_unless_merging(src, "batch", order)) as src,
            schedule.staged(weights, _dense_unless_merging(weights, "output", order)) as weights,
        ):
            x, w = (cast(View, view.merged("feature", order)) for view in (src, weights))
            if roles is FORWARD:
                then = tensors.scaling(tensors.epilogue(dst).after_adding(bias), *scales)
                x, w = tensors.factors(x, w, dst, along=("feature", "feature"))
                plan_product(
                    schedule, x, w, dst, then, axes=("batch", "output", "feature"), zeros=zeros
                )
            elif roles is BACKWARD_DATA:
                dst, w = tensors.factors(dst, w, x, along=("output", "output"))
                plan_product(schedule, dst, w, x, Epilogue(), axes=("batch", "feature", "output"))
            elif suits_linear_gradient(schedule, x, dst, w):
                plan_linear_gradient(schedule, x, dst, w, bias)
            else:
                plan_product(schedule, x, dst, w, Epilogue(), axes=("feature", "output", "batch"))
                schedule.sum(dst, bias)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {"src": ["batch", *[None] * (len(shapes["src"]) - 1)], "dst": ["batch", None]}

    def operations(self, shapes: Shapes) -> int:
        return 2 * shapes["dst"][0] * math.prod(shapes["weights"])

    def notation(self, shapes: Shapes) -> str:
        return f"{spelled_image(shapes['src'])}oc{shapes['weights'][0]}"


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
