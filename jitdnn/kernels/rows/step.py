"""The step that runs a formula whose sums and maxima all lie along the same axes.

A row is the elements that share those sums. Each sum or maximum is a pass over the row, and sums
that do not depend on each other share a pass. A last pass stores the results.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from operator import mul
from typing import Any

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import function_of, is_elementary
from jitdnn.codegen.functions import larger, maximum, smaller
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.reduction import Elements, Group, Position, Reduction, Term
from jitdnn.codegen.value import Value
from jitdnn.core.tracing import LEAVES, Formula, Reduce

MOMENTS = "mean", "variance"
# What combines two elements, and the number that changes none.
_FOLDS = {"maximum": (larger, -inf), "minimum": (smaller, inf), "product": (mul, 1)}


@dataclass(frozen=True)
class Rows:
    """`inputs`, `results` and `operands` name tensors of the reduction.

    The operands are those of the epilogue, which applies to the first result. A result that is one
    of the reduction's tallies is added to.
    """

    formula: Formula
    reduction: Reduction
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    then: Epilogue = field(default_factory=Epilogue)
    operands: tuple[str, ...] = ()

    def emit(self, k: KernelBuilder) -> None:
        for group in self.reduction.groups(k, "rows"):
            _Row(k, self, group).emit()

    def describe(self, sizes: Mapping[str, int]) -> str:
        kinds = [step[0].kind for step in self.formula.steps if isinstance(step[0], Reduce)]
        buffers = (self.reduction.tensors[name].buffer.name for name in self.results)
        names = ", ".join(dict.fromkeys(buffers))
        if not kinds:
            return f"Compute {names}, element by element."
        return f"Compute {names} from the {', '.join(dict.fromkeys(kinds))} {self.reduction}."


class _Row:
    """Writes the code for one row. Values go by the number of their step in the formula."""

    def __init__(self, k: KernelBuilder, step: Rows, group: Group) -> None:
        self._k, self._step, self._group = k, step, group
        self._steps = step.formula.steps
        # The values that are the same all along the row.
        self._uniform: dict[int, Value] = {}
        # An element that one pass leaves in the first result, so that the last need not repeat it.
        self._kept: int | None = None
        has_length = any(axis in step.reduction.guide.axes for axis in step.reduction.over)
        results = dict(zip(step.results, step.formula.results, strict=True))
        # The results with an element for each position, until a pass stores them.
        self._unstored = {
            name: number for name, number in results.items() if self._varies(name) or not has_length
        }
        self._totals = {name: results[name] for name in results if name not in self._unstored}

    def emit(self) -> None:
        self._compute_uniform_values()
        while ready := self._ready_reductions():
            self._reduce(ready)
            self._compute_uniform_values()
        for name, number in self._totals.items():
            self._group[name] = self._finished(name, self._uniform[number], self._group.__getitem__)
        if self._unstored:
            for at in self._group.positions():
                self._store(at, self._elements(at, self._unstored.values()))

    def _store(self, at: Position, values: Sequence[Value]) -> None:
        for name, value in zip(self._unstored, values, strict=True):
            is_tally = name in self._step.reduction.tallies
            at.store(name, at(name) + value if is_tally else self._finished(name, value, at))

    def _finished(self, name: str, value: Value, load: Elements) -> Value:
        step = self._step
        if name == step.results[0] and (finish := step.then.function):
            return finish(value, *map(load, step.operands))
        return value

    def _compute_uniform_values(self) -> None:
        """All that the passes so far have made possible."""
        uniform, group = self._uniform, self._group
        for number, (operation, *operands) in enumerate(self._steps):
            if number in uniform:
                continue
            if operation == "constant":
                uniform[number] = group.constant(float.fromhex(operands[0]))
            elif operation == "input":
                if not self._varies(name := self._step.inputs[operands[0]]):
                    uniform[number] = group[name]
            elif isinstance(operation, Reduce):
                if operation.kind == "count":
                    uniform[number] = group.count
            elif all(operand in uniform for operand in operands):
                uniform[number] = function_of(operation)(*(uniform[each] for each in operands))

    def _ready_reductions(self) -> list[int]:
        """Those that the next pass finds: some sums, a maximum, or a mean and a variance."""
        waiting = self._waiting_reductions()
        ready = [n for n in waiting if waiting.isdisjoint(self._sources(self._steps[n][1:]))]
        # Sums wait for the others, since more of them may then share a pass.
        others = [number for number in ready if self._steps[number][0].kind != "sum"]
        if not others:
            return sorted(ready)
        first, *operands = self._steps[min(others)]
        kinds = MOMENTS if first.kind in MOMENTS else (first.kind,)
        alike = (n for n in ready if list(self._steps[n][1:]) == operands)
        return sorted(n for n in alike if self._steps[n][0].kind in kinds)

    def _waiting_reductions(self) -> set[int]:
        reductions = {n for n, step in enumerate(self._steps) if isinstance(step[0], Reduce)}
        return reductions - self._uniform.keys()

    def _reduce(self, numbers: Sequence[int]) -> None:
        first, element, *only_if = self._steps[numbers[0]]
        if first.kind == "sum":
            found = self._sums(numbers)
        elif first.kind == "max":
            found = [self._group.maximum(lambda at: self._elements(at, [element])[0])]
        elif first.kind in _FOLDS:
            fold = _FOLDS[first.kind]
            found = [self._group.fold(lambda at: self._elements(at, [element])[0], *fold)]
        else:
            mean, variance = (
                self._rare_moments(element, *only_if) if only_if else self._moments(element)
            )
            found = [mean if self._steps[n][0].kind == "mean" else variance for n in numbers]
        self._uniform.update(zip(numbers, found, strict=True))

    def _sums(self, numbers: Sequence[int]) -> list[Value]:
        terms = [self._steps[number][1] for number in numbers]
        is_last = self._waiting_reductions() == {*numbers}
        # Results that need none of the sums take no pass of their own.
        stores = is_last and {*numbers}.isdisjoint(self._sources(self._unstored.values()))
        kept = self._worth_keeping(terms) if is_last and not stores else None

        def elements(at: Position) -> list[Value]:
            others = self._unstored.values() if stores else [] if kept is None else [kept]
            values = self._elements(at, [*terms, *others])
            if stores:
                self._store(at, values[len(terms) :])
            elif kept is not None:
                at.store(self._step.results[0], values[-1])
            return values[: len(terms)]

        sums = self._group.sums(elements, len(terms))
        self._kept = kept
        if stores:
            self._unstored = {}
        return sums

    def _moments(self, element: int) -> list[Value]:
        """Two passes, since the mean square less the squared mean would cancel."""
        group = self._group
        # The second pass has more arithmetic, behind which the next row can arrive.
        with group.without_prefetches():
            rough_mean = group.sum(lambda at: self._elements(at, [element])[0]) / group.count

        def terms(at: Position) -> list[Term]:
            gap = self._elements(at, [element])[0] - rough_mean
            return [gap, (gap, gap)]

        error, mean_square = (total / group.count for total in group.sums(terms, 2))
        return [rough_mean + error, maximum(mean_square - error * error, 0)]

    def _rare_moments(self, element: int, only_if: int) -> list[Value]:
        results = [self._k.variable(self._group.constant(0)) for _ in range(2)]
        with self._group.rarely(self._uniform[only_if]):
            for result, value in zip(results, self._moments(element), strict=True):
                result.set(value)
        return [self._group.statistic(result.get()) for result in results]

    def _worth_keeping(self, terms: Sequence[int]) -> int | None:
        """An exponential or the like that both the last sums and the results need."""
        step, tensors = self._step, self._step.reduction.tensors
        space = tensors[step.results[0]]
        if not self._varies(step.results[0]) or space.dtype is not step.reduction.dtype:
            return None
        if step.then.reads(space):
            return None
        reductions = self._waiting_reductions()
        shared = {*self._sources(terms)} & {*self._sources(step.formula.results, reductions)}
        for number in sorted(shared):
            if is_elementary(self._steps[number][0]):
                # The result may be an input too, which keeping the value would overwrite.
                later = self._sources(step.formula.results, {number, *reductions})
                read = [self._steps[n][1] for n in later if self._steps[n][0] == "input"]
                if all(tensors[step.inputs[each]].sizes != space.sizes for each in read):
                    return number
        return None

    def _elements(self, at: Position, numbers: Iterable[int]) -> list[Value]:
        """The values of these steps at one position of a pass."""
        numbers, values = list(numbers), dict(self._uniform)
        if self._kept is not None:
            values[self._kept] = at(self._step.results[0])
        for number in self._sources(numbers, values):
            operation, *operands = self._steps[number]
            if operation == "input":
                values[number] = at(self._step.inputs[operands[0]])
            else:
                values[number] = function_of(operation)(*(values[each] for each in operands))
        return [values[number] for number in numbers]

    def _sources(self, numbers: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        return steps_behind(self._steps, numbers, {*self._uniform, *known})

    def _varies(self, name: str) -> bool:
        """Whether the tensor has different elements along the row."""
        reduction = self._step.reduction
        return any(axis in reduction.tensors[name].axes for axis in reduction.over)


def steps_behind(steps: Sequence[Sequence[Any]], last: Iterable[int], known: set[int]) -> list[int]:
    """The numbers of the steps to run for those in `last`, in order, if some are known already."""
    needed = set(last) - known
    for number in range(max(needed, default=-1), -1, -1):
        if number in needed and steps[number][0] not in LEAVES:
            needed |= {*steps[number][1:]} - known
    return sorted(needed)
