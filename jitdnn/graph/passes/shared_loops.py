"""Lets formulas that go over the same elements share one kernel, which has several results.

So an optimiser's update reads each tensor once, and a value that must be stored is used while it is
still in a register. This runs after `epilogues.py`, since an epilogue has only one result.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import replace
from typing import cast

from jitdnn.core.tracing import Reduce
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.fusion import Group, sizes_of
from jitdnn.operators.compute import Compute
from jitdnn.operators.layouts import any_axes

_MOST_RESULTS = 6


def share_loops(graph: Graph) -> Graph:
    order = _Order(graph)
    for place, equation in enumerate(graph.equations):
        if isinstance(equation.operator, Compute):
            for earlier in order.neighbours(place):
                if earlier < place:
                    place = order.join(earlier, place)
    return replace(graph, equations=tuple(order.equations[n] for n in sorted(order.equations)))


class _Order:
    """Equations by their places. Two that are joined take the place of one of them."""

    def __init__(self, graph: Graph) -> None:
        self.equations: dict[int, Equation] = {}
        self._writer: dict[Value, int] = {}
        # In rising order, since a weight in an unrolled loop has thousands.
        self._readers: dict[Value, list[int]] = defaultdict(list)
        for place, equation in enumerate(graph.equations):
            self._put(place, equation)
        for value in graph.needed:
            self._readers[value].append(len(graph.equations))

    def neighbours(self, place: int) -> list[int]:
        """From the latest, the formulas that write what this one reads, or last read the same."""
        inputs, found = self.equations[place].inputs.values(), set()
        for value in inputs:
            found.add(self._writer.get(value, -1))
            if sizes_of(value) and sizes_of(value) == sizes_of(*inputs):
                before = bisect_left(self._readers[value], place)
                found.add(self._readers[value][before - 1] if before else -1)
        formulas = (n for n in found if n >= 0 and isinstance(self.equations[n].operator, Compute))
        return sorted(formulas, reverse=True)

    def join(self, earlier: int, later: int) -> int:
        """Joins the two if it can, and gives the place that the later one then has."""
        first, second = self.equations[earlier], self.equations[later]
        if all(n >= later for value in first.results.values() for n in self._readers[value][:1]):
            place = later
        elif all(self._writer.get(value, -1) <= earlier for value in second.inputs.values()):
            place = earlier
        else:
            return later
        values = *second.results.values(), *first.results.values()
        results = [value for value in values if any(n != later for n in self._readers[value])]
        group = Group()
        group.add(second)
        if len(results) > _MOST_RESULTS or not _have_one_loop(first, second, results):
            return later
        if not group.takes(first):
            return later
        group.add(first)
        for old in earlier, later:
            for value in set(self.equations.pop(old).inputs.values()):
                del self._readers[value][bisect_left(self._readers[value], old)]
        self._put(place, group.fused(results))
        return place

    def _put(self, place: int, equation: Equation) -> None:
        self.equations[place] = equation
        self._writer.update(dict.fromkeys(equation.results.values(), place))
        for value in set(equation.inputs.values()):
            insort(self._readers[value], place)


def _have_one_loop(first: Equation, second: Equation, results: list[Value]) -> bool:
    """Whether each result has all the elements, or one for each row that the two reduce.

    Only rows that lie along the last axis are likely to stay in the cache from pass to pass.
    """
    whole = sizes_of(*first.inputs.values(), *second.inputs.values())
    steps = (
        step for each in (first, second) for step in cast(Compute, each.operator).formula.steps
    )
    reduced = {step[0].axes for step in steps if isinstance(step[0], Reduce)}
    if not reduced:
        return all(sizes_of(value) == whole for value in results)
    names, axes = any_axes(len(first.result.shape)), reduced.pop()
    rows = {axis: size for axis, size in whole.items() if names[axis] not in axes}
    if reduced or not rows or max(whole) in rows:
        return False
    return all(sizes_of(value) in (whole, rows) for value in results)
