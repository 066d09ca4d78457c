"""Softmax and logsoftmax along one axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.functions import exp, exp_of_nonpositive, log
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.reduction import Group, Position, Reduction, operands_of
from jitdnn.codegen.target import Target
from jitdnn.codegen.value import Value
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.primitives.layouts import any_axes, like, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import common_float_type


@dataclass(frozen=True)
class Softmax:
    reduction: Reduction
    is_log: bool
    then: Epilogue

    def emit(self, k: KernelBuilder) -> None:
        for group in self.reduction.groups(k, "softmax"):
            self._emit_group(group)

    def _emit_group(self, group: Group) -> None:
        top = group.maximum("src")
        # Dst keeps the exponentials for the last pass, unless it would round them or a post-op
        # needs what it held.
        is_free = not self.then.reads(self.reduction.tensors["dst"])
        keeps = not self.is_log and is_free and self.reduction.holds_exactly("dst")

        def weight(at: Position) -> Value:
            value = exp_of_nonpositive(at("src") - top)
            if keeps:
                at.store("dst", value)
            return value

        total = group.sum(weight)
        if self.is_log:
            shift = log(total)
            for at in group.positions():
                at.finish("dst", at("src") - top - shift, self.then)
        else:
            scale = 1 / total
            for at in group.positions():
                at.finish("dst", (at("dst") if keeps else weight(at)) * scale, self.then)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Find the maximum, sum the exponentials and normalize {self.reduction}."


@dataclass(frozen=True)
class SoftmaxGradient:
    reduction: Reduction
    is_log: bool

    def emit(self, k: KernelBuilder) -> None:
        for group in self.reduction.groups(k, "gradient"):
            total = group.sum(lambda at: at("dy") if self.is_log else at("dy") * at("y"))
            for at in group.positions():
                y, dy = at("y"), at("dy")
                at.store("dx", dy - exp(y) * total if self.is_log else y * (dy - total))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Sum the gradient and compute diff_src {self.reduction}."


class _Desc(OperationDesc):
    data_desc: MemoryDesc
    axis: int

    def __post_init__(self) -> None:
        self._check_tensors()
        vars(self)["axis"] = self._axis(self.axis, self.data_desc)

    def _get(self, name: str) -> MemoryDesc:
        return super()._get("diff_data" if name.startswith("diff_") else "data")


@dataclass(frozen=True)
class _ForwardDesc(_Desc):
    prop_kind: PropKind
    data_desc: MemoryDesc
    axis: int

    def __post_init__(self) -> None:
        self._require_forward(self.prop_kind)
        super().__post_init__()


@dataclass(frozen=True)
class _BackwardDesc(_Desc):
    diff_data_desc: MemoryDesc
    data_desc: MemoryDesc
    axis: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_diff_like_data()


class _PrimitiveDesc(PrimitiveDesc):
    _may_flush_subnormals = False
    _is_log: ClassVar[bool] = False

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        common_float_type(cls._name(), tensors)
        data = row_major(next((md for md in tensors.values() if not md.is_any), desc.data_desc))
        return {name: like(md, data) for name, md in tensors.items()}

    def _problem(self) -> str:
        return spelled_dims(self.dst_desc())


class _Forward(_PrimitiveDesc):
    _inputs, _outputs, _in_place = ("src",), ("dst",), (("src", "dst"),)
    _takes_post_ops = True

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        axes = any_axes(desc.data_desc.ndims)
        views = {name: lowering.view(name, axes, ["batch"]) for name in ("src", "dst")}
        then = lowering.epilogue(views["dst"], ["batch"])
        if elements := lowering.elements(views["dst"]):
            reduction = Reduction.of(views | operands_of(then), [axes[desc.axis]])
            lowering.add(Softmax(reduction, cls._is_log, then), 1.5 * elements)


class _Backward(_PrimitiveDesc):
    _inputs, _outputs = ("dst", "diff_dst"), ("diff_src",)
    _in_place = (("diff_dst", "diff_src"),)
    _direction = PropKind.backward_data

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        axes = any_axes(desc.data_desc.ndims)
        roles = {"dx": "diff_src", "dy": "diff_dst", "y": "dst"}
        views = {role: lowering.view(name, axes, ["batch"]) for role, name in roles.items()}
        if elements := lowering.elements(views["dx"]):
            reduction = Reduction.of(views, [axes[desc.axis]])
            lowering.add(SoftmaxGradient(reduction, cls._is_log), elements)


class softmax_forward(primitive):
    """dst = exp(src) / sum(exp(src)) along an axis, without overflow. It may work in place."""

    kind = primitive_kind.softmax

    class desc(_ForwardDesc):
        """`axis` counts from 0, and is never negative."""

    class primitive_desc(_Forward):
        pass


class softmax_backward(primitive):
    """diff_src = dst * (diff_dst - sum(diff_dst * dst)). It may overwrite diff_dst."""

    kind = primitive_kind.softmax

    class desc(_BackwardDesc):
        """`data_desc` describes the forward pass's output."""

    class primitive_desc(_Backward):
        _forward = softmax_forward.primitive_desc


class logsoftmax_forward(primitive):
    """dst = src - log(sum(exp(src))) along an axis, without overflow. It may work in place."""

    kind = primitive_kind.logsoftmax

    class desc(_ForwardDesc):
        """`axis` counts from 0, and is never negative."""

    class primitive_desc(_Forward):
        _is_log = True


class logsoftmax_backward(primitive):
    """diff_src = diff_dst - exp(dst) * sum(diff_dst). It may overwrite diff_dst."""

    kind = primitive_kind.logsoftmax

    class desc(_BackwardDesc):
        """`data_desc` describes the forward pass's output."""

    class primitive_desc(_Backward):
        _is_log, _forward = True, logsoftmax_forward.primitive_desc
