"""What a reorder does to values. Layouts do not show in logical order."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitdnn.reference.values import Values, widen


def convert(values: ArrayLike, numpy_dtype: DTypeLike) -> NDArray[Any]:
    """Round once, to nearest even. Integers saturate and take NaN as 0."""
    dtype = np.dtype(numpy_dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = _round_to_integer if np.issubdtype(dtype, np.integer) else _round_to_float
        return rounded(widen(values), dtype).astype(dtype)


def _round_to_integer(values: Values, dtype: np.dtype[Any]) -> Values:
    limits = np.iinfo(dtype)
    return widen(np.clip(np.rint(np.nan_to_num(values)), limits.min, limits.max))


def _round_to_float(values: Values, dtype: np.dtype[Any]) -> Values:
    import ml_dtypes  # It is slow to load.

    # A plain cast to bfloat16 goes through float32, and so rounds twice.
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    exponent = np.maximum(np.frexp(values)[1] - 1, limits.minexp)
    last_place = exponent - limits.nmant
    return widen(np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place))
