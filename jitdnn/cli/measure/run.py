"""Check and time one problem on every side."""

import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np

import jitdnn
from jitdnn.cli.errors import PeerError
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.measure.results import Outcome, Ratio, Result
from jitdnn.cli.measure.timing import alternate, foreign_seconds
from jitdnn.cli.measure.yardsticks import copies, without_post_ops
from jitdnn.cli.peers.peer import Peer, Side
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.core.data_types import as_data_type
from jitdnn.reference.compare import relative_error
from jitdnn.runtime.peak import fma_loop


def measure(
    problem: Problem, threads: Sequence[int], peers: Sequence[Peer], seconds: float, check: bool
) -> Iterator[Result]:
    """One result for each thread count."""
    jitdnn.set_num_threads(threads[0])
    primitive, creation = create(problem)  # First, to refuse a bad problem before allocating.
    inputs = random_inputs(problem)
    expected = problem.reference(inputs) if check else None
    for count in threads:
        jitdnn.set_num_threads(count)
        if count != threads[0]:
            primitive, creation = create(problem)
        result = Result(problem, count, creation)
        sides = [own_side(problem, primitive, inputs)]
        for peer in peers:
            peer.set_threads(count)
            try:
                sides += peer.sides(problem, inputs)
            except PeerError as error:
                result.skipped[peer.name] = str(error)

        outcomes = {side: Outcome(side.implementation) for side in sides}
        if expected is not None:
            for side, outcome in outcomes.items():
                outcome.error = worst_error(side.outputs(), expected)
                outcome.passed = outcome.error <= problem.tolerance
        if seconds and all(outcome.passed is not False for outcome in outcomes.values()):
            _time(result, outcomes, inputs, seconds)
        # A library is shown by its fastest side, unless another one is wrong.
        for library in dict.fromkeys(side.library for side in sides):
            own = (outcome for side, outcome in outcomes.items() if side.library == library)
            result.outcomes[library] = min(own, key=_precedence)
        yield result


def random_inputs(problem: Problem) -> Arrays:
    rng = np.random.default_rng(0)
    # A backward pass may not read all that its forward pass does.
    readers = {
        name: each for each in (problem.forward_pass, problem) if each for name in each.inputs
    }
    return {
        name: reader.inputs[name].array(reader.random_values(name, rng))
        for name, reader in readers.items()
    }


def worst_error(actual: Arrays, expected: Arrays) -> float:
    return max(relative_error(actual[name], values) for name, values in expected.items())


def _precedence(outcome: Outcome) -> tuple[bool, float]:
    return outcome.passed is not False, outcome.ratio.median if outcome.ratio else 0


def _time(result: Result, outcomes: dict[Side, Outcome], inputs: Arrays, seconds: float) -> None:
    """Fill in what timing finds. The first side is jitdnn's."""
    problem = result.problem
    calls = [side.call for side in outcomes]
    if problem.post_ops:
        calls.append(without_post_ops(problem, inputs))
    if problem.flops:
        peak_call, peak_flops = fma_loop(as_data_type(problem.settings.dtype))
        calls.append(peak_call)
    else:
        calls += copies(problem.nbytes)

    foreign, start = foreign_seconds(), time.perf_counter()
    rounds = alternate(calls, seconds)
    result.interference = max(0.0, foreign_seconds() - foreign) / (time.perf_counter() - start)

    ours, yardsticks = rounds[0], rounds[len(outcomes) :]
    if problem.post_ops:
        result.fusion = Ratio.of(ours, yardsticks.pop(0))
    if problem.flops:
        result.peak_share = Ratio.of(yardsticks[0], ours).median * problem.flops / peak_flops
    else:
        result.copy_seconds = min(map(statistics.median, yardsticks))
    for outcome, times in zip(outcomes.values(), rounds, strict=False):
        outcome.seconds = statistics.median(times)
        outcome.ratio = None if times is ours else Ratio.of(times, ours)
