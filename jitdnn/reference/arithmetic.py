"""Binary and sum."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen

_FUNCTIONS: dict[str, Callable[..., ArrayLike]] = {
    "binary_add": np.add,
    "binary_sub": np.subtract,
    "binary_mul": np.multiply,
    "binary_div": np.divide,
    "binary_min": np.minimum,
    "binary_max": np.maximum,
    "binary_ge": np.greater_equal,
    "binary_gt": np.greater,
    "binary_le": np.less_equal,
    "binary_lt": np.less,
    "binary_eq": np.equal,
    "binary_ne": np.not_equal,
    "binary_select": lambda src0, src1, src2: np.where(src2 != 0, src0, src1),
}


def binary(*sources: ArrayLike, algorithm: str) -> Values:
    with np.errstate(all="ignore"):
        return widen(_FUNCTIONS[algorithm](*map(widen, sources)))


def weighted_sum(srcs: Sequence[ArrayLike], *, scales: Sequence[float]) -> Values:
    return widen(sum(scale * widen(src) for scale, src in zip(scales, srcs, strict=True)))
