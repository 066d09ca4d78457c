"""Works out the polynomial behind erfc, in arithmetic far more precise than a double."""

import math
from decimal import Context, Decimal, localcontext
from functools import cache

ERFC_CENTRE = 4
_ROOT_PI = Decimal("1.7724538509055160272981674833411451827975494561223871282138077898529")


@cache
def erfc_coefficients(count: int) -> list[float]:
    """Fits the nearly constant (1 + 2z) exp(z**2) erfc(z), in t = (z - centre) / (z + centre)."""
    with localcontext(Context(prec=60)):
        nodes = [Decimal(math.cos(math.pi * (i + 0.5) / count)) for i in range(count)]
        differences = [_flattened(ERFC_CENTRE * (1 + t) / (1 - t)) for t in nodes]
        for order in range(1, count):
            for i in reversed(range(order, count)):
                step = nodes[i] - nodes[i - order]
                differences[i] = (differences[i] - differences[i - 1]) / step
        # Multiplies out Newton's form of the interpolating polynomial.
        coefficients: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            pairs = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
            coefficients = [shifted - node * own for shifted, own in pairs]
        return [float(coefficient) for coefficient in coefficients]


def _flattened(z: Decimal) -> Decimal:
    if z > 3:  # The continued fraction converges quickly here, and the power series elsewhere.
        fraction = z
        for n in range(200, 0, -1):
            fraction = z + Decimal(n) / 2 / fraction
        return (1 + 2 * z) / fraction / _ROOT_PI
    term = total = z
    for n in range(1, 100):
        term *= 2 * z * z / (2 * n + 1)
        total += term
    return (1 + 2 * z) * ((z * z).exp() - 2 * total / _ROOT_PI)
