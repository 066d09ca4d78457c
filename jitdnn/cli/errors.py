"""What can go wrong in a command."""

from collections.abc import Iterator
from contextlib import contextmanager

import jitdnn


class BadInputError(Exception):
    """The user's mistake. It ends the command with one line."""


class PlanError(BadInputError):
    """A `--plan` does not suit a problem. A benchmark of several goes on without that one."""


class PeerError(Exception):
    """A peer is missing, or cannot run a problem. The benchmark goes on without it."""


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put `place` in front of any complaint about the input."""
    try:
        yield
    except (BadInputError, jitdnn.error, MemoryError) as error:
        raise BadInputError(f"{place}: {error}" if place else str(error)) from error
