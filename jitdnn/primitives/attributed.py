"""Lowers a primitive's output scales and post-ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.view import View
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.keys import ATTR_MULTIPLE_POST_OP
from jitdnn.core.tracing import Formula, Traced


def post_op_parameters(
    operation: str, attributes: Attributes, dst: MemoryDesc
) -> Iterator[Parameter]:
    for position, entry in enumerate(attributes.post_ops):
        for number, desc in enumerate(entry.operands):
            name = _operand_name(position, number)
            check_broadcasts(operation, name, desc, dst)
            desc = MemoryDesc(desc.dims, desc.data_type) if desc.is_any else desc
            yield Parameter(
                ATTR_MULTIPLE_POST_OP(position) | entry.key_of(number), name, desc, False
            )


def check_broadcasts(operation: str, name: str, desc: MemoryDesc, whole: MemoryDesc) -> None:
    sizes = zip(desc.dims, whole.dims, strict=True)
    if desc.ndims != whole.ndims or any(size not in (1, full) for size, full in sizes):
        raise InvalidArgumentsError(
            f"{operation}: {name} has dims {desc.dims}, but needs {whole.dims}, or 1 for any dim"
        )


def scales_dims(operation: str, attributes: Attributes, dst: MemoryDesc) -> list[int]:
    mask, count = attributes.scale_mask, len(attributes.scales)
    dims = [size if mask >> dim & 1 else 1 for dim, size in enumerate(dst.dims)]
    if mask >> dst.ndims or count != math.prod(dims):
        needs = "has no such dim" if mask >> dst.ndims else f"needs {math.prod(dims)}"
        raise InvalidArgumentsError(
            f"{operation}: got {count} output scales with the mask {mask}, "
            f"but dst with dims {dst.dims} {needs}"
        )
    return dims


def epilogue_of(
    attributes: Attributes, dst: View, scales: View | None, operand: Callable[[str], View]
) -> Epilogue:
    chain: list[tuple[Callable[..., Traced], Sequence[View]]] = []
    if scales:
        chain.append((Traced.__mul__, [scales]))
    for position, entry in enumerate(attributes.post_ops):
        views = [operand(_operand_name(position, n)) for n in range(len(entry.operands))]
        chain.append((entry.formula, [dst] if entry.kind is primitive_kind.sum else views))

    def function(value: Traced, *elements: Traced) -> Traced:
        remaining = iter(elements)
        for formula, views in chain:
            value = formula(value, *(next(remaining) for _ in views))
        return value

    operands = tuple(view for _, views in chain for view in views)
    return Epilogue(Formula.of(function, 1 + len(operands)), operands) if chain else Epilogue()


def _operand_name(position: int, number: int) -> str:
    return f"post_op{position}_src{number + 1}"
