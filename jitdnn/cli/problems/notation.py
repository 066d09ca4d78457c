"""The pieces of benchdnn's problem notation."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from jitdnn.cli.errors import BadInputError

Dims = tuple[int, ...]


def split_name(token: str) -> tuple[str, str]:
    """`ic8oc4_n"fc1"` gives `ic8oc4` and `fc1`. An `n` before a digit is a size, not a name."""
    if not token.isprintable():
        raise BadInputError("expected only printable characters")
    sizes, *named = re.split(r"(?<=[0-9])_?n(?![-0-9])", token, maxsplit=1)
    name = "".join(named)
    if name.count('"') == 1:
        raise BadInputError("the name's quote is not closed; a name cannot hold spaces")
    return sizes, name.strip('"')


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise BadInputError(
            f"got {text!r}, expected a whole number from 0 up, of 18 digits at most"
        )
    return int(text)


def parse_list(text: str, parse: Callable[[str], Any]) -> tuple[Any, ...]:
    """The values between commas, without repeats."""
    return tuple(dict.fromkeys(map(parse, text.split(","))))


def parse_pairs(text: str, required: Sequence[str], optional: Sequence[str]) -> dict[str, int]:
    """`mb2_ic8` gives {"mb": 2, "ic": 8}. A repeated key keeps its last value."""
    keys = [*required, *optional]
    sizes = {}
    while text:
        pair = re.match(r"([a-z]+)([0-9]+)_?", text)
        if not pair or pair[1] not in keys:
            raise BadInputError(
                f"at {text!r}, expected one of {', '.join(keys)} and a whole number"
            )
        sizes[pair[1]] = parse_count(pair[2])
        text = text[pair.end() :]
    if missing := [key for key in required if key not in sizes]:
        raise BadInputError(f"{' and '.join(missing)} must be given")
    return sizes


def parse_dims(text: str) -> Dims:
    """`2x16x7` gives (2, 16, 7)."""
    return tuple(map(parse_count, text.split("x")))


def format_dims(dims: Dims) -> str:
    return "x".join(map(str, dims))
