"""Cuts a training graph into a forward and a backward pass, with little saved between them.

Elementwise work is done again in the backward pass, where it shares a loop with its own gradient.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from jitdnn.torch import private
from jitdnn.torch.backend.causal_masks import drop_causal_masks
from jitdnn.torch.backend.memory_budget import safe_budget
from jitdnn.torch.backend.mutations import save_what_reads_mutated_inputs
from jitdnn.torch.backend.pins import unpin

aten = torch.ops.aten


def forward_and_backward(
    joint: fx.GraphModule, inputs: Any, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    drop_causal_masks(joint)
    for node in [*joint.graph.nodes]:
        if node.target is aten.native_layer_norm.default:
            _spell_out(node, node.args[2], node.args[3], is_by_channel=False)
        elif node.target is private.aten("native_batch_norm_legit_functional") and node.args[5]:
            _spell_out(node, node.args[1], node.args[2], is_by_channel=True)
    save_what_reads_mutated_inputs(joint.graph)
    budget = safe_budget(joint.graph)
    joint.recompile()
    forward, backward = private.min_cut(joint, inputs, budget, **settings)
    unpin(forward)
    return forward, backward


def _spell_out(norm: fx.Node, weight: Any, bias: Any, is_by_channel: bool) -> None:
    """Writes a norm's result as arithmetic on its input and statistics, which are saved anyway."""
    x: Any = norm.args[0]
    results = {user.args[1]: user for user in norm.users if user.target is operator.getitem}
    if not {0, 1, 2} <= results.keys():
        return
    y, mean, scale = (results[number] for number in range(3))
    types = {each.meta["val"].dtype for each in (x, y, mean, weight, bias) if each is not None}
    if types not in ({torch.float32}, {torch.float64}):
        return
    for each in scale, mean:
        y.prepend(each)

    def call(target: Any, *arguments: Any) -> fx.Node:
        with norm.graph.inserting_before(y):
            node = norm.graph.call_function(target, arguments)
        with y.meta["val"].fake_mode:
            value = target(*fx.map_arg(arguments, lambda each: each.meta["val"]))
        node.meta = {**y.meta, "val": value}
        node.meta.pop("tensor_meta", None)
        return node

    def spread(vector: fx.Node) -> fx.Node:
        example: Tensor = x.meta["val"]
        shape = [-1] + [1] * (example.ndim - 2)
        return call(aten.view.default, vector, shape) if is_by_channel else vector

    result = call(aten.mul.Tensor, call(aten.sub.Tensor, x, spread(mean)), spread(scale))
    if weight is not None:
        result = call(aten.mul.Tensor, result, spread(weight))
    if bias is not None:
        result = call(aten.add.Tensor, result, spread(bias))
    # Later views count on the strides that the norm would give.
    if statically_known_true(sym_eq(result.meta["val"].stride(), y.meta["val"].stride())):
        y.replace_all_uses_with(result)
        norm.graph.erase_node(y)
