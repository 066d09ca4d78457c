"""PyTorch's fused optimizers move no version counter, so frozen weights would miss their steps."""

from functools import cache

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


@cache
def count_fused_steps() -> None:
    """From now on they move the counters, as the other optimizers do."""
    register_optimizer_step_post_hook(_move_versions)


def _move_versions(optimizer: Optimizer, *arguments: object) -> None:
    if torch.compiler.is_compiling():  # A compiled step moves them itself.
        return
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version(p for p in group["params"] if p.grad is not None)
