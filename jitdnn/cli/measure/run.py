"""Check and time one problem on every side."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jitdnn
from jitdnn.cli.errors import PeerError
from jitdnn.cli.measure.check import judge, random_inputs
from jitdnn.cli.measure.interference import Interference
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.measure.results import Outcome, Result
from jitdnn.cli.measure.yardsticks import copies, without_post_ops
from jitdnn.cli.peers.peer import Peer, Side
from jitdnn.cli.problems.notation import wide_type
from jitdnn.cli.problems.plans import PlanRequest
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.core.data_types import as_data_type
from jitdnn.core.system import memory_bytes
from jitdnn.runtime.peak import fma_loop
from jitdnn.tuning.timing import Ratio, alternate, turn_of


@dataclass(frozen=True)
class Benchmark:
    """What `bench` does with each problem."""

    threads: Sequence[int]
    plans: Sequence[PlanRequest]
    """The first is jitdnn's own. The others are timed like peers."""
    peers: Sequence[Peer]
    seconds: float
    check: bool

    def measure(self, problem: Problem) -> Iterator[Result]:
        """One result for each thread count."""
        self._require_runnable(problem)
        inputs, expected = None, None
        for count in self.threads:
            jitdnn.set_num_threads(count)
            primitive, creation = create(problem, self.plans[0])
            others = {side_name(plan): create(problem, plan)[0] for plan in self.plans[1:]}
            if inputs is None:  # Only now, so that a bad problem is refused before any allocation.
                inputs = random_inputs(problem)
                expected = problem.reference(inputs) if self.check else None
            result = Result(problem, count, creation)
            sides = [own_side(problem, primitive, inputs)]
            for name, other in others.items():
                sides.append(replace(own_side(problem, other, inputs), library=name))
            for peer in self.peers:
                try:
                    sides += peer.sides(problem, inputs, count)
                except PeerError as error:
                    result.skipped[peer.name] = str(error)

            outcomes = {side: _check(problem, side, expected) for side in sides}
            if self.seconds and all(outcome.passed is not False for outcome in outcomes.values()):
                _time(result, outcomes, inputs, self.plans[0], self.seconds)
            # A library is shown by its fastest side, unless another one is wrong.
            for side, outcome in outcomes.items():
                shown = result.outcomes.get(side.library, outcome)
                result.outcomes[side.library] = min(shown, outcome, key=_precedence)
            yield result

    def _require_runnable(self, problem: Problem) -> None:
        """Running out of memory would end the whole batch."""
        if problem.skip_reason:
            raise jitdnn.UnimplementedError(problem.skip_reason)
        needed = problem.nbytes
        if self.check:  # The reference holds every tensor again, in float64.
            needed += 8 * sum(math.prod(tensor.dims) for tensor in problem.tensors.values())
        if (limit := memory_bytes()) and needed > limit:
            raise jitdnn.UnimplementedError(
                f"it needs more than this machine's {limit / 2**30:.0f} GB of memory"
            )


def side_name(plan: PlanRequest) -> str:
    return f"jitdnn:{plan}"


def _check(problem: Problem, side: Side, expected: Arrays | None) -> Outcome:
    outcome = Outcome(side.implementation, plan=side.plan, plan_origin=side.plan_origin)
    if expected is not None and side.is_checked:
        error, limit = judge(problem, side.implementation, side.outputs(), expected)
        outcome.error, outcome.tolerance, outcome.passed = error, limit, error <= limit
    return outcome


def _precedence(outcome: Outcome) -> tuple[bool, float]:
    return outcome.passed is not False, outcome.ratio.median if outcome.ratio else 0


def _highest_share(problem: Problem, own: Side) -> float:
    """A share of the peak above this shows only that the loop of multiply-adds was held up."""
    is_wide = all(tensor.dtype in ("f32", "f64") for tensor in problem.inputs.values())
    return 1.1 if is_wide and "wino" not in own.implementation else math.inf


def _time(
    result: Result, outcomes: dict[Side, Outcome], inputs: Arrays, plan: PlanRequest, seconds: float
) -> None:
    """Fill in what timing finds. The first side is jitdnn's."""
    problem = result.problem
    turns = [side.own_turn or turn_of(side.call) for side in outcomes]
    if problem.post_ops:
        turns.append(turn_of(without_post_ops(problem, inputs, plan)))
    if problem.flops:
        peak_call, peak_flops = fma_loop(as_data_type(wide_type(problem.result_type)))
        turns.append(turn_of(peak_call))
    else:
        turns += map(turn_of, copies(problem.nbytes))

    interference = Interference([side.cpu_seconds for side in outcomes if side.cpu_seconds])
    rounds = alternate(turns, seconds)
    result.interference = interference.share()

    ours, yardsticks = rounds[0], rounds[len(outcomes) :]
    if problem.post_ops:
        result.fusion = Ratio.of(ours, yardsticks.pop(0))
    if problem.flops:
        share = Ratio.of(yardsticks[0], ours).median * problem.flops / peak_flops
        if not result.disturbed and share <= _highest_share(problem, next(iter(outcomes))):
            result.peak_share = share
    elif not result.disturbed:
        result.copy_seconds = min(map(statistics.median, yardsticks))
    for outcome, times in zip(outcomes.values(), rounds, strict=False):
        outcome.seconds = statistics.median(times)
        outcome.ratio = None if times is ours else Ratio.of(times, ours)
