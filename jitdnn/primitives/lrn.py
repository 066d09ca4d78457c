"""Local response normalization."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import traced
from jitdnn.codegen.index import magnitude
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Blocks, Span, tiles
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.primitives.layouts import like, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import common_float_type
from jitdnn.primitives.weighted import spatial_axes

_BLOCK_ELEMENTS = 1 << 15
_VECTOR_GRAIN = 16
# How far a window reaches along each of its axes, before its centre and after it.
Reach = Mapping[str, tuple[int, int]]


class Response(NamedTuple):
    """x * w**-beta, where w = offset + scale * the sum of x * x over a window."""

    offset: float
    scale: float
    beta: float

    def base(self, total: Any) -> Any:
        return self.offset + self.scale * total

    @property
    def largest_f32_square(self) -> float:
        """Up to this, sums of squares and w**(beta + 1) stay well inside the range of f32."""
        return float(2 ** (100 / (abs(self.beta) + 1)) / max(abs(self.scale), 2**-20))


class _Room(NamedTuple):
    """A task's terms of the window sums, between zeros, and room for its w."""

    padded: View
    kept: View


@dataclass(frozen=True)
class _Normalize:
    """The response or its gradient. A task has whole each axis along which the window lies."""

    src: View
    diff_dst: View | None
    result: View
    then: Epilogue
    response: Response
    reach: Reach
    grid: Mapping[str, Blocks]
    room: _Room
    # In f64, for a task whose elements are too large for f32.
    wide_room: _Room | None

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("normalize", **self.grid):
            self._emit_task(k, task)

    def _emit_task(self, k: KernelBuilder, task: Mapping[str, Span]) -> None:
        x, is_large = self.src.at(**task), k.variable(k.constant(Type("i1"), 0))

        def watched_square(x: Value) -> Value:
            square = x * x
            is_large.set(is_large.get() | (square > self.response.largest_f32_square).any())
            return square

        self._fill(k, self.room, x, watched_square)
        if self.wide_room is None:
            self._finish(k, self.room, task)
            return
        with k.when(is_large.get().equals(0)):
            self._finish(k, self.room, task)
        with k.when(is_large.get()):
            self._fill(k, self.wide_room, x, lambda x: x * x)
            self._finish(k, self.wide_room, task)

    def _fill(self, k: KernelBuilder, room: _Room, x: View, square: Callable[..., Value]) -> None:
        block, radii = room.padded.resized(x.sizes), _radii(self.reach)
        whole = {name: Span(0, x[name].size + 2 * radius) for name, radius in radii.items()}
        for name, radius in radii.items():
            for start in (0, radius + x[name].size) if radius else ():
                sweep(k, block.at(**whole | {name: Span(start, radius)}))
        sweep(k, self._terms(room, x), x, function=square)

    def _finish(self, k: KernelBuilder, room: _Room, task: Mapping[str, Span]) -> None:
        x, result, then = self.src.at(**task), self.result.at(**task), self.then.at(**task)
        base, (_, scale, beta) = self.response.base, self.response
        terms, taps = self._terms(room, x), [f"{name}_tap" for name in self.reach]
        window = _windows(terms, self.reach)
        if self.diff_dst is None:
            function = then.after(traced(lambda total, x: x * base(total) ** -beta, 2), 2)
            sweep(k, result, window, x, *then.operands, function=function, over=taps)
            return
        w, power = (room.kept.at(value=number).resized(x.sizes) for number in range(2))
        sweep(k, w, window, function=traced(base, 1), over=taps)
        dy = self.diff_dst.at(**task)
        sweep(k, power, w, dy, function=traced(lambda w, dy: dy * w**-beta, 2))
        sweep(k, terms, power, x, w, function=traced(lambda power, x, w: power * x / w, 3))
        # An element's gradient comes from the windows that hold it, which lie the other way round.
        mirrored = _windows(terms, {name: (b, a) for name, (a, b) in self.reach.items()})
        slope = traced(lambda total, x, power: power - 2 * scale * beta * x * total, 3)
        sweep(k, result, mirrored, x, power, function=slope, over=taps)

    def _terms(self, room: _Room, x: View) -> View:
        inside = {name: Span(radius, x[name].size) for name, radius in _radii(self.reach).items()}
        return room.padded.resized(x.sizes).at(**inside)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return (
            f"Normalize {self.src.buffer.name} by sums along {', '.join(self.reach)}, in blocks "
            "that fit the L2 cache, with the terms between zeros so that edges are not special."
        )


def _radii(reach: Reach) -> dict[str, int]:
    return {name: max(sides) for name, sides in reach.items()}


def _windows(terms: View, reach: Reach) -> View:
    """With a further axis of taps for each axis of the window."""
    for name, (before, after) in reach.items():
        taps = {f"{name}_tap": Axis(before + 1 + after, terms[name].stride)}
        terms = terms.at(**{name: Span(-before, terms[name].size)}).with_axes(**taps)
    return terms


def plan_response(
    lowering: Lowering,
    response: Response,
    reach: Reach,
    src: View,
    diff_dst: View | None,
    result: View,
    then: Epilogue,
) -> None:
    """The result is the response or, given `diff_dst`, the gradient of src."""
    if not (elements := lowering.elements(result)):
        return
    lengths = {name: lowering.value(src[name].size) for name in reach}
    reach = {n: (min(a, lengths[n] - 1), min(b, lengths[n] - 1)) for n, (a, b) in reach.items()}
    order, grid = sorted(result.axes, key=lambda name: magnitude(result[name].step)), {}
    space = _BLOCK_ELEMENTS // math.prod(lengths.values())
    for name in (name for name in order if name not in reach):
        size, grain = src[name].size, _VECTOR_GRAIN if result[name].step == 1 else 1
        length = max(1, space // grain) * grain
        lengths[name] = length = min(length, size) if isinstance(size, int) else length
        grid[name], space = tiles(size, length).in_runs(1), space // length
    sizes = {name: lengths[name] for name in reversed(order)}
    padded = {name: size + 2 * _radii(reach).get(name, 0) for name, size in sizes.items()}

    def room(dtype: data_type) -> _Room:
        return _Room(
            scratch(f"{dtype.name}_terms", dtype, padded, per_worker=True),
            scratch(f"{dtype.name}_powers", dtype, {"value": 2, **sizes}, per_worker=True),
        )

    dtype, tasks = compute_type(src.dtype), dict(reversed(grid.items()))
    wide_room = None if dtype is data_type.f64 else room(data_type.f64)
    step = _Normalize(src, diff_dst, result, then, response, reach, tasks, room(dtype), wide_room)
    lowering.add(step, 3 * elements)


class _Desc(OperationDesc):
    algorithm: Algorithm
    data_desc: MemoryDesc
    local_size: int

    def __post_init__(self) -> None:
        self._check_tensors()
        self._require_algorithm(
            "algorithm", [Algorithm.lrn_across_channels, Algorithm.lrn_within_channel]
        )
        self._make_floats("alpha", "beta", "k")
        vars(self)["local_size"] = self._positive("local_size", self.local_size)
        if not 2 <= self.data_desc.ndims <= 5:
            self._refuse(f"data has dims {self.data_desc.dims}, but its rank must be 2 to 5")

    def _get(self, name: str) -> MemoryDesc:
        return super()._get("diff_data" if name.startswith("diff_") else "data")


class _PrimitiveDesc(PrimitiveDesc):
    _may_flush_subnormals = False

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        common_float_type(cls._name(), tensors)
        return {name: like(md, row_major(tensors["src"])) for name, md in tensors.items()}

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        axes = ["batch", "channel", *spatial_axes(desc.data_desc.ndims)]
        src, *diff_dst, result = (
            lowering.view(n, axes, ["batch"]) for n in (*cls._inputs, *cls._outputs)
        )
        then = lowering.epilogue(result, ["batch"])
        windowed = axes[1:2] if desc.algorithm is Algorithm.lrn_across_channels else axes[2:]
        response = Response(desc.k, desc.alpha / desc.local_size ** len(windowed), desc.beta)
        radius = (desc.local_size - 1) // 2
        reach = dict.fromkeys(windowed, (radius, radius)) or {"channel": (0, 0)}
        dy = diff_dst[0] if diff_dst else None
        plan_response(lowering, response, reach, src, dy, result, then)

    def _problem(self) -> str:
        desc: Any = self._desc
        keys = ["mb", "ic", *(f"i{axis[0]}" for axis in spatial_axes(desc.data_desc.ndims))]
        sizes = "".join(map("{}{}".format, keys, desc.data_desc.dims))
        return f"{sizes}ls{desc.local_size}beta{desc.beta:g}"


class lrn_forward(primitive):
    """dst = src * (k + alpha * the mean of src * src over a window) ** -beta."""

    kind = primitive_kind.lrn

    @dataclass(frozen=True)
    class desc(_Desc):
        """The window spans `local_size` channels, or as many positions on each spatial axis."""

        prop_kind: PropKind
        algorithm: Algorithm
        data_desc: MemoryDesc
        local_size: int
        alpha: float
        beta: float
        k: float = 1.0

        def __post_init__(self) -> None:
            self._require_forward(self.prop_kind)
            super().__post_init__()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs, _takes_post_ops = ("src",), ("dst",), True


class lrn_backward(primitive):
    """The gradient of `lrn_forward`. It needs no workspace."""

    kind = primitive_kind.lrn

    @dataclass(frozen=True)
    class desc(_Desc):
        """As `lrn_forward.desc`."""

        algorithm: Algorithm
        data_desc: MemoryDesc
        diff_data_desc: MemoryDesc
        local_size: int
        alpha: float
        beta: float
        k: float = 1.0

        def __post_init__(self) -> None:
            super().__post_init__()
            self._require_diff_like_data()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs = ("src", "diff_dst"), ("diff_src",)
        _direction, _forward = PropKind.backward_data, lrn_forward.primitive_desc
