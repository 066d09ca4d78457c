"""The spellings of `--dtype`: one type, or those of src, weights and dst."""

import re

from jitdnn.cli.errors import BadInputError

FLOATS = ("f32", "f64", "f16", "bf16")
INTEGERS = ("s32", "s8", "u8")
_TYPE = f"({'|'.join(FLOATS + INTEGERS)})"


def parse_types(text: str) -> str:
    """`TYPE` or `SRC:WEIGHTS:DST`, from those, from `int8` or from benchdnn's `u8s8f32`."""
    if text == "int8":
        return "u8"
    if text in FLOATS + INTEGERS:
        return text
    for separator in ":", "":
        if match := re.fullmatch(separator.join([_TYPE] * 3), text):
            types = match.groups()
            return types[0] if types == product_types(types[0]) else ":".join(types)
    raise BadInputError(
        f"got {text!r}, expected one of {', '.join(FLOATS + INTEGERS)}, int8, "
        "or three for src, weights and dst, such as u8:s8:f32 or u8s8f32"
    )


def product_types(dtype: str) -> tuple[str, ...]:
    """The types of src, weights and dst that a value of `--dtype` stands for."""
    if ":" in dtype:
        return tuple(dtype.split(":"))
    return dtype, "s8" if dtype == "u8" else dtype, dtype


def wide_type(dtype: str) -> str:
    """The floating-point type that goes with this data, for statistics and the like."""
    return "f64" if dtype == "f64" else "f32"
