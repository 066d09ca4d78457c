"""Names attention as causal where its mask is that, and follows from the sizes alone.

While they are traced, models spell out a mask that they would leave out in eager PyTorch. This runs
before a training graph is cut, since the backward pass could not see into a mask that was saved.
"""

import operator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from jitdnn.torch import private

aten = torch.ops.aten
# How many arguments come before the dropout rate and `is_causal`.
_TENSORS = {
    private.aten("scaled_dot_product_flash_attention_for_cpu"): 3,
    private.aten("scaled_dot_product_flash_attention_for_cpu_backward"): 6,
}


def drop_causal_masks(module: fx.GraphModule) -> None:
    is_causal, has_dropped = cache(partial(_is_causal, module)), False
    for node in module.graph.nodes:
        mask, count = node.kwargs.get("attn_mask"), _TENSORS.get(node.target)
        if count and mask is not None and is_causal(mask):
            dropout = node.args[count] if len(node.args) > count else 0.0
            node.args = *node.args[:count], dropout, True
            node.kwargs = {name: each for name, each in node.kwargs.items() if each is not mask}
            has_dropped = True
    if has_dropped:
        module.graph.eliminate_dead_code()


def _is_causal(module: fx.GraphModule, node: fx.Node) -> bool:
    if (plain_tensors := private.without_dispatch_modes()) is None:
        return False
    with plain_tensors, torch.autocast("cpu", enabled=False):
        mask = _constant(module, node)
        # A mask that is broadcast along the queries or the keys has no diagonal.
        if mask is None or mask.ndim < 2 or 1 in mask.shape[-2:]:
            return False
        is_seen = torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").tril()
        return bool(torch.where(is_seen, mask == 0, mask == -torch.inf).all())


def _constant(module: fx.GraphModule, last: fx.Node) -> Tensor | None:
    """Its value, unless an input, a size that varies or chance has a say in that."""
    pending, needed = [last], set()
    while pending:
        if (node := pending.pop()) not in needed:
            if not _is_pure(node):
                return None
            needed.add(node)
            pending += node.all_input_nodes
    values: dict[fx.Node, Any] = {}
    for node in sorted(needed):
        target: Any = node.target
        args, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        is_stored = node.op == "get_attr"
        values[node] = getattr(module, target) if is_stored else target(*args, **keywords)
    return values[last]  # type: ignore[no-any-return]


def _is_pure(node: fx.Node) -> bool:
    if node.op == "get_attr":  # Only a tensor that the traced code itself made cannot change.
        return all(user.target is aten.lift_fresh_copy.default for user in node.users)
    if node.target is operator.getitem:
        return True
    return getattr(node.target, "namespace", None) in ("aten", "prims") and not node.is_impure()
