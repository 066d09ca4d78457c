"""Integers that are known either now or only when the kernel runs.

An `Index` is a plain `int`, or a polynomial over named run-time values. Both take the same
operators, so code that computes sizes and offsets never asks which it has, and whatever is constant
folds away. Division is defined for a non-negative dividend and a positive divisor.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

Index: TypeAlias = "int | Expr"


class Atom(str):
    """A symbol, or an operation that no polynomial expresses, such as `min`. Compared as text."""

    operation: str = ""
    operands: tuple[Index, ...] = ()


Monomial = tuple[Atom, ...]


class Expr:
    """A sum of products of atoms, with integer coefficients. Never a constant."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    def __add__(self, other: Index) -> Index:
        return self._plus(other, 1)

    def _plus(self, other: Index, sign: int) -> Index:
        if isinstance(other, int) and other == 0:
            return self
        terms = self.terms.copy()
        for monomial, coefficient in terms_of(other).items():
            if total := terms.get(monomial, 0) + sign * coefficient:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Expr(terms) if any(terms) else terms.get((), 0)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            if other == 0:
                return 0
            if other == 1:
                return self
            return Expr({monomial: a * other for monomial, a in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self._plus(other, -1)

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        if isinstance(divisor, Expr):
            return _apply("quotient", self, divisor)
        # Cancel common factors, so that (8*i + 1) // 16 and (8*i + 2) // 16 both become i // 2.
        common = alignment(self, divisor)
        dividend = _scaled_down(self, common)
        return dividend if common == divisor else _apply("quotient", dividend, divisor // common)

    def __rfloordiv__(self, dividend: int) -> Index:
        return 0 if dividend == 0 else _apply("quotient", dividend, self)

    def __mod__(self, divisor: Index) -> Index:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Index:
        return dividend - dividend // self * self

    def __lt__(self, other: Index) -> Index:
        return _less(self, other)

    def __gt__(self, other: Index) -> Index:
        return _less(other, self)

    def __le__(self, other: Index) -> Index:
        return _less(self, other + 1)

    def __ge__(self, other: Index) -> Index:
        return _less(other, self + 1)

    def __eq__(self, other: object) -> bool:
        """Whether the two are the same expression, whatever their values turn out to be."""
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time; branch on it with Builder.when")

    def __repr__(self) -> str:
        terms = []
        for monomial, factor in sorted(self.terms.items(), reverse=True):
            parts = monomial if factor == 1 and monomial else (str(factor), *monomial)
            terms.append("*".join(parts))
        return " + ".join(terms)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "quotient": operator.floordiv,
    "less": operator.lt,
    "min": min,
    "max": max,
}


def symbol(name: str) -> Expr:
    return Expr({(Atom(name),): 1})


def terms_of(index: Index) -> dict[Monomial, int]:
    return index.terms if isinstance(index, Expr) else {(): index}


def from_terms(terms: dict[Monomial, int]) -> Index:
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def constant_part(index: Index) -> int:
    return terms_of(index).get((), 0)


def alignment(index: Index, modulus: int) -> int:
    """The largest divisor of `modulus` that the run-time part of `index` is a multiple of."""
    return math.gcd(modulus, *[factor for monomial, factor in terms_of(index).items() if monomial])


def minimum(a: Index, b: Index) -> Index:
    return _extreme("min", a, b)


def maximum(a: Index, b: Index) -> Index:
    return _extreme("max", a, b)


def clamp(index: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(index, low), high)


def ceil_div(dividend: Index, divisor: Index) -> Index:
    return (dividend + divisor - 1) // divisor


def round_up(index: Index, multiple: int) -> Index:
    return ceil_div(index, multiple) * multiple


def product(indices: Iterable[Index]) -> Index:
    return reduce(operator.mul, indices, 1)


def evaluate(index: Index, values: Mapping[str, int]) -> int:
    return _evaluate(index, values, {})


def _evaluate(index: Index, values: Mapping[str, int], known: dict[Atom, int]) -> int:
    """`known` has the operations that are worked out so far, since most occur many times."""
    if isinstance(index, int):
        return index
    total = 0
    for monomial, term in index.terms.items():
        for atom in monomial:
            if atom.operation and atom not in known:
                a, b = atom.operands
                operation = OPERATIONS[atom.operation]
                known[atom] = operation(_evaluate(a, values, known), _evaluate(b, values, known))
            term *= known[atom] if atom.operation else values[atom]
        total += term
    return total


class Sizes(dict[str, int]):
    """The values of symbols. One that has a definition is worked out when it is first needed."""

    def __init__(self, given: Mapping[str, int], definitions: Iterable[tuple[str, Index]]) -> None:
        super().__init__(given)
        self._definitions = dict(definitions)

    def __missing__(self, name: str) -> int:
        self[name] = evaluate(self._definitions[name], self)
        return self[name]

    def resolved(self, value: Any) -> Any:
        """The value of an Index. Anything else is left as it is."""
        return evaluate(value, self) if isinstance(value, Expr) else value


def greatest(index: Index) -> int | None:
    """A bound on an index whose symbols cancel but for rounding, such as `n // 4 * 4 - n`."""
    terms: dict[Monomial, Fraction] = defaultdict(Fraction)
    for monomial, factor in terms_of(index).items():
        is_quotient = len(monomial) == 1 and monomial[0].operation == "quotient"
        if not is_quotient or not isinstance(divisor := monomial[0].operands[1], int):
            terms[monomial] += factor
            continue
        dividend = monomial[0].operands[0] - (0 if factor > 0 else divisor - 1)
        for inner, coefficient in terms_of(dividend).items():
            terms[inner] += Fraction(factor * coefficient, divisor)
    constant = terms.pop((), 0)
    return None if any(terms.values()) else math.floor(constant)


def magnitude(index: Index) -> int:
    """A key for sorting sizes and strides, in which each run-time value counts as 2**32."""
    return sum(abs(factor) << (32 * len(monomial)) for monomial, factor in terms_of(index).items())


def upper_bound(index: Index) -> int:
    """The most that `index` can be. It must be a constant, or the `minimum` of one and another."""
    if isinstance(index, int):
        return index
    [([atom], factor)] = index.terms.items()
    assert atom.operation == "min", f"{index} has no constant bound"
    return factor * next(part for part in atom.operands if isinstance(part, int))


def _apply(operation: str, a: Index, b: Index) -> Expr:
    atom = Atom(f"{operation}({a}, {b})")
    atom.operation, atom.operands = operation, (a, b)
    return Expr({(atom,): 1})


def _scaled_down(index: Index, divisor: int) -> Index:
    if divisor == 1:
        return index
    return from_terms({monomial: factor // divisor for monomial, factor in terms_of(index).items()})


def _less(a: Index, b: Index) -> Index:
    gap = b - a
    return gap > 0 if isinstance(gap, int) else _apply("less", a, b)


def _extreme(operation: str, a: Index, b: Index) -> Index:
    gap = b - a
    if isinstance(gap, int):
        return a + OPERATIONS[operation](0, gap)
    # A common factor stays outside, where later divisions can cancel it.
    common = math.gcd(*terms_of(a).values(), *terms_of(b).values())
    return common * _apply(operation, _scaled_down(a, common), _scaled_down(b, common))
