"""The primitives that only move values."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def shuffle(src: ArrayLike, *, axis: int, group_size: int, backward: bool = False) -> Values:
    order = np.arange(np.shape(src)[axis]).reshape(-1, group_size).T.ravel()
    return widen(np.take(widen(src), np.argsort(order) if backward else order, axis))


def concat(srcs: Sequence[ArrayLike], *, axis: int) -> Values:
    return np.concatenate([widen(src) for src in srcs], axis)
