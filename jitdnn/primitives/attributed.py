"""Lowers a primitive's output scales and post-ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.view import View
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, Masked
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.keys import ATTR_MULTIPLE_POST_OP, key_name
from jitdnn.core.tracing import Formula, Traced

_ZERO_POINT_LIMITS = {data_type.u8: 255, data_type.s8: 255, data_type.s32: 2**31}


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


def masked_array(operation: str, kind: str, entry: Masked, tensor: Parameter) -> NDArray[Any]:
    """The values, with dims that broadcast to the tensor's."""
    (_, mask, values), whole = entry, tensor.desc.dims
    dims = [size if mask >> dim & 1 else 1 for dim, size in enumerate(whole)]
    if mask >> len(whole) or len(values) != math.prod(dims):
        needs = "has no such dim" if mask >> len(whole) else f"needs {math.prod(dims)}"
        raise InvalidArgumentsError(
            f"{operation}: got {len(values)} {kind} with the mask {mask}, "
            f"but {tensor.name} with dims {whole} {needs}"
        )
    return np.reshape(values, dims)


def check_quantization(
    operation: str,
    attributes: Attributes,
    parameters: Sequence[Parameter],
    with_zero_points: Collection[str],
    with_scales: Collection[str],
) -> None:
    """Refuses zero points and scales for any but the named tensors."""
    tensors = {parameter.key: parameter for parameter in parameters}
    for kind, entries, allowed in (
        ("zero points", attributes.zero_points, with_zero_points),
        ("scales", attributes.argument_scales, with_scales),
    ):
        for entry in entries:
            if entry.argument not in tensors or tensors[entry.argument].name not in allowed:
                raise UnimplementedError(
                    f"{operation}: got {kind} for {key_name(entry.argument)}, but it takes them "
                    f"for {', '.join(allowed) or 'no argument'}"
                )
    for entry in attributes.zero_points:
        name, dtype = tensors[entry.argument].name, tensors[entry.argument].desc.data_type
        if dtype not in _ZERO_POINT_LIMITS:
            raise UnimplementedError(
                f"{operation}: {name} is {dtype.name}, but only integers have zero points"
            )
        if abs(largest := max(entry.values, key=abs, default=0)) > _ZERO_POINT_LIMITS[dtype]:
            raise InvalidArgumentsError(
                f"{operation}: {name} is {dtype.name} and has the zero point {largest:.0f}, "
                f"but its size can be at most {_ZERO_POINT_LIMITS[dtype]}"
            )


def epilogue_of(
    attributes: Attributes,
    dst: View,
    scales: View | None,
    zero_points: View | None,
    operand: Callable[[str], View],
) -> Epilogue:
    chain: list[tuple[Callable[..., Traced], Sequence[View]]] = []
    if scales:
        chain.append((Traced.__mul__, [scales]))
    for position, entry in enumerate(attributes.post_ops):
        views = [operand(_operand_name(position, n)) for n in range(len(entry.operands))]
        chain.append((entry.formula, [dst] if entry.kind is primitive_kind.sum else views))
    if zero_points:
        chain.append((Traced.__add__, [zero_points]))

    def function(value: Traced, *elements: Traced) -> Traced:
        remaining = iter(elements)
        for formula, views in chain:
            value = formula(value, *(next(remaining) for _ in views))
        return value

    operands = tuple(view for _, views in chain for view in views)
    return Epilogue(Formula.of(function, 1 + len(operands)), operands) if chain else Epilogue()


def _operand_name(position: int, number: int) -> str:
    return f"post_op{position}_src{number + 1}"
