"""How every command prints."""

from rich.console import Console

UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """A console that takes all text literally, and wraps it only on a terminal."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = UNLIMITED_WIDTH
    return result


def print_facts(facts: dict[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value}")
