"""Keeps PyTorch's `activation_memory_budget` from computing again what would come out otherwise."""

import torch
from torch import fx

from jitdnn.torch import private
from jitdnn.torch.backend.pins import pin

# With a budget of 0 the partitioner saves the inputs alone, and ignores what must be saved.
_LEAST = 1e-9


def safe_budget(joint: fx.Graph) -> float:
    """The budget to use in place of the configured one. Those of regions are raised likewise."""
    budget = private.raise_memory_budgets(joint, _LEAST)
    for node in [*joint.nodes]:
        # In a checkpoint PyTorch restores the generator, and elsewhere it would not.
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and not private.is_in_checkpoint(node):
            pin(node)
    return budget
