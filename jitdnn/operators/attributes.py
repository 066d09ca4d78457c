"""Checks scales, zero points and post-ops, and turns them into an epilogue."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.view import View
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, Masked
from jitdnn.core.data_types import NIBBLES, data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.keys import DST, key_name, key_of
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.core.tracing import Formula, Traced
from jitdnn.operators.layouts import row_major
from jitdnn.operators.per_call import quantities

_ZERO_POINT_LIMITS = dict.fromkeys([data_type.u8, data_type.s8, *NIBBLES], 255)
_ZERO_POINT_LIMITS[data_type.s32] = 2**31
# Other tensors' scales have no fixed values, so that groups are never mistaken for those.
_WITH_FIXED_SCALES = "src_0", "src_1"
_GROUPS_NEED_A_TYPE = "if those were groups, give a data type after them"


def post_op_operands(attributes: Attributes, dst: MemoryDesc) -> Iterator[Parameter]:
    for position, entry in enumerate(attributes.post_ops):
        for number, desc in enumerate(entry.operands):
            name = _operand_name(position, number)
            check_broadcasts(name, desc.dims, dst.dims)
            yield Parameter(name, row_major(desc), is_output=False)


def check_broadcasts(name: str, dims: Ints, whole: Ints) -> None:
    if broadcast_dims(dims, whole) != whole:
        raise InvalidArgumentsError(f"{name} has dims {dims}, but needs {whole}, or 1 for any dim")


def masked_array(entry: Masked, whole: Ints) -> NDArray[Any]:
    """The values, with dims that broadcast to the tensor's."""
    return np.reshape(entry.values, _dims_of(entry, whole))


def check_masks(attributes: Attributes, tensors: Mapping[str, MemoryDesc]) -> None:
    for kind, entry, name in _masked_tensors(attributes, tensors):
        whole = tensors[name].dims
        count, is_beyond = math.prod(_dims_of(entry, whole)), entry.mask >> len(whole)
        if is_beyond or len(entry.values) != count:
            needs = "has no such dim" if is_beyond else f"needs {count}"
            raise InvalidArgumentsError(
                f"got {len(entry.values)} {kind} with the mask {entry.mask}, "
                f"but {name} with dims {whole} {needs}"
                + (f"; {_GROUPS_NEED_A_TYPE}" if kind == "zero points" and not is_beyond else "")
            )


def masks_of(attributes: Attributes) -> dict[str, tuple[Masked, ...]]:
    """The scales and zero points with fixed values, by what messages call them."""
    scales = Masked(DST, attributes.scale_mask, attributes.scales)
    return {
        "output scales": (scales,) if attributes.has_scales else (),
        "zero points": attributes.zero_points,
        "scales": attributes.argument_scales,
    }


def masked_dims(attributes: Attributes, tensors: Mapping[str, MemoryDesc]) -> list[tuple[str, int]]:
    """Each tensor and dim that has a fixed scale or a zero point for every index."""
    found = []
    for _, entry, name in _masked_tensors(attributes, tensors):
        found += [(name, dim) for dim in range(tensors[name].ndims) if entry.mask >> dim & 1]
    return found


def grouped_dims(
    attributes: Attributes, tensors: Mapping[str, MemoryDesc]
) -> list[tuple[str, int]]:
    """Each tensor and dim along which neighbours share a scale or a zero point."""
    found = []
    for each in quantities(attributes, tensors):
        groups = each.groups(tensors[each.tensor].ndims)
        found += [(each.tensor, dim) for dim, group in enumerate(groups) if group > 1]
    return found


def _masked_tensors(
    attributes: Attributes, names: Collection[str]
) -> Iterator[tuple[str, Masked, str]]:
    for kind, entries in masks_of(attributes).items():
        for entry, name in itertools.product(entries, names):
            if key_of(name) == entry.argument:
                yield kind, entry, name


def _dims_of(entry: Masked, whole: Ints) -> list[int]:
    return [size if entry.mask >> dim & 1 else 1 for dim, size in enumerate(whole)]


def check_quantization(
    attributes: Attributes,
    tensors: Mapping[str, MemoryDesc],
    with_zero_points: Collection[str],
    with_scales: Collection[str],
) -> None:
    """Refuses zero points and scales for any but the named tensors."""
    names = {key_of(name): name for name in (*with_zero_points, *with_scales)}
    for kind, entries, allowed in (
        ("zero points", attributes.zero_points + attributes.call_zero_points, with_zero_points),
        ("scales", attributes.argument_scales + attributes.call_scales, with_scales),
    ):
        for entry in entries:
            if names.get(entry.argument) not in allowed:
                raise UnimplementedError(
                    f"got {kind} for {key_name(entry.argument)}, but it takes them "
                    f"for {', '.join(allowed) or 'no argument'}"
                )
    for entry in attributes.argument_scales:
        if names[entry.argument] not in _WITH_FIXED_SCALES:
            raise UnimplementedError(
                f"got scales for {key_name(entry.argument)} as values, but each call must give "
                f"them; use set_scales_mask or, {_GROUPS_NEED_A_TYPE}"
            )
    for entry in attributes.zero_points + attributes.call_zero_points:
        name = names[entry.argument]
        dtype = tensors[name].data_type
        # oneDNN 3 adds dst's to a result of any type.
        if dtype not in _ZERO_POINT_LIMITS and (isinstance(entry, Masked) or name != "dst"):
            raise UnimplementedError(f"{name} is {dtype.name}, but only integers have zero points")
        if not isinstance(entry, Masked):
            continue
        if abs(largest := max(entry.values, key=abs, default=0)) > _ZERO_POINT_LIMITS[dtype]:
            raise InvalidArgumentsError(
                f"{name} is {dtype.name} and has the zero point {largest:.0f}, "
                f"but its size can be at most {_ZERO_POINT_LIMITS[dtype]}"
            )


def epilogue_of(
    attributes: Attributes,
    dst: View,
    output_scales: View | None,
    scales: View | None,
    zero_points: View | None,
    operand: Callable[[str], View],
) -> Epilogue:
    chain: list[tuple[Callable[..., Traced], Sequence[View]]] = []
    if output_scales:
        chain.append((Traced.__mul__, [output_scales]))
    for position, entry in enumerate(attributes.post_ops):
        views = [operand(_operand_name(position, n)) for n in range(len(entry.operands))]
        chain.append((entry.formula, [dst] if entry.kind is primitive_kind.sum else views))
    if scales:
        chain.append((Traced.__truediv__, [scales]))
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
