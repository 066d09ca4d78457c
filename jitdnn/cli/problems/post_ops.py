"""benchdnn's notation for post-ops, scales and zero points."""

import functools
import re
from typing import NamedTuple

from jitdnn import algorithm
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import ANY_TYPE, FOREIGN, NUMBER, Dims, parse_dims, parse_number
from jitdnn.reference import eltwise

ELTWISE = {name: algorithm[f"eltwise_{name}"] for name in eltwise.NAMES} | {
    "brelu": algorithm.eltwise_bounded_relu,
    "srelu": algorithm.eltwise_soft_relu,
    "gelu_tanh": algorithm.eltwise_gelu,
}
ELTWISE |= {
    f"{name}_dst": algorithm[f"eltwise_{name}{eltwise.SUFFIX}"] for name in eltwise.USING_DST
}
COMPARISONS = "ge", "gt", "le", "lt", "eq", "ne"
BINARY = {
    name: algorithm[f"binary_{name}"]
    for name in ("add", "sub", "mul", "div", "min", "max", *COMPARISONS, "select")
}

_POLICY = "(?:common|host_scalar|per_oc|per_ocic|per_tensor|per_dim_[0-9]{1,9}|[0-9]{1,4})"
_ARGUMENTS = {"src0": "src", "src1": "src_1", "wei": "weights"}


class PostOp(NamedTuple):
    kind: algorithm = algorithm.undef
    """`undef` for a sum, whose scale is `alpha`."""
    alpha: float = 0.0
    beta: float = 0.0
    dtype: str = ""
    """The type of a binary operation's operand, or that in which a sum reads dst."""
    policy: str = "common"
    tag: str = "any"
    lacking: str = ""
    """What jitdnn would need to run it."""
    condition: "PostOp | None" = None
    """The type, policy and tag of a select's second operand."""

    @property
    def is_sum(self) -> bool:
        return self.kind is algorithm.undef

    @property
    def is_binary(self) -> bool:
        return self.kind in BINARY.values()


class Quantity(NamedTuple):
    """The scales or the zero points of one argument."""

    argument: str
    policy: str
    value: float | None
    dtype: str
    """Empty for the default."""
    groups: Dims
    lacking: str


@functools.lru_cache(maxsize=256)
def parse_chain(text: str) -> tuple[PostOp, ...]:
    """Such as `sum:0.5+clip:0:6+add:f32:per_oc`."""
    return tuple(op for entry in _entries(text) for op in _parse_entry(entry))


def _entries(text: str) -> list[str]:
    """The parts between plus signs, except the one within a number such as `1e+9`."""
    return re.split(r"\+(?![0-9])", text) if text else []


def _parse_entry(text: str) -> list[PostOp]:
    """A sum's zero point and an activation's scale each become a `linear` after it."""
    name, *parameters = text.lower().split(":")
    name = "dw" if name.startswith("dw_") else re.sub("^(eltwise|binary)_", "", name)
    if name in ("prelu", "dw") or name.endswith("_inplace"):
        return [PostOp(lacking=f"the post-op {name}")]
    if name == "select":
        return [_parse_select(text)]
    if name in BINARY:
        operand = rf"\w+:({ANY_TYPE})(?::({_POLICY})(?::([A-Za-z0-9]+))?)?"
        if not (match := re.fullmatch(operand, text)):
            raise BadInputError(
                f"got {text!r}, expected {name}:TYPE[:POLICY[:TAG]], such as {name}:f32:per_oc"
            )
        return [_binary(name, *match.groups())]
    dtype = ":".join(parameters[2:])
    if name == "sum" and (not dtype or re.fullmatch(ANY_TYPE, dtype)):
        scale, zero_point = _numbers(parameters[:2], 1, 0)
        shift = [PostOp(algorithm.eltwise_linear, 1, -scale * zero_point)] if zero_point else []
        return [PostOp(alpha=scale, dtype=dtype), *shift]
    if (kind := ELTWISE.get(name)) and len(parameters) <= 3:
        alpha, beta, scale = _numbers(parameters, 0, 0, 1)
        scaling = [PostOp(algorithm.eltwise_linear, scale)] if scale != 1 else []
        return [PostOp(kind, alpha, beta), *scaling]
    raise BadInputError(
        f"got {text!r}, expected sum[:SCALE], NAME[:ALPHA[:BETA]] with one of "
        f"{', '.join(ELTWISE)}, or NAME:TYPE[:POLICY[:TAG]] with one of {', '.join(BINARY)}"
    )


def _binary(name: str, dtype: str, policy: str | None, tag: str | None) -> PostOp:
    lacking = f"the type {dtype}" if dtype in FOREIGN else ""
    policy, tag = policy or "common", tag or "any"
    return PostOp(BINARY[name], dtype=dtype, policy=policy, tag=tag, lacking=lacking)


def _parse_select(text: str) -> PostOp:
    """The condition is s8. Unless it has a policy, it has dst's dims, which oneDNN needs."""
    layout = rf"({_POLICY})(?:\.([A-Za-z0-9]+))?"
    if not (match := re.fullmatch(rf"\w+:({ANY_TYPE})(?:\.{layout})?(?::{layout})?", text)):
        raise BadInputError(
            f"got {text!r}, expected select:TYPE[.POLICY[.TAG]][:POLICY[.TAG]], "
            "such as select:f32.per_oc"
        )
    condition = _binary("select", "s8", match[4] or "per_tensor", match[5])
    return _binary("select", match[1], match[2], match[3])._replace(condition=condition)


def _numbers(given: list[str], *defaults: float) -> list[float]:
    return [*map(parse_number, given), *map(float, defaults[len(given) :])]


@functools.lru_cache(maxsize=256)
def parse_quantities(text: str) -> tuple[Quantity, ...]:
    """Such as `src:common:0.25+wei:per_oc`."""
    return tuple(map(_parse_quantity, _entries(text)))


def _parse_quantity(text: str) -> Quantity:
    match = re.fullmatch(
        rf"(src[01]?|wei|dst|msrc[0-9]{{1,4}}|attr_post_op_dw_\w+):({_POLICY}|mx|dynamic_fp)"
        rf"(?::({NUMBER})\*?)?(?::({ANY_TYPE})(?::([1-9][0-9]*(?:x[1-9][0-9]*)*))?)?",
        text,
    )
    if not match:
        raise BadInputError(
            f"got {text!r}, expected ARGUMENT:POLICY[:VALUE][:TYPE[:GROUPS]], "
            "such as src:common:2 or wei:per_ocic:f16:32x1"
        )
    argument, policy, value, dtype, groups = match.groups()
    lacking = ""
    if policy in ("mx", "dynamic_fp"):
        lacking = "scales that the primitive computes"
    elif dtype in FOREIGN:
        lacking = f"scales or zero points in {dtype}"
    argument = _ARGUMENTS.get(argument, argument.replace("msrc", "multiple_src_"))
    number, sizes = parse_number(value) if value else None, parse_dims(groups) if groups else ()
    return Quantity(argument, policy, number, dtype or "", sizes, lacking)


def mask_of(policy: str, rank: int, channel_axis: int) -> int:
    """Bit d is set if each index of dim d has a number of its own."""
    if policy.isdigit():
        mask = int(policy)
    elif policy.startswith("per_dim_"):
        mask = sum(1 << int(dim) for dim in set(policy.removeprefix("per_dim_")))
    else:
        mask = {"per_oc": 1 << channel_axis, "per_ocic": 0b11, "per_tensor": -1}.get(policy, 0)
    return mask % (1 << rank)
