"""Multiplies values in registers by a small constant matrix, in few instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from jitdnn.codegen.value import Value

Row = Sequence[float]


def multiply(matrix: Sequence[Row], values: Sequence[Value]) -> list[Value]:
    """Skips zeros and ones, and shares the work of rows or columns that differ only in signs."""
    columns, values = list(zip(*matrix, strict=True)), list(values)
    for i, j in _mirrored(columns):
        columns[i], columns[j] = _halves(columns[i], columns[j])
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
    rows, results = list(zip(*columns, strict=True)), {}
    for i, j in _mirrored(rows):
        even, odd = _halves(rows[i], rows[j])
        base, scale = _sum(even, values), 1 if 1 in odd else max(odd, key=abs)
        offset = _sum([factor / scale for factor in odd], values)
        results[i], results[j] = (_sum([1, sign * scale], [base, offset]) for sign in (1, -1))
    return [results[i] if i in results else _sum(row, values) for i, row in enumerate(rows)]


def _mirrored(rows: Sequence[Row]) -> Iterator[tuple[int, int]]:
    """Disjoint pairs of rows that agree in some entries, and are opposite in the others."""
    taken: set[int] = set()
    for i, j in combinations(range(len(rows)), 2):
        even, odd = _halves(rows[i], rows[j])
        is_split = (
            any(even) and any(odd) and not any(a and b for a, b in zip(even, odd, strict=True))
        )
        if is_split and not taken & {i, j}:
            taken |= {i, j}
            yield i, j


def _halves(a: Row, b: Row) -> tuple[tuple[float, ...], tuple[float, ...]]:
    pairs = list(zip(a, b, strict=True))
    return tuple((x + y) / 2 for x, y in pairs), tuple((x - y) / 2 for x, y in pairs)


def _sum(factors: Row, values: Sequence[Value]) -> Value:
    terms = [term for term in zip(factors, values, strict=True) if term[0]]
    (factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = total.add_product(value, factor)
    return total
