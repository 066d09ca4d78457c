"""Counts what the innermost loops of an assembly listing do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from jitdnn.codegen.target import Family

_COMMENT = re.compile(r"\s*(?:#\s|//).*")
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
        stores = [bool(re.match(family.store, text)) for text in code]
        loads = [bool(re.match(family.load, text)) for text in code]
        loop = HotLoop(
            function,
            label,
            instructions=len(code),
            fmas=sum(bool(re.match(family.multiply_add, text)) for text in code),
            loads=sum(load and not store for load, store in zip(loads, stores, strict=True)),
            stores=sum(stores),
            spills=sum(
                bool(re.search(r"(16|32|64)-byte (Folded )?(Spill|Reload)", line)) for line in lines
            ),
        )
        if loop.fmas:
            found.append(loop)
    return tuple(found)


def _single_block_loops(assembly: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each run of instructions that ends in a jump to its own label."""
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
