"""What the sums of products share: three types, int8's scales, and post-ops."""

import functools
import math
from typing import Any

import numpy as np

import jitdnn
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.post_ops import apply_chain, attributes
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.cli.problems.types import INTEGERS, product_types
from jitdnn.reference.values import Values

# Without VNNI, oneDNN saturates each sum of two products at 16 bits, and under an s8 source it
# halves the weights. Even weights up to this size come through both unharmed.
LARGEST_WEIGHT = 62
TYPICAL_PRODUCT = 4000
TYPICAL_RESULT = 32


class Product(Problem):
    options = frozenset({"dir", "mb", "layout", "stag", "wtag", "dtag", "dtype", "post_ops"})
    mixes_types = True
    channel_axis = 1
    """dst's axis of output channels."""

    @property
    def types(self) -> dict[str, str]:
        src, weights, dst = product_types(self.settings.dtype)
        bias = "f32" if dst in INTEGERS else dst
        return {"src": src, "weights": weights, "bias": bias, "dst": dst}

    @property
    def is_int8(self) -> bool:
        return self.types["src"] in INTEGERS

    @property
    def onednn_scale_mask(self) -> int:
        """oneDNN scales the weights, so this has a bit for each of their axes of outputs."""
        weights, dst = self.inputs["weights"], self.outputs["dst"]
        return 0b11 if len(weights.dims) > len(dst.dims) else 0b1

    @functools.cached_property
    def output_scales(self) -> Array | None:
        """One for each channel, such that few results saturate. An s32 dst takes the bare sums."""
        dst = self.outputs.get("dst")
        if not self.is_int8 or not dst or dst.dtype == "s32":
            return None
        channels = dst.dims[self.channel_axis]
        scale = TYPICAL_RESULT / TYPICAL_PRODUCT / math.sqrt(self.terms or 1)
        return np.linspace(scale / 2, scale, channels, dtype=np.float32)

    @property
    def terms(self) -> int:
        """How many products make one result."""
        return math.prod(self.inputs["weights"].dims) // (self.outputs["dst"].dims[1] or 1)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        dims = self.inputs[name].dims
        if self.is_int8 and name == "weights":
            half = LARGEST_WEIGHT // 2
            return np.asarray(2 * rng.integers(-half, half, dims, np.int8, endpoint=True))
        if self.is_int8 and name == "bias":
            return rng.integers(-4 * TYPICAL_PRODUCT, 4 * TYPICAL_PRODUCT, dims)
        return super().random_values(name, rng)

    def attributes(self) -> jitdnn.primitive_attr:
        attr = attributes(self.post_ops)
        if (scales := self.output_scales) is not None and scales.size:
            attr.set_output_scales(1 << self.channel_axis, scales)
        return attr

    def epilogue(self, sums: Values) -> Values:
        """The reference for the attributes."""
        if (scales := self.output_scales) is not None:
            sums = sums * scales.reshape(-1, *[1] * (sums.ndim - 1 - self.channel_axis))
        dst = self.outputs.get("dst")
        return apply_chain(self.post_ops, sums, (dst and dst.start) or 0)

    def onednn_product(self, library: Library, name: str, *arguments: Any) -> Handle:
        """A forward primitive descriptor with the attributes."""
        mask = None if self.output_scales is None else self.onednn_scale_mask
        return library.primitive_desc(name, *arguments, post_ops=self.post_ops, scale_mask=mask)

    def onednn_inputs(self, inputs: Arrays) -> Arrays:
        """Version 3 takes the scales with each call, and adds the bias after them."""
        if (scales := self.output_scales) is None:
            return inputs
        changed = {"weights_scales": scales}
        if "bias" in inputs:
            changed["bias"] = self.inputs["bias"].array(inputs["bias"] * scales)
        return inputs | changed
