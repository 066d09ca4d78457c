"""The values of a formula while it is cut into steps: which are stored, and what the rest need."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jitdnn.codegen.formula import is_elementary
from jitdnn.codegen.index import Index, product
from jitdnn.codegen.view import View, scalar
from jitdnn.core.tracing import Formula, Reduce, Traced, apply
from jitdnn.kernels.rows.step import steps_behind

Axes = frozenset[str]


class Result(NamedTuple):
    number: int
    view: View


class Values:
    """Each goes by the number of its step in the formula."""

    def __init__(
        self,
        formula: Formula,
        inputs: Sequence[View],
        sizes: Mapping[str, Index],
        rounds_products: bool,
    ) -> None:
        self._rounds_products = rounds_products
        self.steps: list[tuple[Any, ...]] = []
        # The axes along which each value varies.
        self.axes: list[Axes] = []
        # The values that are in memory by now: the inputs, and what earlier steps have stored.
        self.stored: dict[int, View] = {}
        for operation, *operands in formula.steps:
            if operation == "input":
                self.stored[len(self.steps)] = inputs[operands[0]]
            elif isinstance(operation, Reduce):
                operation = operation._replace(axes=operation.axes.intersection(sizes))
                length = product(sizes[axis] for axis in operation.axes)
                if operation.kind == "count" or length == 0:
                    self.stored[len(self.steps)] = scalar(length)
            self.append(operation, *operands)

    def append(self, operation: Any, *operands: Any) -> int:
        number = len(self.steps)
        if number in self.stored:
            axes = Axes(self.stored[number].axes)
        elif operation == "constant":
            axes = Axes()
        else:
            axes = Axes().union(*(self.axes[operand] for operand in operands))
            axes -= operation.axes if isinstance(operation, Reduce) else Axes()
        self.steps.append((operation, *operands))
        self.axes.append(axes)
        return number

    def pending(self, numbers: Collection[int]) -> list[int]:
        """The steps that are still to run for these."""
        return steps_behind(self.steps, numbers, {*self.stored})

    def reductions(self, numbers: Collection[int], over: Axes | None) -> list[int]:
        pending = [n for n in self.pending(numbers) if isinstance(self.steps[n][0], Reduce)]
        return [number for number in pending if self.steps[number][0].axes == over]

    def rows_of(self, result: Result) -> Axes | None:
        """The axes of the last reduction that a result waits for, if there is one.

        A rare reduction counts only for a result that is uniform along its axes. For any other,
        it is hoisted, so that the usual case stays a plain elementwise loop. So is a reduction
        that the result would repeat along an axis which its terms lack.
        """
        repeated = {
            number
            for number in self.pending([result.number])
            if isinstance(self.steps[number][0], Reduce)
            and self.axes[self.steps[number][1]] < {*result.view.axes}
        }
        for number in reversed(
            steps_behind(self.steps, [result.number], {*self.stored, *repeated})
        ):
            operation = self.steps[number][0]
            if not isinstance(operation, Reduce):
                continue
            if not self.is_rare(number) or operation.axes.isdisjoint(result.view.axes):
                return operation.axes
        return None

    def is_pending_sum(self, number: int) -> bool:
        operation = self.steps[number][0]
        is_sum = isinstance(operation, Reduce) and operation.kind == "sum"
        return is_sum and number not in self.stored

    def is_rare(self, number: int) -> bool:
        """Whether it is a reduction with the condition `only_if` beside its element."""
        operation, *operands = self.steps[number]
        return isinstance(operation, Reduce) and len(operands) == 2

    def work_behind(self, numbers: Sequence[int]) -> dict[int, tuple[set[int], bool]]:
        """For each pending step, the reductions that it waits for and whether it is costly."""
        behind: dict[int, tuple[set[int], bool]] = {}
        for number in self.pending(numbers):
            operation, *operands = self.steps[number]
            reductions = {number} if isinstance(operation, Reduce) else set()
            is_costly = operation == "divide" or is_elementary(operation)
            for operand in behind.keys() & operands:
                reductions |= behind[operand][0]
                is_costly |= behind[operand][1]
            behind[number] = reductions, is_costly
        return behind

    def as_function(
        self, numbers: Sequence[int]
    ) -> tuple[Callable[..., list[Traced]], dict[str, View]]:
        """These values as a function of those in memory, and the views of its arguments."""
        pending = self.pending(numbers)
        computed = [number for number in pending if self.steps[number][0] != "constant"]
        uses = Counter([*numbers, *(each for n in computed for each in self.steps[n][1:])])
        loaded = sorted(number for number in uses if number in self.stored)
        products = {n for n in computed if self.steps[n][0] == "multiply" and uses[n] == 1}
        if self._rounds_products:
            products.clear()

        def function(*arguments: Traced) -> list[Traced]:
            values = dict(zip(loaded, arguments, strict=True))
            for number in pending:
                operation, *operands = self.steps[number]
                if operation == "constant":
                    values[number] = Traced(operation, *operands)
                elif operation in ("add", "subtract") and products.intersection(operands):
                    values[number] = self._multiply_add(number, products, values)
                else:
                    values[number] = apply(operation, *(values[each] for each in operands))
            return [values[number] for number in numbers]

        return function, {f"input{number}": self.stored[number] for number in loaded}

    def _multiply_add(
        self, number: int, products: set[int], values: Mapping[int, Traced]
    ) -> Traced:
        """A sum or difference, fused with a product that nothing else uses."""
        operation, left, right = self.steps[number]
        term, other = (left, right) if left in products else (right, left)
        a, b = (values[each] for each in self.steps[term][1:])
        if operation == "add":
            return apply("multiply_add", a, b, values[other])
        if term == left:
            return apply("multiply_add", a, b, -values[other])
        return apply("multiply_add", a, -b, values[other])
