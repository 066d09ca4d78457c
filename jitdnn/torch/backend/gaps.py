"""Our results are dense, so they will not do where `as_strided` counts on a tensor's gaps."""

import torch
from torch import Tensor, fx

from jitdnn.torch import private
from jitdnn.torch.backend.fakes import hint
from jitdnn.torch.backend.obstacles import rule_out

aten = torch.ops.aten
_READ_STORAGE = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


def leave_gaps_to_pytorch(graph: fx.Graph) -> None:
    """In a graph with such an operator, makes a fallback of each new tensor that has gaps."""
    if not any(getattr(n.target, "overloadpacket", None) in _READ_STORAGE for n in graph.nodes):
        return
    for node in graph.nodes:
        is_new = private.is_overload(node.target) and not node.target.is_view
        if is_new and _has_gaps(node.meta.get("val")):
            rule_out(node, "as_strided may read between its elements")


def _has_gaps(example: object) -> bool:
    if not isinstance(example, Tensor) or example.layout != torch.strided:
        return False
    stored, count = hint(example.untyped_storage().nbytes()), hint(example.numel())
    return count is not None and stored != count * example.itemsize
