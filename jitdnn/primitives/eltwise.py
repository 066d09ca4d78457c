"""Eltwise: one of DNNL's activations, or a Python function, on each element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core.activations import ACTIVATIONS, check_activation
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.post_ops import checked_operands
from jitdnn.core.tracing import Formula, Number, Traced, trace_users
from jitdnn.primitives.attributed import check_broadcasts
from jitdnn.primitives.layouts import any_axes, like, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc, operation_name, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import common_float_type


class _Desc(OperationDesc):
    # A function is replaced by its formula, so that descriptors compare by what it computes.
    algorithm: Any
    data_desc: MemoryDesc
    alpha: float
    beta: float
    operand_descs: Sequence[MemoryDesc]

    def __post_init__(self) -> None:
        name = operation_name(type(self))
        self._check_tensors()
        self._make_floats("alpha", "beta")
        vars(self)["operand_descs"] = operands = checked_operands(name, self.operand_descs)
        for number, operand in enumerate(operands):
            check_broadcasts(name, f"operand {number}", operand, self.data_desc)
        if callable(self.algorithm):
            vars(self)["algorithm"] = trace_users(name, self.algorithm, 1 + len(operands))
            return
        check_activation(name, self.algorithm, self.alpha, self.beta)
        if operands:
            self._refuse(f"only a function takes operands, and {self.algorithm.name} is not one")

    def _get(self, name: str) -> MemoryDesc:
        if name.startswith("multiple_src_"):
            return self.operand_descs[int(name.rpartition("_")[2])]
        return super()._get("diff_data" if name.startswith("diff_") else "data")

    @property
    def _formula(self) -> Formula:
        if isinstance(self.algorithm, Formula):
            return self.algorithm
        function = ACTIVATIONS[self.algorithm].function
        return Formula.of(lambda x: function(x, self.alpha, self.beta), 1)

    def _slope(self, x: Traced, *operands: Traced) -> Number:
        if self.algorithm in ACTIVATIONS and (stated := ACTIVATIONS[self.algorithm].derivative):
            return stated(x, self.alpha, self.beta)
        return self._formula.derivative(x, *operands)


class _PrimitiveDesc(PrimitiveDesc):
    _may_flush_subnormals = False

    @classmethod
    def _arguments(cls, desc: Any) -> tuple[Sequence[str], Sequence[str]]:
        return [*cls._inputs, *_operand_names(desc)], cls._outputs

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        own = {name: tensors[name] for name in (*cls._inputs, *cls._outputs)}
        common_float_type(cls._name(), own)
        data = row_major(tensors["src"])
        chosen = {name: like(md, data) for name, md in own.items()}
        return {name: row_major(md) for name, md in tensors.items()} | chosen

    @classmethod
    def _views(cls, desc: Any, lowering: Lowering, *names: str) -> list[View]:
        axes = any_axes(desc.data_desc.ndims)
        views = [lowering.view(name, axes, ["batch"]) for name in names]
        return views + [lowering.operand(name, axes, ["batch"]) for name in _operand_names(desc)]

    def _problem(self) -> str:
        return spelled_dims(self.src_desc())


def _operand_names(desc: _Desc) -> list[str]:
    return [f"multiple_src_{number}" for number in range(len(desc.operand_descs))]


class eltwise_forward(primitive):
    """dst = f(src). It may work in place."""

    kind = primitive_kind.eltwise

    @dataclass(frozen=True)
    class desc(_Desc):
        """`algorithm` is an eltwise algorithm, or a function to trace.

        A function takes an element of the data and one of each of `operand_descs`, which broadcast.
        The key of operand j is `MULTIPLE_SRC + j`.
        """

        prop_kind: PropKind
        algorithm: Algorithm | Callable[..., Number]
        data_desc: MemoryDesc
        alpha: float = 0.0
        beta: float = 0.0
        operand_descs: Sequence[MemoryDesc] = field(default=(), kw_only=True)

        def __post_init__(self) -> None:
            self._require_forward(self.prop_kind)
            super().__post_init__()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs, _in_place = ("src",), ("dst",), (("src", "dst"),)
        _takes_post_ops = True

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            dst, *sources = cls._views(desc, lowering, "dst", "src")
            lowering.apply(desc._formula, dst, *sources, then=lowering.epilogue(dst, ["batch"]))


class eltwise_backward(primitive):
    """diff_src = diff_dst * f'(src). For a function, f' is derived from its trace."""

    kind = primitive_kind.eltwise

    @dataclass(frozen=True)
    class desc(_Desc):
        """As `eltwise_forward.desc`. Operands get no gradient."""

        algorithm: Algorithm | Callable[..., Number]
        diff_data_desc: MemoryDesc
        data_desc: MemoryDesc
        alpha: float = 0.0
        beta: float = 0.0
        operand_descs: Sequence[MemoryDesc] = field(default=(), kw_only=True)

        def __post_init__(self) -> None:
            super().__post_init__()
            self._require_diff_like_data()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs = ("src", "diff_dst"), ("diff_src",)
        _in_place = (("diff_dst", "diff_src"),)
        _direction, _forward = PropKind.backward_data, eltwise_forward.primitive_desc

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            diff_src, *sources = cls._views(desc, lowering, "diff_src", "diff_dst", "src")
            lowering.apply(lambda dy, *inputs: dy * desc._slope(*inputs), diff_src, *sources)
