"""Symbolic sizes, so that one graph serves inputs of many shapes.

A `Size` stands in for an integer while a function is traced. It has the value of one example, and
whatever Python decides by that value is noted as a guard. The graph is right for all the sizes that
pass its guards.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from jitdnn.codegen.index import Index, constant_part, evaluate, from_terms, symbol, terms_of
from jitdnn.operators.operator import Operator

T = TypeVar("T")
Comparison = Callable[[int, int], bool]


class Symbols:
    """The symbols of one graph, with their example values and the guards on them."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        # Each compares an index with 0, and has what that came to.
        self._guards: dict[tuple[Comparison, Index], bool] = {}

    def new(self, name: str, example: int) -> int:
        self.examples[name] = example
        return self.size(symbol(name))

    def size(self, index: Index) -> int:
        return index if isinstance(index, int) else cast(int, Size(index, self))

    def decide(self, comparison: Comparison, index: Index) -> bool:
        """Compares an index with 0 for the example, and requires the same of all other sizes."""
        outcome = comparison(evaluate(index, self.examples), 0)
        if not isinstance(index, int):
            self._guards[comparison, index] = outcome
        return outcome

    def admit(self, values: Mapping[str, int]) -> bool:
        """Whether these values pass every guard. Each guard may rely on those before it."""
        return all(
            comparison(evaluate(index, values), 0) == outcome
            for (comparison, index), outcome in self._guards.items()
        )


def _arithmetic(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    """A method that stays symbolic beside an integer, and else uses the example's value."""

    def method(self: Size, other: Any) -> Any:
        if getattr(other, "takes_sizes", False):
            return NotImplemented
        is_symbolic = isinstance(other, int) and function in _SYMBOLIC
        if is_symbolic and function in (operator.floordiv, operator.mod):
            is_symbolic = (self if is_reflected else other) > 0
        a, b = (self.index, index_of(other)) if is_symbolic else (int(self), concrete(other))
        if is_reflected:
            a, b = b, a
        if not is_symbolic:
            return function(a, b)
        return self.symbols.size(
            _quotient(a, b) if function is operator.floordiv else function(a, b)
        )

    return method


def _quotient(dividend: Index, divisor: Index) -> Index:
    """Quotients do not nest, however many layers halve an image."""
    if (exact := _exact_quotient(dividend, divisor)) is not None:
        return exact
    if inner := _as_quotient(dividend):
        return inner[0] // (inner[1] * divisor)
    return dividend // divisor


def _as_quotient(index: Index) -> tuple[Index, Index] | None:
    """A dividend and a divisor, if the index is one quotient plus a constant."""
    constant = constant_part(index)
    (atoms, factor), *others = terms_of(index - constant).items()
    if others or factor != 1 or [atom.operation for atom in atoms] != ["quotient"]:
        return None
    dividend, divisor = atoms[0].operands
    return dividend + constant * divisor, divisor


def _spelled(index: Index) -> str:
    """As Python would have it, such as `(n+1)//2`."""
    if pair := _as_quotient(index):
        parts = map(_spelled, pair)
        return "//".join(part if part.isalnum() else f"({part})" for part in parts)
    terms = []
    for atoms, factor in sorted(terms_of(index).items(), reverse=True):
        names = [f"({_spelled(from_terms({(a,): 1}))})" if a.operation else a for a in atoms]
        terms.append("*".join(names if factor == 1 and names else [str(factor), *names]))
    return "+".join(terms).replace("+-", "-")


def _exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """Cancels a product that divides every term, as `reshape(n, -1)` needs."""
    (atoms, factor), *others = terms_of(divisor).items()
    terms = {}
    for monomial, coefficient in terms_of(dividend).items():
        if others or coefficient % factor or Counter(atoms) - Counter(monomial):
            return None
        terms[tuple((Counter(monomial) - Counter(atoms)).elements())] = coefficient // factor
    return from_terms(terms)


def _comparison(function: Comparison) -> Any:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, int):
            return self.symbols.decide(function, self.index - index_of(other))
        if other is None or getattr(other, "takes_sizes", False):
            return NotImplemented
        return function(int(self), other)

    return method


_SYMBOLIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod


class Size:
    """Any use that needs its value, such as `range` or `hash`, ties the graph to that value."""

    __slots__ = ("index", "symbols")

    def __init__(self, index: Index, symbols: Symbols) -> None:
        self.index, self.symbols = index, symbols

    # Code that asks `isinstance(size, int)` must go the way that it does for a real size.
    __class__ = int  # type: ignore[assignment]

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> int:
        return self.symbols.size(-self.index)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self.symbols.decide(operator.ne, self.index)

    def __index__(self) -> int:
        value = evaluate(self.index, self.symbols.examples)
        self.symbols.decide(operator.eq, self.index - value)
        return value

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        return _spelled(self.index)


def is_size(thing: object) -> bool:
    """Whether it is a symbolic size, which to `isinstance` is an `int`."""
    return type(thing) is Size


def index_of(size: Any) -> Index:
    return size.index if type(size) is Size else int(size)


def concrete(value: Any) -> Any:
    """The value of a size, to which the graph is then tied. Anything else is left as it is."""
    return int(value) if type(value) is Size else value


def examples_of(shape: tuple[Any, ...]) -> tuple[int, ...]:
    """With no guard, and so only for choices that cannot make a result wrong."""
    return tuple(evaluate(n.index, n.symbols.examples) if type(n) is Size else n for n in shape)


def is_symbolic(thing: object) -> bool:
    """Whether it is a symbolic size, or a tuple or an operator that holds one."""
    if isinstance(thing, Operator):
        thing = tuple(getattr(thing, field.name) for field in dataclasses.fields(thing))
    return any(map(is_symbolic, thing)) if type(thing) is tuple else type(thing) is Size


def resolved(thing: T, values: Mapping[str, int]) -> T:
    """A size, a tuple or an operator with these values for its symbols; itself if it has none."""
    own: Any = thing
    if type(own) is Size:
        return cast(T, evaluate(own.index, values))
    if type(own) is tuple:
        parts = [resolved(part, values) for part in own]
        return thing if all(map(operator.is_, parts, own)) else cast(T, tuple(parts))
    if isinstance(own, Operator):
        old = tuple(getattr(own, field.name) for field in dataclasses.fields(own))
        new = resolved(old, values)
        return thing if new is old else cast(T, type(own)(*new))
    return thing
