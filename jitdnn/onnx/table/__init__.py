"""ONNX's operators, written in traced NumPy and `ops`. Importing this fills the table.

An operator that ONNX defines as a function needs no entry, unless we have a kernel for it.
"""

from jitdnn.onnx.table import (  # noqa: F401
    creation,
    layers,
    lookups,
    norms,
    pointwise,
    pooling,
    quantized,
    recurrent,
    reductions,
    resizing,
    shapes,
    sorting,
)
