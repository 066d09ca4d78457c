"""Functions on NumPy arrays, with the conventions of `torch.nn.functional`.

`vjp` gives the gradients of any of them.
"""

from jitdnn.ops._convolution import conv, conv_transpose
from jitdnn.ops._gradients import vjp
from jitdnn.ops._linear import linear
from jitdnn.ops._matmul import matmul
from jitdnn.ops._packing import PackedWeight, pack

__all__ = [
    "PackedWeight",
    "conv",
    "conv_transpose",
    "linear",
    "matmul",
    "pack",
    "vjp",
]
