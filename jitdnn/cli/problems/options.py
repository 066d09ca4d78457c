"""The options that shape a problem, on the command line and in batch files alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from jitdnn import fpmath_mode, prop_kind
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems import notation
from jitdnn.cli.problems.notation import ANY_TYPE, FLOATS, INTEGERS, parse_count, parse_number
from jitdnn.cli.problems.post_ops import BINARY, ELTWISE, parse_chain, parse_quantities

T = TypeVar("T")

# Ours are in lower case and benchdnn's in capitals. They differ: only bwd_w has a diff_bias.
DIRECTIONS = {
    "fwd": prop_kind.forward_training,
    "bwd": prop_kind.backward,
    "bwd_d": prop_kind.backward_data,
    "bwd_w": prop_kind.backward_weights,
    "FWD_B": prop_kind.forward_training,
    "FWD_D": prop_kind.forward_training,
    "FWD_I": prop_kind.forward_inference,
    "BWD_D": prop_kind.backward_data,
    "BWD_W": prop_kind.backward_weights,
    "BWD_WB": prop_kind.backward_weights,
    "BWD_DW": prop_kind.backward,
}
ALGORITHMS = {
    "conv, deconv": ("direct", "wino"),
    "rnn": ("vanilla_rnn", "vanilla_lstm", "vanilla_gru", "lbr_gru"),
    "eltwise": tuple(ELTWISE),
    "softmax": ("softmax", "logsoftmax"),
    "pool": ("max", "avg_np", "avg_p"),
    "lrn": ("across", "within"),
    "resampling": ("nearest", "linear"),
    "binary": tuple(BINARY),
    "reduction": (
        *("sum", "mean", "max", "min", "mul"),
        *("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"),
    ),
}
# oneDNN's full names, less their prefixes, where benchdnn's short ones differ.
_SHORT_ALGORITHMS = {
    "winograd": "wino",
    "softmax_accurate": "softmax",
    "softmax_log": "logsoftmax",
    "softmax_accurate_inf_as_zero": "softmax_inf_as_zero",
    "avg_exclude_padding": "avg_np",
    "avg_include_padding": "avg_p",
    "across_channels": "across",
    "within_channel": "within",
}
# These steer only oneDNN's own choices, or how benchdnn runs and reports, so any value will do.
IGNORED = (
    *("impl", "skip-impl", "global-impl", "global-skip-impl", "cpu-isa-hints"),
    *("attr-scratchpad", "attr-deterministic", "allow-enum-tags-only"),
    *("ctx-init", "ctx-exe", "engine", "memory-kind", "stream-kind", "execution-mode"),
    *("mode", "mode-modifier", "canonical", "summary", "verbose", "perf-template", "mem-check"),
    *("repeats-per-prb", "fix-times-per-prb", "max-ms-per-prb", "num-streams", "fast-ref"),
    *("attr-same-pd-check", "check-ref-impl", "check-alg", "debug-check-ws"),
    *("scaling", "scaling-proj"),  # Only an int8 RNN reads them, and that is skipped.
)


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


def _colon_list(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Checks the values between colons."""

    def check(text: str) -> str:
        for each in text.split(":"):
            parse(each)
        return text

    return check


def _activation(text: str) -> str:
    return one_of("relu", "tanh", "logistic", "undef")(text.lower() if text.isupper() else text)


def _direction(text: str) -> str:
    if text not in DIRECTIONS and text.upper() in DIRECTIONS:
        return text.upper()
    return one_of(*DIRECTIONS)(text)


def _algorithm(text: str) -> str:
    """The short name. Each driver says which ones it takes."""
    kinds = "eltwise|binary|pooling|lrn|resampling|reduction|(de)?convolution"
    name = re.sub(f"^({kinds})_", "", text.lower())
    return _SHORT_ALGORITHMS.get(name, name) or text


def _flags(text: str) -> str:
    if text in ("none", "undef"):
        return ""
    if not re.fullmatch("[GSCHRAMO]+", text):
        raise BadInputError(
            f"got {text!r}, expected none or letters from G, S, C, H, R, A, M and O"
        )
    return "".join(sorted(set(text), key="GSCHRAMO".index))


def _switch(default: str) -> Callable[[str], str]:
    """For true or false. The default becomes the empty string."""

    def parse(text: str) -> str:
        value = one_of("true", "false")({"1": "true", "0": "false"}.get(text, text.lower()))
        return "" if value == default else value

    return parse


def _unless(neutral: str) -> Callable[[str], str]:
    """Any value, but those that match `neutral` ask for nothing."""
    return lambda text: "" if re.fullmatch(neutral, text) else text


def _data_type(text: str) -> str:
    return text if re.fullmatch(ANY_TYPE, text) else one_of(*FLOATS, *INTEGERS)(text)


def _bias_type(text: str) -> str:
    return text if text == "undef" else _data_type(text)


def _strides(text: str) -> str:
    strides = [notation.parse_dims(each) for each in text.split(":") if each]
    return text if strides else ""


def _quantities(text: str) -> str:
    return text if parse_quantities(text) else ""


def _fpmath(text: str) -> str:
    mode, _, applies_to_int = text.lower().partition(":")
    one_of(*fpmath_mode.__members__)(mode)
    if applies_to_int and _switch("false")(applies_to_int):
        return f"{mode}:true"
    return "" if mode == "strict" else mode


def _post_ops(text: str) -> str:
    return text if text != "none" and parse_chain(text) else ""


class Option(NamedTuple):
    default: Any
    parse: Callable[[str], Any]
    help: str
    aliases: tuple[str, ...]
    lacking: str
    """What jitdnn would need for any value but the default."""

    def parse_value(self, text: str) -> Any:
        """As in benchdnn, an empty value is the default."""
        return self.parse(text) if text else self.default


def _option(default: T, parse: Callable[[str], T], help: str, *aliases: str) -> T:
    return field(default=default, metadata={"option": Option(default, parse, help, aliases, "")})


def _lacking(what: str, parse: Callable[[str], str], *aliases: str) -> str:
    return field(default="", metadata={"option": Option("", parse, "", aliases, what)})


@dataclass(frozen=True)
class Settings:
    """One value of each option. A field added here is a flag of the commands and batch files."""

    dir: str = _option("fwd", _direction, f"Directions: {', '.join(DIRECTIONS)}.")
    alg: str = _option(
        "auto",
        _algorithm,
        "auto, or for "
        + "; ".join(f"{drivers}: {', '.join(names)}" for drivers, names in ALGORITHMS.items()),
    )
    prop: str = _option(
        "",
        lambda text: one_of("FWD_D", "FWD_I", "BWD_DW")(text.upper()),
        "An RNN's pass, in place of --dir: FWD_D (training), FWD_I or BWD_DW.",
    )
    direction: str = _option(
        "left2right",
        one_of("left2right", "right2left", "concat", "sum"),
        "An RNN's way through time: left2right, right2left, concat or sum.",
    )
    activation: str = _option("relu", _activation, "A plain RNN's: relu, tanh or logistic.")
    with_peephole: str = _option("", _switch("false"), "true: an LSTM's gates see its cell state.")
    with_projection: str = _option("", _switch("false"), "true: an LSTM projects h to dic units.")
    layers: int = _option(0, parse_count, "An RNN's layers; 0 keeps the problem's own.", "l")
    steps: int = _option(0, parse_count, "An RNN's steps; 0 keeps the problem's own.", "t")
    alpha: float = _option(0.0, parse_number, "An eltwise algorithm's alpha.")
    beta: float = _option(0.0, parse_number, "An eltwise algorithm's beta.")
    p: float = _option(1.0, parse_number, "The power of a reduction's norm.")
    eps: float = _option(0.0, parse_number, "What keeps a reduction's norm from 0.")
    axis: int = _option(1, parse_count, "The axis of a softmax, shuffle or concat.")
    group: int = _option(1, parse_count, "The size of a shuffle's groups.")
    flags: str = _option(
        "",
        _flags,
        "A normalization's: G (global statistics), C (scale), H (shift), S (both in one tensor), "
        "R (ReLU), A (add and ReLU), M (RMS). An RNN's: O (overwrite the gradients).",
    )
    scales: str = _option(
        "1:1", _colon_list(parse_number), "A sum's scales, one for each source, such as 1:0.5."
    )
    post_ops: str = _option(
        "", _post_ops, "Chains such as sum+clip:0:6 or add:f32:per_oc, or none.", "attr-post-ops"
    )
    attr_scales: str = _option("", _quantities, "Scales, such as src:common:0.5+wei:per_oc.")
    attr_zero_points: str = _option("", _quantities, "Zero points, such as src:common:3.")
    attr_fpmath: str = _option(
        "", _fpmath, "The math mode: strict, bf16, f16, tf32 or any, with :true for integers too."
    )
    inplace: str = _option("", _switch("false"), "true: the result overwrites the first input.")
    mb: int = _option(0, parse_count, "Batch sizes; 0 keeps the problem's own.")
    layout: str = _option(
        "any",
        one_of("any", "plain", "last"),
        "any (each library chooses), plain (C order) or last (channels last).",
    )
    tag: str = _option(
        "", _colon_list(_tag), "The data's format tag, for a primitive without weights."
    )
    stag: str = _option("", _colon_list(_tag), "Each source's format tag, in place of --layout.")
    wtag: str = _option("", _tag, "The weights' format tag.")
    dtag: str = _option("", _tag, "The destination's format tag.")
    stat_tag: str = _option("", _tag, "The format tag of a layer normalization's statistics.")
    strides: str = _option("", _strides, "Each tensor's strides, in place of a tag: 8x1::12x1.")
    trivial_strides: str = _option("", _switch("true"), "false: gaps follow an RNN's rows of data.")
    dtype: str = _option(
        "f32",
        notation.parse_types,
        "f32, f64, bf16, f16, u8 (or int8), s8, s32, or SRC:WEIGHTS:DST such as f32:s4:f32.",
        "cfg",
        "dt",
    )
    sdt: str = _option("", _colon_list(_data_type), "Each source's type, in place of --dtype.")
    ddt: str = _option("", _data_type, "The destination's type, in place of --dtype.")
    bia_dt: str = _option("", _bias_type, "The type of a bias, or undef for none.")
    bia_mask: str = _option(
        "", lambda text: str(parse_count(text)), "A bit for each dim that a matmul's bias has."
    )

    # A problem that sets one of these is skipped.
    attr_acc_mode: str = _lacking("a chosen type of sums", _unless("strict|relaxed|any"))
    attr_dropout: str = _lacking("dropout", _unless("0"))
    attr_precomputed_reductions: str = _lacking("precomputed reductions", str)
    attr_rounding_mode: str = _lacking("stochastic rounding", _unless(r"(\w+:environment\+?)+"))
    buffer_prefix: str = _lacking("data from files", str)
    cold_cache: str = _lacking("timing with cold caches", _unless("none"))
    cross_engine: str = _lacking("reorders to or from a GPU", _unless("none"))
    encoding: str = _lacking("sparse tensors", _unless(":*"))
    grouped: str = _lacking("grouped matmul", str)
    oflag: str = _lacking("weights with compensation", _unless("none"))
    runtime_dims_masks: str = _lacking(
        "a benchmark of dims given at run time", _unless("[0:]+"), "runtime-dim-mask"
    )
    skip_nonlinear: str = _lacking("RNNs without their activations", _switch("false"))
    ss_dt: str = _lacking("scale and shift in a narrow type", _unless("f32"))

    def with_values(self) -> dict[str, Any]:
        """The fields that are not empty or 0. An axis of 0 is a real value, so it is kept."""
        return {name: value for name, value in vars(self).items() if value or name == "axis"}

    def changed(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        return {
            name: value for name, value in vars(self).items() if value != getattr(Settings, name)
        }


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}
SPELLINGS = {
    spelling: name
    for name, option in OPTIONS.items()
    for spelling in (name.replace("_", "-"), name, *option.aliases)
}


def parse_option(spelling: str, text: str) -> dict[str, tuple[Any, ...]]:
    """The values that `--spelling=text` lists, by field. An ignored option gives none."""
    if spelling in IGNORED:
        return {}
    name = SPELLINGS[spelling]
    return {name: notation.parse_list(text, OPTIONS[name].parse_value)}


def flag_of(name: str) -> str:
    """The option that sets a field of `Settings`."""
    return f"--{name.replace('_', '-')}"
