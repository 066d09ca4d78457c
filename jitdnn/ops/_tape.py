"""Under `vjp`, arguments are `Tracked`, and a tape notes how each new value came from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import attrgetter
from typing import Any

import numpy as np

from jitdnn.operators.eager import Array

# From the gradient of each result of a step to that of each of its sources.
Pullback = Callable[..., Sequence[Array | None]]

_NUMBER = attrgetter("number")


class Tape:
    """It knows values only by number, so that it forms no cycle with them."""

    def __init__(self) -> None:
        self._numbers = count()
        self._steps: list[tuple[list[int], list[int], Pullback]] = []

    def track(self, value: Any) -> Tracked:
        return Tracked(value, self, next(self._numbers))

    def record(
        self, sources: Sequence[Tracked], values: Sequence[Array], pullback: Pullback
    ) -> list[Tracked]:
        results, numbers = [], []
        for value in values:
            numbers.append(next(self._numbers))
            results.append(Tracked(value, self, numbers[-1]))
        self._steps.append(([*map(_NUMBER, sources)], numbers, pullback))
        return results

    def pull_back(self, found: dict[int, Array | None]) -> None:
        """From the results' gradients to the arguments'. An op uses each value exactly once."""
        for sources, results, pullback in reversed(self._steps):
            gradients = pullback(*map(found.pop, results))
            for place, number in enumerate(sources):
                assert number not in found, "gradients are not summed over several uses"
                found[number] = gradients[place]


@dataclass(eq=False)
class Tracked:
    """An array whose gradient is wanted. It has the attributes and the views that ops use."""

    # From Python 3.14 on, `slots=True` fails on a property that is not a Python function.
    __slots__ = "number", "tape", "value"

    value: Any
    tape: Tape
    number: int

    shape = property(attrgetter("value.shape"))
    ndim = property(attrgetter("value.ndim"))
    size = property(attrgetter("value.size"))
    dtype = property(attrgetter("value.dtype"))
    flags = property(attrgetter("value.flags"))

    def derived(self, value: Array, pullback: Callable[[Array], Array]) -> Tracked:
        return self.tape.record([self], [value], lambda gradient: [pullback(gradient)])[0]

    def reshape(self, *shape: Any) -> Tracked:
        own = self.shape
        return self.derived(self.value.reshape(*shape), lambda dy: dy.reshape(own))

    def swapaxes(self, a: int, b: int) -> Tracked:
        return self.derived(self.value.swapaxes(a, b), lambda dy: dy.swapaxes(a, b))


def plain(value: Any) -> Any:
    return value.value if type(value) is Tracked else value


def split(array: Any, count: int) -> list[Any]:
    """Equal pieces along the first axis."""
    if count == 1:
        return [array]
    pieces = np.split(plain(array), count)
    if type(array) is not Tracked:
        return pieces
    return array.tape.record([array], pieces, lambda *gradients: [np.concatenate(gradients)])


def concatenate(pieces: Sequence[Any]) -> Any:
    """The inverse of `split`."""
    if len(pieces) == 1:
        return pieces[0]
    whole = np.concatenate([plain(piece) for piece in pieces])
    tracked = [type(piece) is Tracked for piece in pieces]
    if not any(tracked):
        return whole

    def pullback(gradient: Array) -> list[Array]:
        return list(compress(np.split(gradient, len(tracked)), tracked))

    sources = list(compress(pieces, tracked))
    return sources[0].tape.record(sources, [whole], pullback)[0]
