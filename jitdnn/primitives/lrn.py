"""Local response normalization."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import traced
from jitdnn.codegen.index import magnitude
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Blocks, Span, tiles
from jitdnn.codegen.view import Axis, View, scratch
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


@dataclass(frozen=True)
class _Normalize:
    """x * w**-beta or its gradient, where w = offset + scale * the sum of x * x over a window."""

    src: View
    diff_dst: View | None
    result: View
    then: Epilogue
    offset: float
    scale: float
    beta: float
    # How far the window reaches along each of its axes, which a task has whole.
    radii: Mapping[str, int]
    grid: Mapping[str, Blocks]
    # A task's terms of the window sums, between zeros, and room for its w.
    padded: View
    kept: View

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("normalize", **self.grid):
            x, result, then = self.src.at(**task), self.result.at(**task), self.then.at(**task)
            block = self.padded.resized(x.sizes)
            terms = block.at(**{name: Span(r, x[name].size) for name, r in self.radii.items()})
            taps = {
                f"{name}_tap": Axis(2 * r + 1, block[name].stride) for name, r in self.radii.items()
            }
            window = block.with_axes(**taps)
            for name, radius in self.radii.items():
                for start in (0, radius + x[name].size) if radius else ():
                    edges = {
                        other: Span(0, x[other].size + 2 * r) for other, r in self.radii.items()
                    }
                    sweep(k, block.at(**edges | {name: Span(start, radius)}))
            sweep(k, terms, x, function=traced(lambda x: x * x, 1))
            if self.diff_dst is None:
                function = then.after(
                    traced(lambda total, x: x * self._base(total) ** -self.beta, 2), 2
                )
                sweep(k, result, window, x, *then.operands, function=function, over=list(taps))
            else:
                self._backward(k, x, self.diff_dst.at(**task), result, terms, window, list(taps))

    def _backward(
        self,
        k: KernelBuilder,
        x: View,
        dy: View,
        dx: View,
        terms: View,
        window: View,
        taps: list[str],
    ) -> None:
        w, power = (self.kept.at(value=number).resized(x.sizes) for number in range(2))
        sweep(k, w, window, function=traced(self._base, 1), over=taps)
        sweep(k, power, w, dy, function=traced(lambda w, dy: dy * w**-self.beta, 2))
        sweep(k, terms, power, x, w, function=traced(lambda power, x, w: power * x / w, 3))
        slope = traced(lambda total, x, power: power - 2 * self.scale * self.beta * x * total, 3)
        sweep(k, dx, window, x, power, function=slope, over=taps)

    def _base(self, total: Any) -> Any:
        return self.offset + self.scale * total

    def describe(self, sizes: Mapping[str, int]) -> str:
        return (
            f"Normalize {self.src.buffer.name} by sums along {', '.join(self.radii)}, in blocks "
            "that fit the L2 cache, with the terms between zeros so that edges are not special."
        )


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
        if not (elements := lowering.elements(result)):
            return
        windowed = axes[1:2] if desc.algorithm is Algorithm.lrn_across_channels else axes[2:]
        scale = desc.alpha / desc.local_size ** len(windowed)
        reach = (desc.local_size - 1) // 2
        radii = {name: min(reach, lowering.value(src[name].size) - 1) for name in windowed} or {
            "channel": 0
        }

        lengths = {name: lowering.value(src[name].size) for name in radii}
        order, grid = sorted(axes, key=lambda name: magnitude(result[name].step)), {}
        room = _BLOCK_ELEMENTS // math.prod(lengths.values())
        for name in (name for name in order if name not in radii):
            size, grain = src[name].size, _VECTOR_GRAIN if result[name].step == 1 else 1
            length = max(1, room // grain) * grain
            lengths[name] = length = min(length, size) if isinstance(size, int) else length
            grid[name], room = tiles(size, length).in_runs(1), room // length
        sizes = {name: lengths[name] for name in reversed(order)}
        padded = {name: size + 2 * radii.get(name, 0) for name, size in sizes.items()}
        step = _Normalize(
            src,
            diff_dst[0] if diff_dst else None,
            result,
            then,
            desc.k,
            scale,
            desc.beta,
            radii,
            dict(reversed(grid.items())),
            scratch("terms", compute_type(src.dtype), padded, per_worker=True),
            scratch("powers", compute_type(src.dtype), {"value": 2, **sizes}, per_worker=True),
        )
        lowering.add(step, 3 * elements)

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
