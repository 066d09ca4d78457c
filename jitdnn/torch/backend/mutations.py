"""Keeps a backward pass from computing anything again from an input that has changed since."""

import operator

from torch import fx, ops

from jitdnn.torch import private
from jitdnn.torch.backend.pins import pin


def save_what_reads_mutated_inputs(joint: fx.Graph) -> None:
    """PyTorch's partitioner would save such an input in place of a cheap function of it."""
    copies = joint.find_nodes(op="call_function", target=ops.aten.copy_.default)
    pending = private.inputs_written_later(joint) + [copy.all_input_nodes[0] for copy in copies]
    readers: dict[fx.Node, None] = {}
    for node in pending:
        for user in node.users:
            if getattr(user.target, "is_view", False) or user.target is operator.getitem:
                pending.append(user)
            elif user.op == "call_function" and user not in copies:
                readers[user] = None
    for node in readers:
        pin(node)
