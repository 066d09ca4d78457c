"""Counts what the innermost loops of an assembly listing do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from jitdnn.codegen.target import Family

_COMMENT = re.compile(r"\s*(?:#\s|//).*")
_VECTOR_SPILL = re.compile(r"(16|32|64)-byte (Folded )?(Spill|Reload)")
_LABEL = re.compile(r"([\w.$]+):")
_BLOCK_NAME = re.compile(r"(?:#|//) %([\w.]+)")


@dataclass(frozen=True)
class HotLoop:
    """One pass through an innermost loop that multiplies.

    `spills` counts the vector registers that go to the stack or come back from it.
    """

    function: str
    label: str
    instructions: int
    fmas: int
    loads: int
    stores: int
    spills: int


def hot_loops(assembly: str, family: Family) -> tuple[HotLoop, ...]:
    found = []
    for function, label, lines in _single_block_loops(assembly):
        code = [_COMMENT.sub("", line).strip() for line in lines]
        stores = [text for text in code if re.match(family.store, text)]
        loop = HotLoop(
            function,
            label,
            instructions=len(code),
            fmas=sum(1 for text in code if re.match(family.multiply_add, text)),
            loads=sum(1 for text in code if re.match(family.load, text) and text not in stores),
            stores=len(stores),
            spills=sum(1 for line in lines if _VECTOR_SPILL.search(line)),
        )
        if loop.fmas:
            found.append(loop)
    return tuple(found)


def _single_block_loops(assembly: str) -> Iterator[tuple[str, str, list[str]]]:
    """The function, name and lines of each basic block that ends in a jump to its own label."""
    function = label = name = ""
    lines: list[str] = []
    for line in assembly.splitlines():
        code = _COMMENT.sub("", line).strip()
        if start := _LABEL.match(line):
            label, lines = start[1], []
            name = named[1] if (named := _BLOCK_NAME.search(line)) else label
            function = function if label.startswith((".L", "L")) else label
        elif code and not code.startswith("."):
            lines.append(line)
            if code.split()[-1] == label:
                yield function, name, lines
                lines = []
