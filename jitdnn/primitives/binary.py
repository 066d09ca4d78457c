"""Binary: arithmetic on two tensors, which broadcast."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from jitdnn.codegen.target import Target
from jitdnn.core import keys
from jitdnn.core.activations import BINARY
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind, query
from jitdnn.core.tracing import Number, Traced
from jitdnn.primitives.definition import QUERIES
from jitdnn.primitives.layouts import any_axes, like, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import check_types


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

        def __post_init__(self) -> None:
            self._check_tensors()
            self._require_algorithm("algorithm", list(BINARY))
            a, b, dst = self.src0_desc.dims, self.src1_desc.dims, self.dst_desc.dims
            pairs, sources = list(zip(a, b, strict=False)), f"src0 has dims {a} and src1 {b}"
            if len(a) != len(b) or any(x != y and 1 not in (x, y) for x, y in pairs):
                self._refuse(f"{sources}, but they need one rank, and dims that are equal or 1")
            if dst != (expected := tuple(y if x == 1 else x for x, y in pairs)):
                self._refuse(f"{sources}, which give {expected}, but dst has dims {dst}")

        def _get(self, name: str) -> MemoryDesc:
            return super()._get(name.replace("_", ""))

    class primitive_desc(PrimitiveDesc):
        _inputs, _outputs = ("src_0", "src_1"), ("dst",)
        _in_place = ("src_0", "dst"), ("src_1", "dst")
        _queries: ClassVar = {**QUERIES, query.src_md: (keys.SRC_0, keys.SRC_1)}
        _may_flush_subnormals, _takes_post_ops = False, True
        _takes_scales = _inputs

        def src0_desc(self) -> MemoryDesc:
            """The first source."""
            return self.src_desc(0)

        def src1_desc(self) -> MemoryDesc:
            """The second source."""
            return self.src_desc(1)

        @classmethod
        def _choose_layouts(
            cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
        ) -> Mapping[str, MemoryDesc]:
            check_types(cls._name(), tensors, (data_type.s8, data_type.u8))
            whole = [md for md in tensors.values() if md.dims == desc.dst_desc.dims]
            model = row_major(next((md for md in whole if not md.is_any), desc.dst_desc))
            return {
                n: like(md, model) if md in whole else row_major(md) for n, md in tensors.items()
            }

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            axes = any_axes(desc.dst_desc.ndims)
            sources = [lowering.operand(name, axes, ["batch"]) for name in cls._inputs]
            scales = [
                lowering.scales(lowering.view(name, axes, ["batch"]), ["batch"])
                for name in cls._inputs
            ]

            def combined(a: Traced, b: Traced, *factors: Traced) -> Number:
                a = a * factors[0] if scales[0] else a
                b = b * factors[-1] if scales[1] else b
                return BINARY[desc.algorithm](a, b)

            dst = lowering.view("dst", axes, ["batch"])
            then = lowering.epilogue(dst, ["batch"])
            lowering.apply(combined, dst, *sources, *filter(None, scales), then=then)

        def _problem(self) -> str:
            return spelled_dims(self.src_desc(0), self.src_desc(1))
