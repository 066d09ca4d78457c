"""Keeps a backward pass from computing anything again from an input that has changed since."""

import operator

from torch import fx, ops
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput

from jitdnn.torch.backend.pins import pin


def save_what_reads_mutated_inputs(joint: fx.Graph) -> None:
    """PyTorch's partitioner would save such an input in place of a cheap function of it."""
    copies = joint.find_nodes(op="call_function", target=ops.aten.copy_.default)
    # An input that has a gradient is written after the graph has run.
    outputs = joint.output_node().meta["desc"]
    later = [each.mutated_input for each in outputs if isinstance(each, InputMutationAOTOutput)]
    pending = [node for node in joint.find_nodes(op="placeholder") if node.meta["desc"] in later]
    pending += [copy.all_input_nodes[0] for copy in copies]
    readers: dict[fx.Node, None] = {}
    for node in pending:
        for user in node.users:
            if getattr(user.target, "is_view", False) or user.target is operator.getitem:
                pending.append(user)
            elif user.op == "call_function" and user not in copies:
                readers[user] = None
    for node in readers:
        pin(node)
