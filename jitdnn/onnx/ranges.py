"""Keeps the length of a range of floats symbolic, as that of a range of integers is.

`torch.arange(length, dtype=torch.float32)` is exported as a `Cast` and a `Range`. A float cannot be
a symbol, so that cast would have the model traced again for each length.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.graph.sizes import is_size
from jitdnn.onnx.specification import Formal, check_types
from jitdnn.onnx.translation import TABLE, Name, Node
from jitdnn.onnx.values import sizes_array, type_of
from jitdnn.operators.eager import DType


def with_uncast_bounds(nodes: Sequence[Node]) -> list[Node]:
    """Each `Range` reads its bounds from before their casts to a float, and casts them itself."""
    casts = {name: node for node in nodes if _casts_to_float(node) for name in node.outputs if name}
    return [_uncast(node, casts) if _is(node, "Range") else node for node in nodes]


def _is(node: Node, operator: str) -> bool:
    return node.entry in TABLE["", operator].values()


def _casts_to_float(node: Node) -> bool:
    to = node.attributes.get("to")
    return _is(node, "Cast") and len(node.inputs) == 1 and to is not None and is_float(to)


def _uncast(node: Node, casts: dict[Name, Node]) -> Node:
    types = [casts[name].attributes["to"] if name in casts else None for name in node.inputs]
    if all(each is None for each in types):
        return node
    entry = replace(
        node.entry,
        function=partial(_range, node.entry.function, node.formals, types),
        folding=partial(_range, node.entry.folding, node.formals, types),
    )
    inputs = tuple(casts[name].inputs[0] if name in casts else name for name in node.inputs)
    return node._replace(entry=entry, inputs=inputs, formals=())


def _range(
    original: Callable[..., Any],
    formals: Sequence[Formal],
    types: Sequence[DType | None],
    *bounds: Any,
    **attributes: Any,
) -> Any:
    """`types` has that which each bound is cast to, if any."""
    dtypes = [type_of(each) if to is None else to for each, to in zip(bounds, types, strict=True)]
    check_types(formals, dtypes)
    dtype = dtypes[0]
    numbers = [(each if each.dtype == object else each.astype(dtype)).item() for each in bounds]
    # The type holds every integer up to this one.
    most = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)  # type: ignore[no-untyped-call]
    is_exact = all(abs(n) <= most and (is_size(n) or n == int(n)) for n in numbers)
    if not is_exact or not any(map(is_size, numbers)):
        return original(*(np.asarray(each.astype(dtype)) for each in bounds), **attributes)
    integers = (sizes_array([n if is_size(n) else int(n)]).reshape(()) for n in numbers)
    return original(*integers, **attributes).astype(dtype)
