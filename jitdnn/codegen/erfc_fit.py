"""Works out the polynomials behind erfc, in arithmetic far more precise than a double."""

import math
from decimal import Context, Decimal, localcontext
from functools import cache

_CENTRE = 3
_ROOT_PI = Decimal("1.7724538509055160272981674833411451827975494561223871282138077898529")


@cache
def erfc_ratio(degree: int, limit: float) -> tuple[list[float], list[float]]:
    """Polynomials of this degree and the next whose ratio is exp(z**2) erfc(z), from 0 to `limit`.

    Their coefficients go from the constant term up. All are positive, so nothing cancels.
    """
    with localcontext(Context(prec=60)):
        count, equations = 2 * degree + 1, []
        for i in range(count):
            # Chebyshev's nodes in z / (z + centre) spread the error almost evenly.
            node = limit / (limit + _CENTRE) * (1 - math.cos(math.pi * (i + 0.5) / count)) / 2
            z = Decimal(_CENTRE * node / (1 - node))
            value, powers = _scaled_erfc(z), [z**power for power in range(1, degree + 2)]
            equations.append([*powers[:-1], *(-value * each for each in powers), value - 1])
        found = [float(each) for each in _solved(equations)]
    return [1, *found[:degree]], [1, *found[degree:]]


def _solved(rows: list[list[Decimal]]) -> list[Decimal]:
    """Gauss-Jordan elimination. Each row is a linear equation, and ends with its right side."""
    for i in range(len(rows)):
        pivot = [each / rows[i][i] for each in rows[i]]
        rows = [[a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[-1] for row in rows]


def _scaled_erfc(z: Decimal) -> Decimal:
    if z > 3:  # The continued fraction converges quickly here, and the power series elsewhere.
        fraction = z
        for n in range(200, 0, -1):
            fraction = z + Decimal(n) / 2 / fraction
        return 1 / fraction / _ROOT_PI
    term = total = z
    for n in range(1, 100):
        term *= 2 * z * z / (2 * n + 1)
        total += term
    return (z * z).exp() - 2 * total / _ROOT_PI
