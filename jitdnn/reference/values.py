"""The one number type in which references compute."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]


def widen(values: ArrayLike) -> Values:
    """Exact for every type that a memory can hold."""
    return np.asarray(values, np.float64)
