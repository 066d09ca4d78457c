"""The options that shape a problem, on the command line and in batch files alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import parse_count

T = TypeVar("T")

# benchdnn's names are case-sensitive here, since its BWD_W has no diff_bias and our bwd_w has.
DIRECTIONS = (
    *("fwd", "bwd", "bwd_d", "bwd_w"),
    *("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB"),
)
ALGORITHMS = ("auto", "direct", "wino", "vanilla_rnn", "vanilla_lstm", "vanilla_gru", "lbr_gru")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise BadInputError(f"got {text!r}, expected one of {', '.join(choices)}")
        return text

    return parse


def _tag(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", text):
        raise BadInputError(f"got {text!r}, expected a format tag such as any, nchw or aBcd16b")
    return text


def _either_case(*choices: str) -> Callable[[str], str]:
    return lambda text: one_of(*choices)(text.lower() if text.isupper() else text)


_data_type = one_of("f32", "f64", "f16", "bf16", "s32", "s8", "u8")


@dataclass(frozen=True)
class Option:
    parse: Callable[[str], Any]
    help: str
    aliases: tuple[str, ...]


def _option(default: T, parse: Callable[[str], T], help: str, *aliases: str) -> T:
    return field(default=default, metadata={"option": Option(parse, help, aliases)})


@dataclass(frozen=True)
class Settings:
    """One value of each option. A field added here is a flag of `bench`, `dump` and batch files."""

    dir: str = _option("fwd", one_of(*DIRECTIONS), f"Directions: {', '.join(DIRECTIONS)}.")
    alg: str = _option(
        "auto",
        _either_case(*ALGORITHMS),
        f"A convolution's algorithm or an RNN's cell: {', '.join(ALGORITHMS)}.",
    )
    prop: str = _option(
        "",
        one_of("FWD_D", "FWD_I", "BWD_DW"),
        "An RNN's pass, in place of --dir: FWD_D or FWD_I (both inference), or BWD_DW.",
    )
    direction: str = _option(
        "left2right",
        one_of("left2right", "right2left", "concat", "sum"),
        "An RNN's way through time: left2right, right2left, concat or sum.",
    )
    activation: str = _option(
        "relu", _either_case("relu", "tanh", "logistic"), "A plain RNN's: relu, tanh or logistic."
    )
    mb: int = _option(0, parse_count, "Batch sizes; 0 keeps the problem's own.")
    layout: str = _option(
        "any",
        one_of("any", "plain", "last"),
        "any (each library chooses), plain (C order) or last (channels last).",
    )
    stag: str = _option("", _tag, "The source's format tag, in place of --layout.")
    wtag: str = _option("", _tag, "The weights' format tag.")
    dtag: str = _option("", _tag, "The destination's format tag.")
    dtype: str = _option("f32", one_of("f32", "f64"), "f32 or f64.", "cfg", "dt")
    sdt: str = _option("", _data_type, "A reorder's source type, in place of --dtype.")
    ddt: str = _option("", _data_type, "A reorder's destination type.")

    def changed(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        return {
            name: value for name, value in vars(self).items() if value != getattr(Settings, name)
        }


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}
SPELLINGS = {alias: name for name, option in OPTIONS.items() for alias in (name, *option.aliases)}
