"""Coordinate descent over a plan's fields: change one, and keep the change if it is faster."""

import itertools
import statistics
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from jitdnn.core.choices import Fields, spelled
from jitdnn.core.errors import InvalidArgumentsError, OutOfMemoryError, UnimplementedError
from jitdnn.runtime.lowered import Lowered
from jitdnn.tuning.timing import Ratio, alternate, turn_of
from jitdnn.tuning.trial import Trial

# Among many equal plans one looks faster by luck, so a winner must clear the margin twice.
MARGIN = 1.02
SCREENING_ROUNDS = 4
CONFIRMING_ROUNDS = 12


@dataclass(frozen=True)
class Candidate:
    lowered: Lowered
    # What was changed. The planner proposes the other fields to suit these.
    forced: Fields


class Search:
    """Holds the best plan so far, which is the default until another beats it."""

    def __init__(self, lowered: Lowered, report: Callable[[str], object]) -> None:
        self.default = self.best = Candidate(lowered.replan({}), {})
        self.tried = 0
        self.rejected: list[Fields] = []
        self._report, self._trial = report, Trial(self.default.lowered)
        self._default_turn = self._best_turn = turn_of(self._trial.call(self.default.lowered))
        self._seen = {_work(self.default.lowered)}

    def neighbours(self) -> Iterator[Candidate]:
        """Untried plans one field away from whichever is the best at the time."""
        start = None
        while start is not self.best:
            start = self.best
            for candidate in filter(self._is_new, self._changes()):
                yield candidate
                if start is not self.best:
                    break

    def consider(self, candidate: Candidate) -> None:
        """Times a plan, which becomes the best if it is clearly faster, and right."""
        if not self._is_new(candidate):
            return
        self._seen.add(_work(candidate.lowered))
        self.tried += 1
        try:
            verdict = self._challenge(candidate)
        except OutOfMemoryError:
            verdict = "needs too much memory"
        usual = self.default.lowered.plan
        changes = {
            name: value
            for name, value in candidate.lowered.plan.items()
            if value != usual.get(name)
        }
        self._report(f"{spelled(changes)}: {verdict}")

    def conclude(self) -> tuple[float, float, float]:
        """The default's seconds, the best's, and the speed-up.

        They are timed afresh, since the rounds that chose the best flatter it.
        """
        if self.best is not self.default:
            olds, news = alternate([self._default_turn, self._best_turn], 0, CONFIRMING_ROUNDS)
            if (speedup := Ratio.of(olds, news).median) > 1:
                return statistics.median(olds), statistics.median(news), speedup
            self.best, self._best_turn = self.default, self._default_turn
        seconds = statistics.median(alternate([self._default_turn], 0)[0])
        return seconds, seconds, 1.0

    def _challenge(self, candidate: Candidate) -> str:
        turn = turn_of(self._trial.call(candidate.lowered))
        speedup = Ratio.of(*alternate([self._best_turn, turn], 0, SCREENING_ROUNDS))
        if speedup.median > MARGIN:
            speedup = Ratio.of(*alternate([self._best_turn, turn], 0, CONFIRMING_ROUNDS))
        speed = f"{speedup.median:.2f} times the best so far"
        if speedup.median <= MARGIN or speedup.low <= 1:
            return speed
        if not self._trial.agrees(candidate.lowered):
            self.rejected.append(candidate.lowered.plan)
            return "rejected, because its outputs differ from the default plan's"
        self.best, self._best_turn = candidate, turn
        return f"{speed}, kept"

    def _is_new(self, candidate: Candidate) -> bool:
        return _work(candidate.lowered) not in self._seen

    def _changes(self) -> Iterator[Candidate]:
        """Each field's first alternative, then each one's second: a short search visits all."""
        choices = self.best.lowered.choices
        for values in itertools.zip_longest(*(each.alternatives for each in choices.values())):
            for field, value in zip(choices, values, strict=True):
                if value is not None and (candidate := self._changed(field, value)):
                    yield candidate

    def _changed(self, field: str, value: int | str) -> Candidate | None:
        """Fields depend on earlier ones, so the later changes are dropped if they no longer fit."""
        lowered, forced = self.best.lowered, self.best.forced
        earlier = itertools.takewhile(field.__ne__, lowered.plan)
        for kept in forced, {name: forced[name] for name in earlier if name in forced}:
            with suppress(InvalidArgumentsError, UnimplementedError):
                fields = {**kept, field: value}
                return Candidate(lowered.replan(fields), fields)
        return None


def _work(lowered: Lowered) -> Hashable:
    """Equal for plans that differ in name alone."""
    return repr(lowered.kernel), tuple(sorted(lowered.sizes.items()))
