"""benchdnn's notation for a chain of post-ops, such as `sum:0.5+clip:0:6`."""

from typing import NamedTuple

import jitdnn
from jitdnn import algorithm
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import parse_number
from jitdnn.reference import eltwise
from jitdnn.reference.values import Values

ELTWISE = {name: algorithm[f"eltwise_{name}"] for name in eltwise.NAMES} | {
    "brelu": algorithm.eltwise_bounded_relu,
    "srelu": algorithm.eltwise_soft_relu,
    "gelu_tanh": algorithm.eltwise_gelu,
}
PREVIOUS_DST, PREVIOUS_INTEGER_DST = 0.25, 5
"""What dst holds before a checked call that has a sum."""


class PostOp(NamedTuple):
    activation: algorithm | None
    """None for a sum, whose scale is `alpha`."""
    alpha: float = 0.0
    beta: float = 0.0


Chain = tuple[PostOp, ...]


def parse_chain(text: str) -> Chain:
    return tuple(map(_parse_post_op, text.split("+"))) if text else ()


def _parse_post_op(text: str) -> PostOp:
    name, *parameters = text.split(":")
    numbers = [parse_number(each) for each in parameters]
    if name == "sum" and len(numbers) <= 1:
        return PostOp(None, *numbers or [1.0])
    if name in ELTWISE and len(numbers) <= 2:
        return PostOp(ELTWISE[name], *numbers)
    raise BadInputError(
        f"got {text!r}, expected sum[:SCALE], or NAME[:ALPHA[:BETA]] "
        f"with one of {', '.join(ELTWISE)}"
    )


def attributes(chain: Chain) -> jitdnn.primitive_attr:
    ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    for activation, alpha, beta in chain:
        if activation:
            ops.append_eltwise(1.0, activation, alpha, beta)
        else:
            ops.append_sum(alpha)
    attr.set_post_ops(ops)
    return attr


def apply_chain(chain: Chain, values: Values, previous: float) -> Values:
    """The reference."""
    for activation, alpha, beta in chain:
        if activation:
            values = eltwise.forward(activation.name.removeprefix("eltwise_"), values, alpha, beta)
        else:
            values = values + alpha * previous
    return values
