"""What the benchmark needs from a library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.core.choices import Fields
from jitdnn.tuning.timing import Turn

Call = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Side:
    """One library's way to run one problem, with everything prepared."""

    library: str
    implementation: str
    call: Call
    """The work that is timed."""
    outputs: Callable[[], Arrays]
    """Runs the call and reads what it gave."""
    own_turn: Turn | None = None
    """A side in another process times itself."""
    cpu_seconds: Callable[[], float] | None = None
    """The CPU time of that process, which is no interference."""
    plan: Fields | None = None
    plan_origin: str | None = None
    is_checked: bool = True
    """False if it works in other types or on other values, so that the reference does not apply."""


class Peer(Protocol):
    """Making one loads its library, or raises a `PeerError` that says how to install it."""

    name: str
    version: str

    def sides(self, problem: Problem, inputs: Arrays, threads: int) -> list[Side]:
        """Each way to run the problem that might be the library's fastest."""
