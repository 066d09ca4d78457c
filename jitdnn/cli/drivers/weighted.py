"""What inner product, convolution and deconvolution share: weights, bias and three directions."""

import math
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jitdnn
from jitdnn import prop_kind
from jitdnn.cli.drivers.product import Product
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import Dims
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor


class Direction(NamedTuple):
    name: str
    has_bias: bool
    prop: prop_kind | None = None


DIRECTIONS = {
    "fwd": Direction("forward", True, prop_kind.forward_training),
    "bwd_d": Direction("backward_data", False),
    "bwd_w": Direction("backward_weights", True),
    "FWD_B": Direction("forward", True, prop_kind.forward_training),
    "FWD_D": Direction("forward", False, prop_kind.forward_training),
    "FWD_I": Direction("forward", False, prop_kind.forward_inference),
    "BWD_D": Direction("backward_data", False),
    "BWD_W": Direction("backward_weights", False),
    "BWD_WB": Direction("backward_weights", True),
}

# Each direction's tensors in the order of its descriptor, and which of them it writes.
SIGNATURES = {
    "forward": (("src", "weights", "bias", "dst"), ("dst",)),
    "backward_data": (("diff_src", "weights", "diff_dst"), ("diff_src",)),
    "backward_weights": (
        ("src", "diff_weights", "diff_bias", "diff_dst"),
        ("diff_weights", "diff_bias"),
    ),
}


class Weighted(Product):
    kind: ClassVar[str]
    """How the primitives' names begin, in jitdnn and in oneDNN."""
    references: ClassVar[ModuleType]

    @property
    def direction(self) -> Direction:
        return DIRECTIONS[self.settings.dir]

    def set_tensors(self, src: Dims, weights: Dims, dst: Dims) -> None:
        self.require("dir", DIRECTIONS)
        settings, types = self.settings, self.types
        channel_axis = 2 if len(weights) > len(src) else 1  # Groups come first.
        roles = {
            "src": Tensor(src, types["src"], settings.stag or settings.layout),
            "weights": Tensor(
                weights, types["weights"], settings.wtag or settings.layout, channel_axis
            ),
            "dst": Tensor(dst, types["dst"], settings.dtag or settings.layout),
        }
        if self.has_bias(self.direction.has_bias):
            roles["bias"] = Tensor(dst[1:2], types["bias"], "plain")
        names, written = SIGNATURES[self.direction.name]
        self.inputs, self.outputs = {}, {}
        for name in names:
            if tensor := roles.get(name.removeprefix("diff_")):
                (self.outputs if name in written else self.inputs)[name] = tensor

    def per_oc_mask(self, name: str) -> int:
        if name != "weights":
            return 0b10
        return 0b11 if len(self.inputs[name].dims) > len(self.inputs["src"].dims) else 0b1

    def on_dst(self, name: str, scales: Array) -> Array | None:
        dims = self.outputs["dst"].dims
        axis = 1 if name == "weights" else 0
        leading = scales.shape[: self.per_oc_mask("weights").bit_length() if axis else 1]
        if scales.size != math.prod(leading) or scales.size not in (1, dims[axis]):
            return None
        return scales.reshape([scales.size if dim == axis else 1 for dim in range(len(dims))])

    def desc_arguments(self, direction: str, descs: dict[str, Any]) -> list[Any]:
        """What follows the prop kind in a descriptor, in jitdnn and in oneDNN."""
        names, _ = SIGNATURES[direction]
        return [descs.get(name) for name in names]

    def onednn_arguments(self, direction: str, descs: dict[str, Any]) -> list[Any]:
        return self.desc_arguments(direction, descs)

    @property
    def primitive(self) -> Any:
        return getattr(jitdnn, f"{self.kind}_{self.direction.name}")

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        arguments = self.desc_arguments(self.direction.name, self.descs)
        prop = [self.direction.prop] if self.direction.prop else []
        desc = self.primitive.desc(*prop, *arguments)
        return self.primitive.primitive_desc(desc, attr, engine)

    def reference(self, inputs: Arrays, **keywords: Any) -> Arrays:
        results = getattr(self.references, self.direction.name)(**self.centred(inputs), **keywords)
        results = results if isinstance(results, tuple) else (self.attributes.epilogue(results),)
        return dict(zip(self.outputs, results, strict=False))  # diff_bias may be unwanted.

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        name, _, prop = self.direction
        roles = {tensor.removeprefix("diff_"): desc for tensor, desc in descs.items()}
        forward = library.primitive_desc(
            f"{self.kind}_forward",
            prop or prop_kind.forward_training,
            *self.onednn_arguments("forward", roles),
            attr=self.attributes.onednn(library),
        )
        if name == "forward":
            return forward
        arguments = self.onednn_arguments(name, descs)
        return library.primitive_desc(f"{self.kind}_{name}", *arguments, forward)
