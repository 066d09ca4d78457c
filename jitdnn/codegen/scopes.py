"""A function being written: its open scopes, and the index arithmetic that is hoisted into them.

Each part of an index or an address is computed once, in the outermost scope that has its operands.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from jitdnn.codegen.index import Atom, Index, Monomial, terms_of
from jitdnn.codegen.loop import Loop
from jitdnn.codegen.value import I64, POINTER, Type, Value

Terms = Mapping[Monomial, int]

_OPERATIONS = {
    "quotient": "udiv i64 {}, {}",
    "min": "call i64 @llvm.smin.i64(i64 {}, i64 {})",
    "max": "call i64 @llvm.smax.i64(i64 {}, i64 {})",
}
# What a module must declare for the operations above.
INTRINSICS = "llvm.smin.i64", "llvm.smax.i64"


class Computed(NamedTuple):
    name: str
    depth: int = 0  # of the scope that defines it


@dataclass
class _Scope:
    """The body of a function, loop or branch."""

    lines: list[str] = field(default_factory=list)
    # The keys of what is known only while it is open.
    keys: list[Hashable] = field(default_factory=list)


class Function:
    """Any symbol that it uses but does not bind becomes a parameter, which `parameter` makes."""

    def __init__(
        self, name: str, fresh: Callable[[str], str], parameter: Callable[[str, Type], Value]
    ) -> None:
        self.name, self._fresh, self._parameter = name, fresh, parameter
        self.parameters: dict[str, Value] = {}
        self.result: Value | None = None
        self._scopes = [_Scope()]
        # Those of the function's own scope, and of the innermost one that is open.
        self.body = self.lines = self._scopes[0].lines
        self._known: dict[Hashable, Computed] = {}
        # The open loops by the names of their counters, each with the depth of its scope.
        self._counters: dict[str, tuple[Loop, int]] = {}

    @contextmanager
    def scope(self) -> Iterator[list[str]]:
        """Gives the lines of a new scope, which the caller puts in their place once it ends."""
        scope, outer_lines = _Scope(), self.lines
        self._scopes.append(scope)
        self.lines = scope.lines
        yield scope.lines
        self.lines = outer_lines
        for key in self._scopes.pop().keys:
            self._known.pop(key, None)

    @contextmanager
    def loop_scope(self, counter: str, loop: Loop) -> Iterator[list[str]]:
        self._counters[counter] = loop, len(self._scopes)
        with self.scope() as lines:
            yield lines
        del self._counters[counter]

    def bind(self, name: str, value: Value) -> None:
        self._remember(("symbol", name), Computed(value.name, len(self._scopes) - 1))

    def symbol(self, name: str, type: Type) -> Computed:
        if name in self._counters:
            loop, depth = self._counters[name]
            return Computed(loop.counter(), depth)
        if bound := self._known.get(("symbol", name)):
            return bound
        if name not in self.parameters:
            self.parameters[name] = self._parameter(name, type)
        return Computed(self.parameters[name].name)

    def index(self, index: Index) -> Computed:
        if isinstance(index, int):
            return Computed(str(int(index)))
        return self._known.get(index) or self._remember(index, self._sum(terms_of(index)))

    def is_positive(self, index: Index) -> Computed:
        """As an `i1`."""
        [(monomial, factor), *others] = terms_of(index).items()
        if not others and factor > 0 and [atom.operation for atom in monomial] == ["less"]:
            return self._less(*monomial[0].operands)
        return self._less(0, index)

    def pointer(self, base: str, offset: Terms) -> Computed:
        """The pointer of this name plus an offset in bytes, which has no constant term."""
        key = base, frozenset(offset.items())
        return self._known.get(key) or self._remember(key, self._new_pointer(base, offset))

    def _new_pointer(self, base: str, offset: Terms) -> Computed:
        """Terms that are proportional to a loop's counter make the pointer move with that loop."""
        pointer = self.symbol(base, POINTER)
        strides: dict[int, dict[Monomial, int]] = defaultdict(dict)
        rest: dict[int, dict[Monomial, int]] = defaultdict(dict)
        for monomial, factor in sorted(offset.items()):
            *others, innermost = sorted(monomial, key=self._depth)
            depth, outside = self._depth(innermost), max(map(self._depth, others), default=0)
            if innermost in self._counters and depth > max(outside, pointer.depth):
                strides[depth][tuple(others)] = factor
            else:
                rest[depth][monomial] = factor
        loops = {depth: loop for loop, depth in self._counters.values()}
        for depth in sorted(strides.keys() | rest.keys()):
            if depth in strides:
                stride, name = self._sum(strides[depth]), "%" + self._fresh(base)
                pointer = Computed(loops[depth].pointer(pointer.name, stride.name, name), depth)
            if depth in rest:
                distance = self._sum(rest[depth])
                pointer = self._compute("getelementptr i8, ptr {}, i64 {}", pointer, distance, base)
        return pointer

    def _sum(self, terms: Terms) -> Computed:
        """Adds the terms of outer scopes first, so that partial sums are hoisted.

        Those with the same factor, such as a block's start and stop, share one multiplication.
        """
        groups: dict[tuple[int, int], list[tuple[bool, Computed]]] = defaultdict(list)
        for monomial, factor in sorted(terms.items()):
            if monomial:
                product = self._product(monomial)
                groups[product.depth, abs(factor)].append((factor < 0, product))
        parts = []
        for (_, factor), products in sorted(groups.items()):
            is_negative, part = self._signed_sum(sorted(products))
            if factor != 1:
                part = self._compute("mul i64 {}, {}", part, Computed(str(factor)))
            parts.append((is_negative, part))
        if constant := int(terms.get((), 0)):
            parts.append((False, Computed(str(constant))))
        is_negative, total = self._signed_sum(parts)
        return self._compute("sub i64 {}, {}", Computed("0"), total) if is_negative else total

    def _signed_sum(self, parts: list[tuple[bool, Computed]]) -> tuple[bool, Computed]:
        """Each part, and the result, is whether it is negated and its magnitude."""
        (is_negative, total), *rest = parts
        for subtracts, part in rest:
            if subtracts == is_negative:
                total = self._compute("add i64 {}, {}", total, part)
            elif subtracts:
                total = self._compute("sub i64 {}, {}", total, part)
            else:
                is_negative, total = False, self._compute("sub i64 {}, {}", part, total)
        return is_negative, total

    def _product(self, monomial: Monomial) -> Computed:
        total, *rest = sorted(map(self._atom, monomial), key=lambda atom: atom.depth)
        for atom in rest:
            total = self._compute("mul i64 {}, {}", total, atom)
        return total

    def _atom(self, atom: Atom) -> Computed:
        if not atom.operation:
            return self.symbol(atom, I64)
        if known := self._known.get(("atom", atom)):
            return known
        if atom.operation == "less":
            less = self._less(*atom.operands)
            result = self._compute("zext i1 {} to i64", less, less)
        else:
            a, b = map(self.index, atom.operands)
            result = self._compute(_OPERATIONS[atom.operation], a, b)
        return self._remember(("atom", atom), result)

    def _less(self, a: Index, b: Index) -> Computed:
        return self._compute("icmp slt i64 {}, {}", self.index(a), self.index(b))

    def _depth(self, atom: Atom) -> int:
        """A counter that is only asked this does not count as used."""
        return self._counters[atom][1] if atom in self._counters else self._atom(atom).depth

    def _compute(self, template: str, a: Computed, b: Computed, hint: str = "i") -> Computed:
        instruction = template.format(a.name, b.name)
        if known := self._known.get(instruction):
            return known
        result = Computed("%" + self._fresh(hint), max(a.depth, b.depth))
        self._scopes[result.depth].lines.append(f"  {result.name} = {instruction}")
        return self._remember(instruction, result)

    def _remember(self, key: Hashable, value: Computed) -> Computed:
        self._known[key] = value
        self._scopes[value.depth].keys.append(key)
        return value
