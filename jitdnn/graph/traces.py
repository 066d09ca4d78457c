"""Decides when a function is traced again, and which of its arguments' sizes are symbols then."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from jitdnn.core.layout import Ints
from jitdnn.graph.sizes import Symbols

T = TypeVar("T")

_MOST_TRACES = 64
_LETTERS = "nmpqrstu"
# Not every exception: a signal handler's, such as a timeout, would not come again.
_ERRORS_OF_A_SYMBOL = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)

# A size may be a symbol's name.
_Shapes = list[list[int | str]]


class _Served(NamedTuple):
    """The shapes that one trace is right for."""

    shapes: _Shapes
    symbols: Symbols

    def sizes_for(self, shapes: Sequence[Ints]) -> dict[str, int] | None:
        sizes: dict[str, int] = {}
        for own_shape, shape in zip(self.shapes, shapes, strict=True):
            for own, size in zip(own_shape, shape, strict=True):
                if size != (sizes.setdefault(own, size) if isinstance(own, str) else own):
                    return None
        return sizes if all(n > 1 for n in sizes.values()) and self.symbols.admit(sizes) else None


class Traces(Generic[T]):
    """What a function's traces came to, for arguments that differ only in their sizes."""

    def __init__(self, varying: Iterable[tuple[int, int]] = ()) -> None:
        # Each argument and axis whose size is known to change.
        self._varying = set(varying)
        self._first: Sequence[Ints] = ()
        self._traces: list[tuple[_Served, T]] = []

    def find(
        self, shapes: Sequence[Ints], trace: Callable[[list[Ints]], T]
    ) -> tuple[T, dict[str, int]]:
        """A result of `trace` that serves these shapes, and the value of each of its symbols."""
        for served, result in self._traces:
            if (sizes := served.sizes_for(shapes)) is not None:
                return result, sizes
        known: _Shapes = [list(shape) for shape in shapes]
        if (named := self._named(shapes)) != known:
            # Whatever fails on a symbolic size either works on a number, or fails again.
            with suppress(*_ERRORS_OF_A_SYMBOL):
                return self._add(named, shapes, trace)
        return self._add(known, shapes, trace)

    def _named(self, shapes: Sequence[Ints]) -> _Shapes:
        """Sizes that have changed become symbols, and equal ones the same. 0 and 1 never do."""
        self._first = self._first or shapes
        names: dict[int, str] = {}
        named: _Shapes = [list(shape) for shape in shapes]
        for number, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                if size != self._first[number][axis]:
                    self._varying.add((number, axis))
                if (number, axis) in self._varying and size > 1:
                    name = _LETTERS[len(names)] if len(names) < len(_LETTERS) else f"n{len(names)}"
                    named[number][axis] = names.setdefault(size, name)
        return named

    def _add(
        self, named: _Shapes, shapes: Sequence[Ints], trace: Callable[[list[Ints]], T]
    ) -> tuple[T, dict[str, int]]:
        symbols = Symbols()

        def size(own: int | str, example: int) -> int:
            return symbols.new(own, example) if isinstance(own, str) else example

        result = trace([tuple(map(size, *pair)) for pair in zip(named, shapes, strict=True)])
        self._traces = [(_Served(named, symbols), result), *self._traces][:_MOST_TRACES]
        return result, symbols.examples
