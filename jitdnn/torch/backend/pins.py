"""Makes PyTorch's partitioner compute a value in the forward pass, and never again."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from jitdnn.torch import private


@fx.node.has_side_effect
def _needed(value: Tensor) -> Tensor:
    """Without a reader, what only the backward pass uses would be computed there."""
    return value


def pin(node: fx.Node) -> None:
    """The partitioner cannot save a tuple, and ignores marks on its items. So those get copies."""
    if private.is_from_backward(node):
        return
    example = node.meta.get("val")
    if isinstance(example, Tensor):
        _pin_tensor(node)
    elif isinstance(example, tuple | list):
        for item in [user for user in node.users if user.target is operator.getitem]:
            if isinstance(item.meta.get("val"), Tensor):
                _pin_tensor(_copy_of(item))


def unpin(forward: fx.GraphModule) -> None:
    for node in forward.graph.find_nodes(op="call_function", target=_needed):
        forward.graph.erase_node(node)
    forward.graph.eliminate_dead_code()
    forward.recompile()


def _pin_tensor(node: fx.Node) -> None:
    private.never_recompute(node)
    private.keep_in_forward(_reader(node, _needed, node.meta["val"]))


def _copy_of(node: fx.Node) -> fx.Node:
    with node.meta["val"].fake_mode:
        copy = _reader(node, torch.ops.aten.clone.default, node.meta["val"].clone())
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy


def _reader(node: fx.Node, target: Any, example: Tensor) -> fx.Node:
    with node.graph.inserting_after(node):
        reader = node.graph.call_function(target, (node,))
    private.copy_notes(node, reader, with_side=True)
    reader.meta["val"] = example
    return reader
