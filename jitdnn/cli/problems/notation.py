"""The pieces of benchdnn's notation: names, sizes and types."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitdnn.cli.errors import BadInputError

Dims = tuple[int, ...]

NUMBER = r"-?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
FLOATS = ("f32", "f64", "f16", "bf16")
NIBBLES = ("s4", "u4")
INTEGERS = ("s32", "s8", "u8", *NIBBLES)
FOREIGN = ("f8_e5m2", "f8_e4m3", "f4_e2m1", "f4_e3m0", "e8m0", "s64", "u3", "s2", "u2")
"""oneDNN has these, and jitdnn has not."""
ANY_TYPE = f"(?:{'|'.join(FLOATS + INTEGERS + FOREIGN)})"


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


def parse_number(text: str) -> float:
    if not re.fullmatch(NUMBER, text) or not math.isfinite(float(text)):
        raise BadInputError(f"got {text!r}, expected a finite number such as 0.75 or 1e-5")
    return float(text)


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


def take_numbers(text: str, **defaults: float) -> tuple[str, dict[str, float]]:
    """Remove the pairs whose values need not be whole, such as `eps1e-5`, and give the values."""
    pair = re.compile(rf"(?<![a-z])({'|'.join(defaults)})({NUMBER})_?")
    numbers = {key: parse_number(value) for key, value in pair.findall(text)}
    return pair.sub("", text), defaults | numbers


def spatial_sizes(given: Mapping[str, int], prefix: str) -> dict[str, int]:
    """The sizes from the outermost axis given to `w`. A missing one copies the one before it."""
    sizes: dict[str, int] = {}
    for key in (prefix + axis for axis in "dhw"):
        if key in given:
            sizes[key] = last = given[key]
        elif sizes:
            sizes[key] = last
    return sizes


def format_pairs(values: Mapping[str, float]) -> str:
    return "".join(f"{key}{value}" for key, value in values.items())


def parse_dims(text: str) -> Dims:
    """`2x16x7` gives (2, 16, 7)."""
    return tuple(map(parse_count, text.split("x")))


def format_dims(dims: Dims) -> str:
    return "x".join(map(str, dims))


def parse_types(text: str) -> str:
    """`--dtype` in its one spelling: `int8` gives `u8`, and `u8s8f32` gives `u8:s8:f32`."""
    if text == "int8":
        return "u8"
    if not re.fullmatch(f"{ANY_TYPE}(?::?{ANY_TYPE})*", text):
        raise BadInputError(
            f"got {text!r}, expected one of {', '.join(FLOATS + INTEGERS)}, int8, "
            "or one for each tensor, such as u8:s8:f32 or u8s8f32"
        )
    types = tuple(re.findall(ANY_TYPE, text))
    return types[0] if types == product_types(types[0]) else ":".join(types)


def product_types(dtype: str) -> tuple[str, ...]:
    """The types of src, weights and dst that a value of `--dtype` stands for."""
    if ":" in dtype:
        return tuple(dtype.split(":"))
    return dtype, "s8" if dtype == "u8" else dtype, dtype


def wide_type(dtype: str) -> str:
    """The floating-point type that goes with this data, for statistics and the like."""
    return "f64" if dtype == "f64" else "f32"
