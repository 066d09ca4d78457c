"""The table from ATen's operators to ours. Importing this fills it."""

from jitdnn.torch.backend.aten import creation, layers, lookups, norms, pointwise, reductions, views

__all__ = ["creation", "layers", "lookups", "norms", "pointwise", "reductions", "views"]
