"""Which types of tensor go together."""

from collections.abc import Collection, Mapping, Sequence

from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.errors import UnimplementedError

BYTES = frozenset({data_type.u8, data_type.s8})
INTEGERS = BYTES | {data_type.s32}
# Only a graph has s16, for weights that have lost their zero points.
_WEIGHTS = data_type.s8, data_type.s16
_AFTER_INTEGER_SUMS = INTEGERS | {data_type.f32, data_type.bf16, data_type.f16}
_FLOATS = "all f64, or a mix of f32 with one of bf16 and f16"
_QUANTIZED = "src u8 or s8 with weights s8, and bias and dst in any type but f64"


def common_float_type(tensors: Mapping[str, MemoryDesc], also: str = "") -> data_type:
    """The type that a kernel computes in. `also` names any other mix that the caller supports."""
    types = {desc.data_type for desc in tensors.values()}
    if types == {data_type.f64}:
        return data_type.f64
    if any(types <= {data_type.f32, narrow} for narrow in (data_type.bf16, data_type.f16)):
        return data_type.f32
    got = ", ".join(f"{name} {desc.data_type.name}" for name, desc in tensors.items())
    supported = "; or ".join(filter(None, [_FLOATS, also]))
    raise UnimplementedError(f"got {got}, but the supported types are {supported}")


def check_types(tensors: Mapping[str, MemoryDesc], integers: Sequence[data_type]) -> None:
    """For an operator that also takes these integer types, or f32, in any position."""
    if not {desc.data_type for desc in tensors.values()} <= {data_type.f32, *integers}:
        names = ", ".join(each.name for each in integers)
        common_float_type(tensors, names and f"any mix of f32, {names}")


def check_float_types(tensors: Mapping[str, MemoryDesc], integers: Collection[data_type]) -> None:
    """For an operator that converts these integer types to and from any floating-point type."""
    names = ", ".join(sorted(each.name for each in integers))
    floats = {name: desc for name, desc in tensors.items() if desc.data_type not in integers}
    common_float_type(floats, names and f"those with {names}")


def check_product_types(tensors: Mapping[str, MemoryDesc]) -> data_type:
    """The same for the layers with weights, whose forward pass may be quantized."""
    types = {name: desc.data_type for name, desc in tensors.items()}
    is_quantized = types.pop("src", None) in BYTES and types.pop("weights", None) in _WEIGHTS
    if is_quantized and set(types.values()) <= _AFTER_INTEGER_SUMS:
        return data_type.f32
    return common_float_type(tensors, f"forward only, {_QUANTIZED}")
