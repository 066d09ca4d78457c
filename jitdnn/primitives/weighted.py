"""What the layers with weights and a bias share across their three directions."""

from dataclasses import dataclass
from typing import ClassVar

from jitdnn.codegen.view import View
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import prop_kind
from jitdnn.kernels.steps import Sum
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive_desc import PrimitiveDesc


@dataclass(frozen=True)
class Roles:
    """What one direction calls the layer's four tensors, and which it reads and writes."""

    direction: prop_kind
    src: str
    weights: str
    bias: str
    dst: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def descs(self, desc: OperationDesc) -> list[MemoryDesc]:
        names = self.src, self.weights, self.bias, self.dst
        return [desc._get(name) for name in names]


FORWARD = Roles(
    prop_kind.forward,
    *("src", "weights", "bias", "dst"),
    inputs=("src", "weights", "bias"),
    outputs=("dst",),
)
BACKWARD_DATA = Roles(
    prop_kind.backward_data,
    *("diff_src", "weights", "bias", "diff_dst"),
    inputs=("diff_dst", "weights"),
    outputs=("diff_src",),
)
BACKWARD_WEIGHTS = Roles(
    prop_kind.backward_weights,
    *("src", "diff_weights", "diff_bias", "diff_dst"),
    inputs=("src", "diff_dst"),
    outputs=("diff_weights", "diff_bias"),
)


class WeightedPrimitiveDesc(PrimitiveDesc):
    _roles: ClassVar[Roles]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if roles := vars(cls).get("_roles"):
            cls._inputs, cls._outputs, cls._direction = roles.inputs, roles.outputs, roles.direction
            cls._takes_post_ops = roles is FORWARD
            cls._takes_zero_points = ("src", "weights", "dst") * (roles is FORWARD)


def spatial_axes(rank: int) -> list[str]:
    """The names of the axes that follow batch and channel in a tensor of this rank."""
    return ["depth", "height", "width"][5 - rank :]


def plan_bias_gradient(lowering: Lowering, diff_dst: View, diff_bias: View | None) -> None:
    if diff_bias is None:
        return
    if elements := lowering.elements(diff_dst):
        lowering.add(Sum(diff_dst, diff_bias), cycles=elements / 4)
    else:
        lowering.copy(None, diff_bias)
