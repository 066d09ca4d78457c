"""Reduction. `algorithm` is the name of one of oneDNN's."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(
    src: ArrayLike, *, dims: Sequence[int], algorithm: str, p: float = 0, eps: float = 0
) -> Values:
    """`dims` is the shape of the result."""
    x, name = widen(src), algorithm.removeprefix("reduction_")
    axes = tuple(axis for axis, size in enumerate(dims) if size == 1)
    with np.errstate(all="ignore"):
        if name.startswith("norm_lp"):
            powers = (np.abs(x) ** p).sum(axes)
            total = np.maximum(powers, eps) if name.endswith("max") else powers + eps
            result = total if "power_p" in name else total ** (1 / p)
        elif name == "max":
            result = x.max(axes, initial=-math.inf)
        elif name == "min":
            result = x.min(axes, initial=math.inf)
        elif name == "mul":
            result = x.prod(axes)
        else:
            count = math.prod(x.shape[axis] for axis in axes)
            result = x.sum(axes) / (count if name == "mean" else 1)
    return widen(result).reshape(dims)
