"""Keeps PyTorch's `activation_memory_budget` from computing again what would come out otherwise."""

import torch
from torch import fx
from torch._functorch import config
from torch.fx.traceback import MEMORY_BUDGET_ANNOTATION_KEY

from jitdnn.torch.backend.pins import pin

# With a budget of 0 the partitioner saves the inputs alone, and ignores what must be saved.
_LEAST = 1e-9


def safe_budget(joint: fx.Graph) -> float:
    """The budget to use in place of the configured one. Those of regions are raised likewise."""
    for node in [*joint.nodes]:
        region = node.meta.get("custom", {})
        for notes, key in (node.meta, "memory_budget"), (region, MEMORY_BUDGET_ANNOTATION_KEY):
            if notes.get(key) == 0:
                notes[key] = _LEAST
        # In a checkpoint PyTorch restores the generator, and elsewhere it would not.
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and "recompute" not in node.meta:
            pin(node)
    return config.activation_memory_budget or _LEAST
