"""Rows that memory breaks into short runs, as it does a group norm's with channels last.

Vectors along such a run would be mostly empty. So each column is first reduced by itself, with
vectors that cross from run to run, and the few results of each row are then pooled.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from jitdnn.codegen.index import Index, product
from jitdnn.codegen.view import View
from jitdnn.core import traced_reductions as along
from jitdnn.core.tracing import Formula, Reduce, Traced, apply
from jitdnn.kernels.rows.step import MOMENTS

# Longer runs than this fill their vectors, and fewer runs than this leave too much to pool.
LONGEST_RUN, _FEWEST_RUNS = 63, 16


def short_run(guide: View, over: frozenset[str], value: Callable[[Index], int]) -> tuple[str, ...]:
    """The innermost axes, if a row over these axes is many short runs along them."""
    inward = guide.by_stride()
    run = tuple(takewhile(over.__contains__, reversed(inward)))
    length = value(product(guide[axis].size for axis in run))
    count = value(product(guide[axis].size for axis in over.intersection(inward).difference(run)))
    return run if length <= LONGEST_RUN and count >= _FEWEST_RUNS else ()


def in_stages(formula: Formula, run_of: Callable[[frozenset[str]], Sequence[str]]) -> Formula:
    """The same formula, with two reductions for each one whose axes have a short run."""

    def function(*inputs: Traced) -> list[Traced]:
        values: list[Traced] = []
        for operation, *operands in formula.steps:
            if operation == "input":
                values.append(inputs[operands[0]])
            elif operation == "constant":
                values.append(Traced(operation, *operands))
            elif _may_be_staged(operation, operands) and (run := run_of(operation.axes)):
                values.append(_staged(operation, values[operands[0]], frozenset(run)))
            else:
                values.append(Traced(operation, *(values[each] for each in operands)))
        return [values[number] for number in formula.results]

    arity = max((step[1] + 1 for step in formula.steps if step[0] == "input"), default=0)
    return Formula.of_several(function, arity)


def _may_be_staged(operation: object, operands: Sequence[int]) -> bool:
    """A count takes no pass, and a rare reduction, which has a condition too, seldom does."""
    return isinstance(operation, Reduce) and len(operands) == 1


def _staged(whole: Reduce, x: Traced, run: frozenset[str]) -> Traced:
    across = whole.axes - run
    if whole.kind not in MOMENTS:
        return apply(Reduce(whole.kind, run), apply(Reduce(whole.kind, across), x))
    means, variances = along.moments(x, across)
    mean, variance_of_means = along.moments(means, run)
    return mean if whole.kind == "mean" else variance_of_means + along.mean(variances, run)
