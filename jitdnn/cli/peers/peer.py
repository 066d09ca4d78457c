"""What the benchmark needs from a library."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.primitives.planned import Fields
from jitdnn.tuning.timing import Turn


@dataclass(frozen=True, eq=False)
class Side:
    """One library's way to run one problem, with everything prepared."""

    library: str
    implementation: str
    call: Call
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


class Peer(ABC):
    """Making one loads its library, or raises a `PeerError` that says how to install it."""

    name: str
    version: str

    @abstractmethod
    def set_threads(self, count: int) -> None: ...

    @abstractmethod
    def sides(self, problem: Problem, inputs: Arrays) -> list[Side]:
        """Each way to run the problem that might be the library's fastest."""
