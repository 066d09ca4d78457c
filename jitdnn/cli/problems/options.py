"""The options that shape a problem, on the command line and in batch files alike."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import parse_count, parse_number
from jitdnn.cli.problems.post_ops import ELTWISE, parse_chain
from jitdnn.cli.problems.types import FLOATS, INTEGERS, parse_types

T = TypeVar("T")

# benchdnn's names are case-sensitive here, since its BWD_W has no diff_bias and our bwd_w has.
DIRECTIONS = (
    *("fwd", "bwd", "bwd_d", "bwd_w"),
    *("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB", "BWD_DW"),
)
ALGORITHMS = {
    "conv, deconv": ("direct", "wino"),
    "rnn": ("vanilla_rnn", "vanilla_lstm", "vanilla_gru", "lbr_gru"),
    "eltwise": tuple(ELTWISE),
    "softmax": ("softmax", "logsoftmax"),
    "pool": ("max", "avg_np", "avg_p"),
    "lrn": ("across", "within"),
    "resampling": ("nearest", "linear"),
    "binary": ("add", "sub", "mul", "div", "min", "max"),
}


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


def _flags(text: str) -> str:
    letters = text.replace("CH", "S")  # benchdnn 3 names scale and shift apart.
    if text != "none" and not re.fullmatch("[GSR]+", letters):
        raise BadInputError(f"got {text!r}, expected none or letters from G, S (or CH) and R")
    return "".join(letter for letter in "GSR" if letter in letters)


def _scales(text: str) -> str:
    for scale in text.split(":"):
        parse_number(scale)
    return text


def _post_ops(text: str) -> str:
    return text if text != "none" and parse_chain(text) else ""


_data_type = one_of(*FLOATS, *INTEGERS)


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
        _either_case("auto", *dict.fromkeys(itertools.chain(*ALGORITHMS.values()))),
        "auto, or for "
        + "; ".join(f"{drivers}: {', '.join(names)}" for drivers, names in ALGORITHMS.items()),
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
    alpha: float = _option(0.0, parse_number, "An eltwise algorithm's alpha.")
    beta: float = _option(0.0, parse_number, "An eltwise algorithm's beta.")
    axis: int = _option(1, parse_count, "The axis of a softmax, shuffle or concat.")
    group: int = _option(1, parse_count, "The size of a shuffle's groups.")
    flags: str = _option(
        "", _flags, "A normalization's: G (global statistics), S (scale and shift), R (ReLU)."
    )
    scales: str = _option("1:1", _scales, "A sum's scales, one for each source, such as 1:0.5.")
    post_ops: str = _option(
        "", _post_ops, "Chains to fuse, such as sum+relu or clip:0:6, or none.", "attr-post-ops"
    )
    mb: int = _option(0, parse_count, "Batch sizes; 0 keeps the problem's own.")
    layout: str = _option(
        "any",
        one_of("any", "plain", "last"),
        "any (each library chooses), plain (C order) or last (channels last).",
    )
    tag: str = _option("", _tag, "The data's format tag, for a primitive without weights.")
    stag: str = _option("", _tag, "The source's format tag, in place of --layout.")
    wtag: str = _option("", _tag, "The weights' format tag.")
    dtag: str = _option("", _tag, "The destination's format tag.")
    dtype: str = _option(
        "f32",
        parse_types,
        "f32, f64, bf16, f16, u8 (or int8), s8, s32, or SRC:WEIGHTS:DST such as u8:s8:f32.",
        "cfg",
        "dt",
    )
    sdt: str = _option("", _data_type, "A reorder's source type, in place of --dtype.")
    ddt: str = _option("", _data_type, "A reorder's destination type.")

    def changed(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        return {
            name: value for name, value in vars(self).items() if value != getattr(Settings, name)
        }


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}
SPELLINGS = {
    spelling: name
    for name, option in OPTIONS.items()
    for spelling in (name.replace("_", "-"), *option.aliases)
}


def flag_of(name: str) -> str:
    """The option that sets a field of `Settings`."""
    return f"--{name.replace('_', '-')}"
