"""How far a result is from its reference, and how far it may be."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitdnn.reference.reorder import convert
from jitdnn.reference.values import widen

# A narrow type adds one rounding, of at most half a unit in its last place, to f32's error.
TOLERANCE = {"f32": 2e-5, "f64": 1e-12, "bf16": 2**-8 + 2e-5, "f16": 2**-11 + 2e-5}
# Winograd's transforms magnify rounding errors.
WINOGRAD_TOLERANCE = {"f32": 1e-4}
# Scaling in f32 can put a value on the other side of a half.
STEPS = {"s32": 0, "s8": 1, "u8": 1}
NEAR_A_HALF = 0.02


def error_of(actual: NDArray[Any], expected: ArrayLike) -> float:
    """For integers, the most steps from the rounded and saturated value; else `relative_error`."""
    if not np.issubdtype(actual.dtype, np.integer) or actual.shape != np.shape(expected):
        return relative_error(actual, expected)
    return float(np.abs(widen(actual) - convert(expected, actual.dtype)).max(initial=0))


def is_rounded_to_nearest(actual: NDArray[Any], expected: ArrayLike) -> bool:
    """False if an integer misses the rounded value, though `expected` is not near a half."""
    if not np.issubdtype(actual.dtype, np.integer):
        return True
    expected = widen(expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    margin = max(NEAR_A_HALF, TOLERANCE["f32"] * largest)
    low, high = convert(expected - margin, actual.dtype), convert(expected + margin, actual.dtype)
    return bool(np.all((low <= actual) & (actual <= high)))


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The largest difference, as a share of the largest finite expected value.

    NaNs and infinities must be exactly where they are expected, or the error is infinite.
    """
    actual, expected = widen(actual), widen(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {actual.shape}, but expected {expected.shape}")
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    difference = float(np.abs(actual - expected).max(initial=0))
    if difference == 0:
        return 0.0
    largest = float(np.abs(expected).max())
    return difference / largest if largest and math.isfinite(difference) else math.inf
