"""Eltwise: one of DNNL's activations, or a Python function, on each element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitdnn.core.activations import check_activation
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.post_ops import checked_operands
from jitdnn.core.tracing import Formula, Number, trace_users
from jitdnn.operators.elementwise import Elementwise
from jitdnn.primitives.operation import OperationDesc, operation_name
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    # A function is replaced by its formula, so that descriptors compare by what it computes.
    algorithm: Any
    alpha: float
    beta: float
    operand_descs: Sequence[MemoryDesc]

    def _checked(self, name: str, value: Any) -> Any:
        if name == "operand_descs":
            operands = checked_operands(operation_name(type(self)), value)
            return tuple(self._tensor("an operand", each) for each in operands)
        return value if name == "algorithm" else super()._checked(name, value)

    def _check(self) -> None:
        name, operands = operation_name(type(self)), self.operand_descs
        if callable(self.algorithm):
            self._set("algorithm", trace_users(name, self.algorithm, 1 + len(operands)))
        else:
            check_activation(name, self.algorithm, self.alpha, self.beta)
        super()._check()
        if operands and not isinstance(self.algorithm, Formula):
            self._refuse(f"only a function takes operands, and {self.algorithm.name} is not one")

    def _get(self, name: str) -> MemoryDesc:
        if name.startswith("multiple_src_"):
            return self.operand_descs[int(name.rpartition("_")[2])]
        return super()._get(name)

    def _forward(self) -> Elementwise:
        parameters = () if isinstance(self.algorithm, Formula) else (self.alpha, self.beta)
        return Elementwise(self.algorithm, parameters, len(self.operand_descs))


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

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True


class eltwise_backward(primitive):
    """diff_src = diff_dst * f'(src). For a function, f' is derived from its trace.

    An algorithm that ends in `_use_dst_for_bwd` takes `DST` in place of `SRC`.
    """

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

    class primitive_desc(PrimitiveDesc):
        _forward = eltwise_forward.primitive_desc
