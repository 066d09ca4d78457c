"""Matmul and inner product in f32, on factors that are scaled before they are summed.

That serves floats times integer weights, 4-bit weights, and scales that change along K. Weights
are decoded in registers if their groups are whole words, and are otherwise copied to f32.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from jitdnn.codegen.elements import Word, word_of
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.core.attributes import Attributes
from jitdnn.core.data_types import NIBBLES, data_type
from jitdnn.core.errors import UnimplementedError
from jitdnn.core.tracing import Traced
from jitdnn.kernels import nibbles
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.product.quantized import PANEL
from jitdnn.kernels.product.quantized_planner import QuantizedFactor, plan_quantized_product
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.words import as_words
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.layouts import laid_out, row_major, spatial_axes
from jitdnn.operators.matmul import MatMul, with_batches_as_rows
from jitdnn.operators.operator import Descs, Operator, Shapes
from jitdnn.operators.per_call import quantities
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import BYTES

_FLOATS = data_type.f32, data_type.bf16, data_type.f16
_WORDS = {dtype: cast(Word, word_of(dtype, 4)) for dtype in BYTES}
_WORDS |= {dtype: cast(Word, word_of(dtype, 8)) for dtype in NIBBLES}


def dequantizing_if_needed(operator: Operator, tensors: Descs, attributes: Attributes) -> Operator:
    """The operator itself if it can multiply the factors as they are, and scale their sums."""
    src, weights = tensors["src"].data_type, tensors["weights"].data_type
    is_weight_only = src in _FLOATS and weights in _WORDS
    if is_weight_only and not attributes.fpmath_applies_to_int:
        raise UnimplementedError(
            f"got src {src.name}, weights {weights.name}, but those are supported types "
            "only after attr.set_fpmath_mode(mode, apply_to_int=True)"
        )
    rank, is_matmul = tensors["src"].ndims, isinstance(operator, MatMul)
    summed = {"src": [rank - 1], "weights": [rank - 2]}
    if not is_matmul:
        summed = {name: list(range(1, rank)) for name in summed}
    changes_along_k = any(
        each.kind == "scales" and each.dims(tensors[each.tensor].dims)[dim] != 1
        for each in quantities(attributes, tensors)
        for dim in summed.get(each.tensor, ())
    )
    if is_weight_only or changes_along_k or weights in NIBBLES:
        return DequantizingMatMul() if is_matmul else DequantizingInnerProduct()
    return operator


@dataclass(frozen=True)
class DequantizingMatMul(MatMul):
    def layouts(self, tensors: Descs, target: Target) -> Descs:
        *batches, k, n = range(tensors["weights"].ndims)
        return _layouts(tensors, [*batches, n, k], n, k)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        batches = [f"batch{dim}" for dim in range(len(tensors.shape("dst")) - 2)]
        src = _Factor(tensors, "src", [*batches, "m", "k"], ["k"], batches).real(schedule)
        weights = _Factor(tensors, "weights", [*batches, "k", "n"], ["k"], batches)
        dst = tensors.view("dst", [*batches, "m", "n"])
        then = tensors.epilogue(dst)
        if "bias" in tensors:
            then = then.after_adding(tensors.operand("bias", list(dst.axes)))
        shared = [axis for axis in batches if axis not in weights.stored.axes]
        src, dst, then = with_batches_as_rows(shared, src, dst, then)
        weights.multiply(schedule, src, dst, then)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        """The weights' matrix is fixed, since the groups must be."""
        return {
            tensor: [None if name in ("k", "n") else name for name in names]
            for tensor, names in super().run_time_dims(shapes).items()
        }


@dataclass(frozen=True)
class DequantizingInnerProduct(InnerProduct):
    def layouts(self, tensors: Descs, target: Target) -> Descs:
        rank = tensors["weights"].ndims
        return _layouts(tensors, range(rank), 0, rank - 1)

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        features = ["channel", *spatial_axes(len(tensors.shape("src")))]
        src = _Factor(tensors, "src", ["m", *features], features).real(schedule)
        dst = tensors.view("dst", "mn")
        then = tensors.epilogue(dst).after_adding(tensors.optional("bias", "n"))
        _Factor(tensors, "weights", ["n", *features], features).multiply(schedule, src, dst, then)


def _layouts(tensors: Descs, order: Sequence[int], n: int, k: int) -> Descs:
    """Integer weights lie as words in panels, if the words are whole."""
    for name, desc in tensors.items():
        integers = {"src": BYTES, "weights": _WORDS}.get(name, [data_type.s32, *BYTES])
        if desc.data_type not in (known := [*_FLOATS, *sorted(integers, key=repr)]):
            raise UnimplementedError(
                f"{name} is {desc.data_type.name}, but with weights that are scaled as they are "
                f"read it must be one of {', '.join(each.name for each in known)}"
            )
    weights = tensors["weights"]
    word = _WORDS.get(weights.data_type)
    if word and weights.dims[k] % word.count == 0:
        weights = laid_out(weights, order, ((n, PANEL), (k, word.count)))
    return {name: row_major(desc) for name, desc in {**tensors, "weights": weights}.items()}


class _Factor:
    """An input with its scales and zero points. The `summed` axes become k."""

    def __init__(
        self,
        tensors: Tensors,
        name: str,
        axes: Sequence[str],
        summed: Sequence[str],
        batches: Sequence[str] = (),
    ) -> None:
        self._tensors, self._name, self._axes, self._summed = tensors, name, axes, summed
        whole = tensors.stored(name, axes)
        self._numbers = tensors.scales(whole), tensors.zero_points(whole)
        self._broadcast = {axis: 0 for axis in batches if whole[axis].size == 1}
        self.stored = whole.at(**self._broadcast)

    def multiply(self, schedule: Schedule, src: View, dst: View, then: Epilogue) -> None:
        """Adds the steps of a product that has these weights."""
        if quantized := self._quantized(schedule):
            plan_quantized_product(schedule, src, quantized, dst, then)
        else:
            plan_product(schedule, src, self.real(schedule), dst, then, axes="mnk")

    def real(self, schedule: Schedule) -> View:
        """The numbers that it stands for, in a copy unless it holds them already."""
        view, (scales, zero_points) = self._elements(), self._numbers
        merged = view.merged("k", self._summed)
        if merged and view.dtype in _FLOATS and not scales:
            return merged

        def scaled(value: Traced, *numbers: Traced) -> Traced:
            value = value - numbers[-1] if zero_points else value
            return value * numbers[0] if scales else value

        space = scratch(f"real_{self._name}", data_type.f32, view.sizes)
        schedule.map(scaled, space, view, *filter(None, self._numbers), dtype=data_type.f32)
        return space.flattened("k", self._summed)

    def _quantized(self, schedule: Schedule) -> QuantizedFactor | None:
        """As the kernel that decodes words reads it, if that can."""
        word = _WORDS.get(cast(data_type, self.stored.dtype))
        if word is None or not schedule.elements(self.stored):
            return None
        length = math.prod(schedule.value(self.stored[axis].size) for axis in self._summed)
        group, merged = length, [view and view.merged("k", self._summed) for view in self._numbers]
        for given, view in zip(self._numbers, merged, strict=True):
            if given and (view is None or view["k"].size not in (1, length)):
                return None
            group = math.gcd(group, _group(view["k"]) if view else 0)
        if group % word.count:
            return None
        scales, zero_points = (view and _by_group(schedule, view, group) for view in merged)
        scales = scales or schedule.table("unit_scale", 1, data_type.f32, [])
        return QuantizedFactor(self._words(schedule, word), scales, zero_points, group)

    def _elements(self) -> View:
        return self._tensors.view(self._name, self._axes).at(**self._broadcast)

    def _words(self, schedule: Schedule, word: Word) -> View:
        """In place if neighbours along K lie side by side, and otherwise packed in panels."""
        merged = self.stored.merged("k", self._summed)
        if words := merged and as_words(merged, "k", word.count):
            return words
        view = self._elements()
        merged = view.merged("k", self._summed)
        if merged is None or merged["k"].blocks:
            dense = scratch(f"dense_{self._name}", view.dtype, view.sizes)
            schedule.copy(view, dense)
            merged = dense.flattened("k", self._summed)
        count = merged["k"].size // word.count
        others = {axis: size for axis, size in merged.sizes.items() if axis != "k"}
        words = scratch(f"words_{self._name}", word, others | {"k": count}, ("n", PANEL))
        fields = [merged.stepped("k", first, count, word.count) for first in range(word.count)]
        nibbles.join(schedule, fields, words)
        return words


def _group(axis: Axis) -> int:
    """How many neighbours share a number. 0, which everything divides, means all of them."""
    if axis.size == 1:
        return 0
    return axis.blocks[0][0] if axis.blocks else 1


def _by_group(schedule: Schedule, numbers: View, group: int) -> View:
    """With the axis "group" in place of k, in a copy unless each column and group has its own."""
    along, view = numbers["k"], numbers.at(k=0)
    if own := _group(along):
        blocks = ((own // group, 0),) if own > group else ()
        view = view.with_axes(group=Axis(along.size // group, along.stride, blocks))
    if view["n"].step in (0, 1) and not any(axis.blocks for axis in view.axes.values()):
        return view
    sizes = dict(sorted(view.sizes.items(), key=lambda item: item[0] == "n"))
    spread = scratch(f"spread_{view.buffer.name}", view.dtype, sizes)
    schedule.copy(view, spread)
    return spread
