"""Multiplies values in registers by a small constant matrix, in few instructions."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

from jitdnn.codegen.value import Value

Row = tuple[float, ...]


def multiply(matrix: Sequence[Row], values: Sequence[Value]) -> list[Value]:
    """Skips zeros and ones. Two rows or columns that differ only in signs share a butterfly."""
    columns, values = list(zip(*matrix, strict=True)), list(values)
    for i, j in _mirrored(tuple(columns)):
        columns[i], columns[j] = _halves(columns[i], columns[j])
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
    rows, results = list(zip(*columns, strict=True)), {}
    for i, j in _mirrored(tuple(rows)):
        even, odd = _halves(rows[i], rows[j])
        scale = 1 if 1 in odd else max(odd, key=abs)  # A factor of 1 saves a multiplication.
        halves = [_sum(even, values), _sum([factor / scale for factor in odd], values)]
        results[i], results[j] = _sum([1, scale], halves), _sum([1, -scale], halves)
    return [results[i] if i in results else _sum(row, values) for i, row in enumerate(rows)]


def row_groups(matrix: Sequence[Row], most: int) -> list[list[int]]:
    """The numbers of the rows, in groups of up to `most` that keep each butterfly whole."""
    pairs = _mirrored(tuple(matrix))
    lone = [(row,) for row in range(len(matrix)) if not any(row in pair for pair in pairs)]
    groups: list[list[int]] = [[]]
    for rows in (*pairs, *lone):
        if len(groups[-1]) + len(rows) > max(most, 2):
            groups.append([])
        groups[-1] += rows
    return groups


@cache
def _mirrored(rows: tuple[Row, ...]) -> list[tuple[int, int]]:
    """Disjoint pairs of rows that agree in some entries, and are opposite in the others."""
    taken: set[int] = set()
    pairs = []
    for i, j in combinations(range(len(rows)), 2):
        even, odd = _halves(rows[i], rows[j])
        same_but_signs = not any(a and b for a, b in zip(even, odd, strict=True))
        if same_but_signs and any(even) and any(odd) and not taken & {i, j}:
            taken |= {i, j}
            pairs.append((i, j))
    return pairs


def _halves(a: Row, b: Row) -> tuple[Row, Row]:
    """The rows `even` and `odd` for which a = even + odd and b = even - odd."""
    pairs = list(zip(a, b, strict=True))
    return tuple((x + y) / 2 for x, y in pairs), tuple((x - y) / 2 for x, y in pairs)


def _sum(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor != 0]
    (factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = total.add_product(value, factor)
    return total
