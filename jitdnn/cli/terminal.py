"""Tables and figures on the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """A console that takes all text literally, and wraps it only on a terminal."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = UNLIMITED_WIDTH
    return result


def table_of(rows: list[dict[str, Any]]) -> Table:
    """Each row has its cells by header. The problem and the plan wrap, and the figures do not."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for header in rows[0]:
        if header in ("problem", "plan"):
            table.add_column(header, overflow="fold")
        else:
            table.add_column(f" {header}", justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row.values())
    return table


def duration(seconds: float) -> str:
    for unit, size in ("us", 1e-6), ("ms", 1e-3):
        if seconds < 999.5 * size:
            return f"{seconds / size:#.3g}".rstrip(".") + unit
    return f"{seconds:.2f}s"
