"""What `explain` found, and how it prints."""

from dataclasses import dataclass
from typing import NamedTuple

from jitdnn.core.text_tables import as_text

_WIDTH, _MOST_ROWS = 120, 20


class Work(NamedTuple):
    """Equal kernels, or equal calls of PyTorch."""

    # "inference", "forward" or "backward".
    role: str
    # What one kernel does, or one of PyTorch's operators.
    operations: tuple[str, ...]
    # A kernel's types and shapes, or the reason for a fallback.
    detail: str
    calls: int
    # For all those calls.
    seconds: float


@dataclass(frozen=True, repr=False)
class Explanation:
    """One call of a compiled model, with its backward pass if it has one."""

    seconds: float
    # Both start with the slowest.
    kernels: tuple[Work, ...]
    fallbacks: tuple[Work, ...]
    # The place and the cause of each.
    graph_breaks: tuple[str, ...]

    def __repr__(self) -> str:
        trains = any(each.role != "inference" for each in self.kernels + self.fallbacks)
        call = "A forward and a backward pass take" if trains else "A call takes"
        # The parts were timed in other calls than the whole.
        in_parts = sum(each.seconds for each in self.kernels + self.fallbacks)
        total = max(self.seconds, in_parts)
        lines = [
            f"{call} {1e3 * total:.3f} ms.",
            _summary(self.kernels, total, "kernel", "in jitdnn"),
            _summary(self.fallbacks, total, "fallback", "in PyTorch"),
            f"{1 - in_parts / total:6.1%} outside them: Python, and code that was not compiled",
        ]
        if self.kernels:
            lines += "", _table(self.kernels, total, "Fused kernel", "Tensors", _MOST_ROWS)
        if self.fallbacks:
            lines += "", _table(self.fallbacks, total, "Fallback", "Why", len(self.fallbacks))
        if self.graph_breaks:
            lines += "", "Graph breaks:", *(f"  {each}" for each in self.graph_breaks)
        return "\n".join(lines)


def _summary(rows: tuple[Work, ...], total: float, noun: str, place: str) -> str:
    calls, seconds = sum(each.calls for each in rows), sum(each.seconds for each in rows)
    return f"{seconds / total:6.1%} {place}: {calls} {noun}{'' if calls == 1 else 's'}"


def _table(rows: tuple[Work, ...], total: float, what: str, detail: str, most: int) -> str:
    # It is slow to load.
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(name, justify="right", no_wrap=True) for name in ("us", "Share", "Calls"))
    words = (Column(name, overflow="fold") for name in (what, detail))
    table = Table(*numbers, Column("Pass", no_wrap=True), *words, box=None, pad_edge=False)
    shown = list(rows[:most])
    if rest := rows[most:]:
        sums = sum(each.calls for each in rest), sum(each.seconds for each in rest)
        shown.append(Work("", (f"and {len(rest)} more",), "", *sums))
    for role, operations, text, calls, seconds in shown:
        figures = f"{1e6 * seconds:,.1f}", f"{seconds / total:.1%}", str(calls)
        table.add_row(*figures, role, Text(" | ".join(operations)), Text(text))
    return as_text(table, _WIDTH)
