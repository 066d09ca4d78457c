"""`jitdnn.tune`"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import host, plan_revision, settings, tuning_records
from jitdnn.runtime.lowered import lowered_of
from jitdnn.tuning.search import Candidate, Search

DEFAULT_SECONDS = 10.0


@dataclass(frozen=True)
class TuningResult:
    """What `tune` found.

    Attributes:
        plan: The fastest plan, as `plan=` takes it.
        default_plan: The planner's own choice.
        seconds: The time of one call under `plan`.
        default_seconds: The time of one call under `default_plan`.
        speedup: The median ratio of the two, timed in alternation; 1 if the default won.
        tried: How many plans were timed against the best so far.
        rejected: Faster plans whose outputs differed from the default's. Each is a bug in jitdnn.
        path: The record, or None if no other plan was tried or the cache folder is off.
    """

    plan: dict[str, int | str]
    default_plan: dict[str, int | str]
    seconds: float
    default_seconds: float
    speedup: float
    tried: int
    rejected: tuple[dict[str, int | str], ...]
    path: Path | None


def tune(
    pd: object,
    seconds: float = DEFAULT_SECONDS,
    progress: Callable[[str], object] | None = None,
) -> TuningResult:
    """Time other plans for a primitive descriptor's problem, and keep the fastest.

    Descriptors that are made later for this problem and CPU use it, in this process and in those
    that start later. `pd` itself does not change.

    Args:
        pd: The problem, as a primitive descriptor or one of `ops.kernels`. Its own plan, and one
            that was tuned before, are always tried.
        seconds: No further plan is begun after this long, compiles included.
        progress: Gets a line of text for each plan that is tried. `print` will do.
    """
    lowered = lowered_of("tune", pd)
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise InvalidArgumentsError(f"tune: seconds must be a positive number, but got {seconds!r}")
    if progress is not None and not callable(progress):
        raise InvalidArgumentsError(
            f"tune: progress must be a function such as print, but got {progress!r}"
        )
    host.check_runnable(lowered.kernel.target)
    deadline = time.perf_counter() + seconds
    keeps_record = settings.cache_directory() is not None
    if keeps_record:
        tuning_records.writable_folder()  # To complain before the search, not after it.

    search = Search(lowered, progress or (lambda line: None))
    plan_revision.advance()  # Another process may have tuned it meanwhile.
    for known in lowered.replan(None), lowered.replan(lowered.plan):
        search.consider(Candidate(known, known.plan))
    for candidate in search.neighbours():
        if time.perf_counter() >= deadline:
            break
        search.consider(candidate)

    default_seconds, best_seconds, speedup = search.conclude()
    plan, default_plan = dict(search.best.lowered.plan), dict(search.default.lowered.plan)
    path = None
    if keeps_record and search.tried:
        measured = {
            "threads": settings.get_num_threads(),
            "seconds": best_seconds,
            "default_seconds": default_seconds,
            "default_plan": default_plan,
        }
        problem = f"{lowered.label.name} {lowered.label.problem}"
        path = tuning_records.store(
            lowered.cache_key, lowered.kernel.target, plan, problem=problem, measured=measured
        )
    return TuningResult(
        plan=plan,
        default_plan=default_plan,
        seconds=best_seconds,
        default_seconds=default_seconds,
        speedup=speedup,
        tried=search.tried,
        rejected=tuple(map(dict, search.rejected)),
        path=path,
    )
