"""What `report` found, and how it prints."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Report:
    """Which of a model's layers run on jitdnn, by their names in `named_modules()`."""

    converted: tuple[str, ...]
    left: Mapping[str, str]
    """The reason for each of the others."""

    ran: tuple[str, ...] = field(default=(), compare=False)
    """The converted layers whose latest eager call ran on jitdnn."""

    declined: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The converted layers whose latest eager call went to PyTorch, each with the reason."""

    kinds: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The name of each layer's class."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update({"declined": {}, "kinds": {}, **state})  # Older pickles lack these.

    def __str__(self) -> str:
        ran, reasons = set(self.ran), {**self.declined, **self.left}
        groups: dict[tuple[str, str, str], list[str]] = {}
        for name in dict.fromkeys([*self.converted, *self.left]):
            place = "PyTorch" if name in reasons else "jitdnn"
            note = reasons.get(name, "" if name in ran else "no eager call yet")
            groups.setdefault((place, self.kinds.get(name, ""), note), []).append(name)
        rows = [("Runs on", "Kind", "Count", "First", "Note")]
        for (place, kind, note), names in sorted(groups.items(), key=lambda g: g[0][0] != "jitdnn"):
            rows.append((place, kind, str(len(names)), names[0] or "the model", note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        ours = len(self.converted) - len(self.declined)
        return "\n".join([f"Layers on jitdnn: {ours}. Left to PyTorch: {len(reasons)}.", *lines])
