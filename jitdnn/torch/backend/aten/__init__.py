"""The table from ATen's operators to ours. Importing this fills it."""

from jitdnn.torch.backend.aten import (  # noqa: F401
    attention,
    copies,
    creation,
    layers,
    lookups,
    losses,
    norms,
    pointwise,
    pooling,
    quantized,
    reductions,
    views,
)
