"""The three transforms of F(m, r), derived from their interpolation points.

For m outputs of a filter with r taps, and n = m + r - 1 inputs and points,

    sum(y[i] * x[i + t] * w[t]) = sum((outputs @ y) * (inputs @ x) * (taps @ w)),

so any one of the three tensors is a transposed transform of the product of the other two.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

Matrix = tuple[tuple[float, ...], ...]

# The finite points for each n; the last point is at infinity. Pairs of opposite points share their
# arithmetic, and sizes spread about 1 magnify rounding errors least.
_POINTS = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (1 / 2, -1 / 2, 5 / 4, -5 / 4),
    6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
    7: (3 / 8, -3 / 8, 7 / 8, -7 / 8, 3 / 2, -3 / 2),
    8: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
    9: (3 / 16, -3 / 16, 1 / 2, -1 / 2, 1, -1, 4, -4),
    10: (0, 7 / 16, -7 / 16, 13 / 16, -13 / 16, 5 / 4, -5 / 4, 9 / 4, -9 / 4),
}
MOST_POINTS = max(_POINTS)


class Transforms(NamedTuple):
    """Each has a row for each point."""

    inputs: NDArray[np.float64]
    taps: NDArray[np.float64]
    outputs: NDArray[np.float64]


@cache
def transforms(outputs: int, taps: int) -> Transforms:
    points = _POINTS[outputs + taps - 1]
    # Lagrange's polynomials, without their denominators, which go to the taps.
    basis = [polyfromroots([other for other in points if other != point]) for point in points]
    denominators = [*map(polyval, points, basis), 1]
    inputs = np.array([*(np.append(row, 0) for row in basis), polyfromroots(points)])

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Transforms(inputs, powers(taps) / np.c_[denominators], powers(outputs))


@cache
def magnification(outputs: int, taps: int) -> float:
    """How many times larger rounding errors come out than in a direct sum, in any direction."""
    of_inputs, of_taps, of_outputs = (matrix**2 for matrix in transforms(outputs, taps))
    return max(
        float(np.sqrt((of_inputs.sum(1) * factor.mean(1)) @ result).max())
        for factor, result in ((of_taps, of_outputs), (of_outputs, of_taps))
    )
