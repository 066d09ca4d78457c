"""A table of `rich` as plain text, for the results that print as one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table


def as_text(table: "Table", width: int) -> str:
    from rich.console import Console  # It is slow to load.

    console = Console(width=width, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
