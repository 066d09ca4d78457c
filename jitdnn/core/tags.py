"""Format tags: DNNL's short names for layouts."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import ClassVar

from jitdnn.core.errors import InvalidArgumentsError

AXIS_LETTERS = "abcdefghijkl"
MAX_RANK = len(AXIS_LETTERS)

Blocks = tuple[tuple[int, int], ...]
"""Inner blocks as (logical dim, size) pairs, outermost first."""

# A tag is a permutation of one of these logical orders, which its set of letters identifies.
_LOGICAL_ORDERS = {
    frozenset(order): order
    for order in (
        *(AXIS_LETTERS[:rank] for rank in range(1, MAX_RANK + 1)),
        *("x", "nc", "ncw", "nchw", "ncdhw"),
        *("oi", "oiw", "oihw", "oidhw", "goiw", "goihw", "goidhw"),
        *("tn", "tnc", "ldnc", "ldgo", "ldio", "ldigo"),
    )
}
_GRAMMAR = re.compile(r"([A-Za-z]{1,12})((?:[1-9][0-9]{0,17}[a-z]){0,12})")
_BLOCK = re.compile(r"([0-9]+)([a-z])")


@lru_cache(maxsize=1024)
def parse_tag(text: str) -> tuple[tuple[int, ...], Blocks]:
    """The logical dims of a tag from outermost to innermost, and its inner blocks."""

    def unknown(reason: str) -> InvalidArgumentsError:
        return InvalidArgumentsError(f"unknown format tag {text!r}: {reason}")

    if not (match := _GRAMMAR.fullmatch(text)):
        raise unknown("expected a letter for each dim, then any blocks, as in 'acdb' or 'nChw16c'")
    outer, blocks = match[1], _BLOCK.findall(match[2])
    logical = _LOGICAL_ORDERS.get(frozenset(outer.lower()), "")
    if len(logical) != len(outer):
        raise unknown(
            f"expected each of {AXIS_LETTERS[: len(outer)]!r} once, or an alias such as 'nhwc'"
        )
    if {letter.lower() for letter in outer if letter.isupper()} != {dim for _, dim in blocks}:
        raise unknown("the dims in capitals must be those that have blocks, as in 'aBcd16b'")
    return (
        tuple(map(logical.index, outer.lower())),
        tuple((logical.index(letter), int(size)) for size, letter in blocks if size != "1"),
    )


def spell_tag(order: tuple[int, ...], blocks: Blocks) -> str:
    """The inverse of `parse_tag`, in the letters a, b, c..."""
    blocked = {dim for dim, _ in blocks}
    outer = (AXIS_LETTERS[dim].upper() if dim in blocked else AXIS_LETTERS[dim] for dim in order)
    return "".join(outer) + "".join(f"{size}{AXIS_LETTERS[dim]}" for dim, size in blocks)


class _TagNamespace(type):
    """Makes every tag of the grammar an attribute of `format_tag`."""

    def __getattr__(cls, name: str) -> format_tag:
        try:
            return format_tag(name)
        except InvalidArgumentsError as refusal:
            raise AttributeError(refusal.message) from None

    def __dir__(cls) -> list[str]:
        return sorted({*super().__dir__(), *cls.__annotations__})


class format_tag(metaclass=_TagNamespace):
    """A layout by name: `format_tag.nhwc`, or `format_tag("nhwc")`.

    Letters name the logical dims from outermost to innermost in memory. A capital marks a dim
    that is cut into blocks, and the blocks follow, fastest last: `aBcd16b`. Aliases such as
    `nChw16c` equal the tags that they stand for. `any` lets a primitive choose.

    Every tag that the grammar allows is an attribute; those listed are the common ones.
    """

    undef: ClassVar[format_tag]
    any: ClassVar[format_tag]
    a: ClassVar[format_tag]
    ab: ClassVar[format_tag]
    ba: ClassVar[format_tag]
    abc: ClassVar[format_tag]
    acb: ClassVar[format_tag]
    abcd: ClassVar[format_tag]
    acdb: ClassVar[format_tag]
    abcde: ClassVar[format_tag]
    x: ClassVar[format_tag]
    nc: ClassVar[format_tag]
    cn: ClassVar[format_tag]
    ncw: ClassVar[format_tag]
    nwc: ClassVar[format_tag]
    nchw: ClassVar[format_tag]
    nhwc: ClassVar[format_tag]
    chwn: ClassVar[format_tag]
    ncdhw: ClassVar[format_tag]
    ndhwc: ClassVar[format_tag]
    nChw8c: ClassVar[format_tag]
    nChw16c: ClassVar[format_tag]
    oi: ClassVar[format_tag]
    io: ClassVar[format_tag]
    oiw: ClassVar[format_tag]
    wio: ClassVar[format_tag]
    oihw: ClassVar[format_tag]
    hwio: ClassVar[format_tag]
    ohwi: ClassVar[format_tag]
    iohw: ClassVar[format_tag]
    oidhw: ClassVar[format_tag]
    dhwio: ClassVar[format_tag]
    OIhw8i8o: ClassVar[format_tag]
    OIhw16i16o: ClassVar[format_tag]
    goiw: ClassVar[format_tag]
    goihw: ClassVar[format_tag]
    hwigo: ClassVar[format_tag]
    goidhw: ClassVar[format_tag]
    tnc: ClassVar[format_tag]
    ntc: ClassVar[format_tag]
    ldnc: ClassVar[format_tag]
    ldigo: ClassVar[format_tag]
    ldgoi: ClassVar[format_tag]
    ldgo: ClassVar[format_tag]
    ldio: ClassVar[format_tag]
    ldoi: ClassVar[format_tag]

    def __init__(self, name: str) -> None:
        self._name = name
        self._letters = name if name in ("any", "undef") else spell_tag(*parse_tag(name))

    @property
    def name(self) -> str:
        """The tag as it was written."""
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, format_tag) and self._letters == other._letters

    def __hash__(self) -> int:
        return hash(self._letters)

    def __repr__(self) -> str:
        return f"format_tag.{self.name}"
