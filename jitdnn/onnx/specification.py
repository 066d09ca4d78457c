"""What ONNX's specification allows: the opsets that we know, and the types of a node's inputs."""

from collections.abc import Sequence
from functools import cache
from itertools import chain, cycle
from typing import NamedTuple

from onnx import ModelProto, defs

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.onnx.types import KNOWN_TYPES, numpy_type, type_name
from jitdnn.operators.eager import DType

# The table was written against these versions of each domain.
OPSETS = {"": range(7, 30), "com.microsoft": range(1, 2)}


class Formal(NamedTuple):
    """An input as its operator defines it."""

    name: str
    # Inputs that share this must have one type.
    variable: str
    types: frozenset[DType]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(model: ModelProto) -> dict[str, int]:
    """The version of each domain. In one that we do not know, an operator may mean anything."""
    versions: dict[str, int] = {}
    for each in model.opset_import:
        domain = domain_of(each.domain)
        if versions.setdefault(domain, each.version) != each.version:
            raise InvalidArgumentsError(
                f"it has both opset {versions[domain]} and {each.version} of {domain or 'ONNX'}"
            )
    # Exporters list domains that no node uses, so only ONNX's own is refused at once.
    if "" in versions and versions[""] not in (known := OPSETS[""]):
        raise UnimplementedError(
            f"it has opset {versions['']}, but jitdnn knows {known[0]} to {known[-1]}"
        )
    return versions


@cache
def formals_of(domain: str, operator: str, opset: int) -> tuple[Formal, ...]:
    """There are none for operators that the `onnx` package does not define."""
    if not defs.has(operator, opset, domain):
        return ()
    formals = []
    for each in defs.get_schema(operator, opset, domain).inputs:
        names = set(each.types)
        if "tensor(float16)" in names:  # Exporters write bfloat16 for opsets that predate it.
            names.add("tensor(bfloat16)")
        types = (numpy_type(n) for n in KNOWN_TYPES if f"tensor({type_name(n)})" in names)
        formals.append(Formal(each.name, each.type_str, frozenset(types)))
    return tuple(formals)


def check_types(formals: Sequence[Formal], dtypes: Sequence[DType | None]) -> None:
    """NumPy would promote types that differ, and so run a model that has no meaning."""
    shared: dict[str, DType] = {}
    # Only the last formal can stand for several inputs.
    for formal, dtype in zip(chain(formals, cycle(formals[-1:])), dtypes, strict=False):
        if dtype is None:
            continue
        if dtype not in formal.types:
            raise InvalidArgumentsError(f"its input {formal.name} cannot have the type {dtype}")
        if shared.setdefault(formal.variable, dtype) != dtype:
            raise InvalidArgumentsError(
                f"its inputs have the types {shared[formal.variable]} and {dtype}, but must agree"
            )
