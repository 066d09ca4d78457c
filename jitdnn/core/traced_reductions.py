"""Sums and maxima of traced values along named axes, for the formulas of `kernels/rows/`.

A result does not vary along those axes, and broadcasts back along them.
"""

from collections.abc import Iterable

from jitdnn.core.tracing import Number, Reduce, Traced, apply


def sum(x: Number, axes: Iterable[str]) -> Traced:
    return apply(Reduce("sum", frozenset(axes)), x)


def max(x: Number, axes: Iterable[str]) -> Traced:
    """It ignores NaN."""
    return apply(Reduce("max", frozenset(axes)), x)


def count(axes: Iterable[str]) -> Traced:
    """How many elements a sum along these axes has."""
    return apply(Reduce("count", frozenset(axes)))


def mean(x: Number, axes: Iterable[str]) -> Traced:
    axes = frozenset(axes)
    return sum(x, axes) / count(axes)


def moments(x: Number, axes: Iterable[str], only_if: Traced | None = None) -> tuple[Traced, Traced]:
    """The mean and the biased variance, both accurate even if the mean is far from 0.

    `only_if` is for a rare case. Where it does not hold, the work is skipped if it can be, and the
    results mean nothing.
    """
    axes, operands = frozenset(axes), (x,) if only_if is None else (x, only_if)
    return apply(Reduce("mean", axes), *operands), apply(Reduce("variance", axes), *operands)
