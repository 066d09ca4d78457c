"""Operators whose every result depends only on the inputs' elements at its own position."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import product

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View, scratch
from jitdnn.core.activations import (
    ACTIVATIONS,
    ALGORITHMS,
    BINARY,
    CLIPS,
    COMPARISONS,
    USING_DST,
    Activation,
)
from jitdnn.core.attributes import Attributes, frozen, primitive_attr
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc, dense, outline_of
from jitdnn.core.enums import algorithm
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import broadcast_dims
from jitdnn.core.post_ops import post_ops
from jitdnn.core.traced_math import where
from jitdnn.core.tracing import Formula, Number, Traced
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.attributes import check_broadcasts
from jitdnn.operators.layouts import any_axes, like, row_major, spelled_dims
from jitdnn.operators.operator import AnyShape, Descs, Names, Pass, Shapes
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import BYTES, check_types

# With more sources in one loop, compile time would grow faster than their number.
_SOURCES_AT_A_TIME = 32


def numbered_sources(count: int) -> Names:
    return tuple(f"multiple_src_{number}" for number in range(count))


@dataclass(frozen=True)
class Pointwise(AnyShape):
    def simplified(self, tensors: Descs) -> Descs:
        """Each tensor is one axis if all but single values are dense and lie alike."""
        model, flat = None, {}
        for name, desc in tensors.items():
            outline, size = outline_of(desc), math.prod(desc.dims)
            if desc.inner_blocks or not (outline.is_dense or size == 0):
                return tensors
            if size != 1:
                model = model or (desc.dims, outline.strides)
                if (desc.dims, outline.strides) != model:
                    return tensors
            flat[name] = dense((size,), desc.data_type, None)
        return flat if model else tensors

    def specialises(self, tensors: Descs) -> bool:
        return tensors["dst" if "dst" in tensors else "diff_src"].ndims > 1


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """dst = f(src, operands...). The operands broadcast, and get no gradient."""

    # The name of an activation, one of DNNL's algorithms, or a traced function.
    function: str | algorithm | Formula
    parameters: tuple[float | str, ...] = ()
    operand_count: int = 0

    kind = "eltwise"
    in_place = (("src", "dst"),)

    @cached_property
    def inputs(self) -> Names:
        return "src", *numbered_sources(self.operand_count)

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (Pass((self._kept, "diff_dst", *self.inputs[1:]), ("diff_src",)),)

    @property
    def _kept(self) -> str:
        """The tensor from which the backward pass finds the slope."""
        return (
            "dst" if isinstance(self.function, algorithm) and self.function in USING_DST else "src"
        )

    @cached_property
    def formula(self) -> Formula:
        function = self._activation.function
        return Formula.of(lambda *x: function(*x, *self.parameters), len(self.inputs))

    def shapes(self, given: Shapes) -> Shapes:
        for number, name in enumerate(self.inputs[1:]):
            check_broadcasts(f"operand {number}", given[name], given["src"])
        return super().shapes(given)

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        own = {name: md for name, md in tensors.items() if name not in self.inputs[1:]}
        is_backward = "diff_src" in tensors
        check_types(own, () if is_backward else (data_type.s8, data_type.u8, data_type.s32))
        model = row_major(tensors[self._kept if is_backward else "src"])
        chosen = {name: like(md, model) for name, md in own.items()}
        return {name: row_major(md) for name, md in tensors.items()} | chosen

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        dst, *sources = self._views(tensors, "dst", "src")
        schedule.map(self.formula, dst, *sources, then=tensors.epilogue(dst))

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        schedule.map(self.pulled_back, *self._views(tensors, "diff_src", "diff_dst", self._kept))

    def pulled_back(self, dy: Traced, *x: Traced) -> Traced:
        """An element of diff_src, from those of diff_dst, src or dst, and the operands."""
        if self._kept == "dst" and (by_result := self.slope_by_result):
            return self.times_slope(dy, by_result(*x))
        return self.times_slope(dy, self.slope(*x))

    def slope(self, *x: Traced) -> Number:
        stated = self._activation.slope
        return stated(*x, *self.parameters) if stated else self.formula.derivative(*x)

    @property
    def slope_by_result(self) -> Callable[[Traced], Number] | None:
        """The slope as a function of dst, if that shows it."""
        stated = self._activation.slope_by_result
        return (lambda y: stated(y, *self.parameters)) if stated else None

    def times_slope(self, dy: Traced, slope: Number) -> Traced:
        return where(slope == 0, 0, dy * slope) if self._activation.stops_gradient else dy * slope

    def as_post_op(self, operands: Sequence[MemoryDesc]) -> Attributes:
        """One of DNNL's algorithms if it has this formula, since tuned plans are filed under it."""
        chain, attr = post_ops(), primitive_attr()
        if isinstance(self.function, str) and self.formula in _usual_algorithms():
            chain.append_eltwise(1, *_usual_algorithms()[self.formula])
        else:
            chain.append_function(self.formula, *operands)
        attr.set_post_ops(chain)
        return frozen(attr)

    @property
    def _activation(self) -> Activation:
        if isinstance(self.function, Formula):
            return Activation(self.function)
        if isinstance(self.function, str):
            return ACTIVATIONS[self.function]
        return ALGORITHMS[self.function]

    def _views(self, tensors: Tensors, *names: str) -> list[View]:
        axes = any_axes(len(tensors.shape("src")))
        views = [tensors.view(name, axes) for name in names]
        return views + [tensors.operand(name, axes) for name in self.inputs[1:]]


@cache
def _usual_algorithms() -> dict[Formula, tuple[algorithm, float]]:
    """DNNL's algorithms by their formulas, at each alpha that an activation has by default."""
    found: dict[Formula, tuple[algorithm, float]] = {}
    for alpha, kind in product((0.0, 0.01, 1.0, 6.0), ALGORITHMS):
        if kind not in CLIPS:
            found.setdefault(Elementwise(kind, (alpha, 0.0)).formula, (kind, alpha))
    return found


@dataclass(frozen=True)
class Binary(Pointwise):
    """Combines two tensors of one rank, which both broadcast. Each may have scales.

    A select has a third, its condition, which broadcasts to their result.
    """

    algorithm: algorithm

    kind, direction = "binary", "undef"
    in_place = ("src_0", "dst"), ("src_1", "dst")

    @property
    def inputs(self) -> Names:
        return "src_0", "src_1", *(["src_2"] if self.algorithm is algorithm.binary_select else [])

    def shapes(self, given: Shapes) -> Shapes:
        a, b = given["src_0"], given["src_1"]
        dst, sources = broadcast_dims(a, b), f"src0 has dims {a} and src1 {b}"
        if dst is None:
            raise InvalidArgumentsError(
                f"{sources}, but they need one rank, and dims that are equal or 1"
            )
        if given.get("dst", dst) != dst:
            raise InvalidArgumentsError(
                f"{sources}, which give {dst}, but dst has dims {given['dst']}"
            )
        check_broadcasts("src2", given.get("src_2", dst), dst)
        return {"dst": dst}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        # A mask may be bytes, whatever the type of the numbers that it goes with.
        mask = "dst" if self.algorithm in COMPARISONS else "src_2"
        numbers = {n: md for n, md in tensors.items() if n != mask or md.data_type not in BYTES}
        check_types(numbers, (data_type.s8, data_type.u8))
        whole = [md for md in tensors.values() if md.dims == tensors["dst"].dims]
        model = row_major(min(whole, key=lambda md: md.is_any))
        return {n: like(md, model) if md in whole else row_major(md) for n, md in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("dst")))
        sources = [tensors.operand(name, axes) for name in self.inputs]
        scales = [tensors.scales(tensors.view(name, axes)) for name in self.inputs[:2]]

        def combined(*values: Traced) -> Number:
            (a, b, *condition), factors = values[: len(sources)], values[len(sources) :]
            a = a * factors[0] if scales[0] else a
            b = b * factors[-1] if scales[1] else b
            return BINARY[self.algorithm](a, b, *condition)

        dst = tensors.view("dst", axes)
        schedule.map(combined, dst, *sources, *filter(None, scales), then=tensors.epilogue(dst))

    def notation(self, shapes: Shapes) -> str:
        return spelled_dims(*(shapes[name] for name in self.inputs))


@dataclass(frozen=True)
class WeightedSum(Pointwise):
    """dst = the sum of scales[i] * source i. Other scales share the code."""

    scales: tuple[float, ...]

    kind, direction = "sum", "undef"
    in_place = (("multiple_src_0", "dst"),)

    @cached_property
    def inputs(self) -> Names:
        return numbered_sources(len(self.scales))

    def shapes(self, given: Shapes) -> Shapes:
        first = given[self.inputs[0]]
        for number, name in enumerate(self.inputs):
            if given[name] != first:
                raise InvalidArgumentsError(
                    f"source {number} has dims {given[name]}, but source 0 has {first}"
                )
        return {"dst": first}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        model = min((tensors[name] for name in self.inputs), key=lambda md: not md.inner_blocks)
        return {**tensors, "dst": like(tensors["dst"], model)}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("dst")))
        dst, *sources = (tensors.view(name, axes) for name in ("dst", *self.inputs))
        dtype = compute_type(*(view.dtype for view in (dst, *sources)))
        scales = schedule.table("source_scales", self.scales, dtype, ["source"])
        factors = [scales.at(source=number) for number in range(len(sources))]
        order = [axis for axis in axes if axis not in dst.by_stride()] + dst.by_stride()
        subtotal = scratch("subtotal", dtype, {axis: dst[axis].size for axis in order})
        for start in range(0, len(sources), _SOURCES_AT_A_TIME):
            end = start + _SOURCES_AT_A_TIME
            views = *sources[start:end], *factors[start:end], *([subtotal] if start else [])
            weighted = partial(_weighted_sum, len(sources[start:end]))
            if end < len(sources):
                schedule.map(weighted, subtotal, *views)
            else:
                schedule.map(weighted, dst, *views, then=tensors.epilogue(dst))


def _weighted_sum(count: int, *values: Traced) -> Traced:
    """Of `count` elements, then their scales, and then the subtotal so far if there is one."""
    terms = map(Traced.__mul__, values[:count], values[count : 2 * count])
    return reduce(Traced.__add__, [*values[2 * count :], *terms])
