"""The spellings of `--dtype`: one type, or one for each of src, weights and dst."""

import re

from jitdnn.cli.errors import BadInputError

FLOATS = ("f32", "f64", "f16", "bf16")
INTEGERS = ("s32", "s8", "u8")
FOREIGN = ("f8_e5m2", "f8_e4m3", "f4_e2m1", "f4_e3m0", "e8m0", "s64", "s4", "u4", "u3", "s2", "u2")
"""oneDNN has these, and jitdnn has not."""
ANY_TYPE = f"(?:{'|'.join(FLOATS + INTEGERS + FOREIGN)})"


def parse_types(text: str) -> str:
    """Types between colons, from those, from `int8` or from benchdnn's `u8s8f32`."""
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
