"""Binary and sum."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen

_FUNCTIONS: dict[str, np.ufunc] = {
    "binary_add": np.add,
    "binary_sub": np.subtract,
    "binary_mul": np.multiply,
    "binary_div": np.divide,
    "binary_min": np.minimum,
    "binary_max": np.maximum,
}


def binary(src0: ArrayLike, src1: ArrayLike, *, algorithm: str) -> Values:
    with np.errstate(all="ignore"):
        return widen(_FUNCTIONS[algorithm](widen(src0), widen(src1)))


def weighted_sum(srcs: Sequence[ArrayLike], *, scales: Sequence[float]) -> Values:
    return widen(sum(scale * widen(src) for scale, src in zip(scales, srcs, strict=True)))
