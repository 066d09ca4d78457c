"""Sums and maxima of traced values along named axes, for the formulas of `kernels/rows/`.

A result does not vary along those axes, and broadcasts back along them.
"""

from collections.abc import Callable, Iterable

from jitdnn.core.tracing import Number, Reduce, Traced, apply


def sum(x: Number, axes: Iterable[str]) -> Traced:
    return apply(Reduce("sum", frozenset(axes)), x)


def max(x: Number, axes: Iterable[str]) -> Traced:
    """It ignores NaN."""
    return apply(Reduce("max", frozenset(axes)), x)


def maximum(x: Number, axes: Iterable[str]) -> Traced:
    """NaN passes through it."""
    return apply(Reduce("maximum", frozenset(axes)), x)


def minimum(x: Number, axes: Iterable[str]) -> Traced:
    """NaN passes through it."""
    return apply(Reduce("minimum", frozenset(axes)), x)


def product(x: Number, axes: Iterable[str]) -> Traced:
    return apply(Reduce("product", frozenset(axes)), x)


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


def _shared_among_ties(dy: Traced, x: Traced, y: Traced, axes: Iterable[str]) -> Traced:
    return apply("where", x == y, dy / sum(x == y, axes), 0)


def _times_the_others(dy: Traced, x: Traced, y: Traced, axes: Iterable[str]) -> Traced:
    """The product of the other elements, which cannot be found by dividing if some are 0."""
    is_zero = x == 0
    factor, zero = apply("where", is_zero, 1, x), apply("where", is_zero, x, 0)
    other_zeros = sum(is_zero, axes) - is_zero
    # A lone other zero stays a factor, so that this has the right gradient too.
    rest = apply("where", other_zeros == 1, sum(zero, axes) - zero, other_zeros == 0)
    return dy * product(factor, axes) / factor * rest


# An element's gradient from that of the result, the element, the result and the axes.
GRADIENTS: dict[str, Callable[[Traced, Traced, Traced, Iterable[str]], Traced]] = {
    "sum": lambda dy, x, y, axes: dy,
    "max": _shared_among_ties,
    "maximum": _shared_among_ties,
    "minimum": _shared_among_ties,
    "product": _times_the_others,
}
