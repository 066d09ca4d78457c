"""What the sums of products share: three types, int8's scales, and post-ops."""

import math

import numpy as np

from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.attributes import Masked, masked_dims
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.cli.problems.types import INTEGERS, product_types

# Without VNNI, oneDNN saturates each sum of two products at 16 bits, and under an s8 source it
# halves the weights. Even weights up to this size come through both unharmed.
LARGEST_WEIGHT = 62
TYPICAL_PRODUCT = 4000
TYPICAL_RESULT = 32
# The same, for the small values that go with stated scales.
LARGEST_SMALL, TYPICAL_SMALL_PRODUCT = 7, 9


class Product(Problem):
    options = frozenset(
        {"dir", "mb", "layout", "stag", "wtag", "dtag", "strides", "dtype", "bia_dt"}
    )
    type_counts = (1, 3)
    strided = ("src", "weights", "dst")

    @property
    def types(self) -> dict[str, str]:
        src, weights, dst = product_types(self.settings.dtype)
        bias = "f32" if dst in INTEGERS else dst
        if self.settings.bia_dt not in ("", "undef"):
            bias = self.settings.bia_dt
        return {"src": src, "weights": weights, "bias": bias, "dst": dst}

    def has_bias(self, by_direction: bool) -> bool:
        """`--bia-dt` decides, but cannot take away the bias that benchdnn's direction names."""
        if not self.settings.bia_dt or self.settings.dir in ("FWD_B", "BWD_WB"):
            return by_direction
        return self.settings.bia_dt != "undef"

    @property
    def is_int8(self) -> bool:
        return self.types["src"] in INTEGERS

    def scales(self) -> dict[str, Masked]:
        """int8 gets one for each channel, such that few results saturate, unless dst is s32."""
        dst = self.outputs.get("dst")
        if self.settings.attr_scales or not self.is_int8 or not dst or dst.dtype == "s32":
            return super().scales()
        mask = self.per_oc_mask("weights")
        dims = masked_dims(self.inputs["weights"].dims, mask)
        scale = TYPICAL_RESULT / TYPICAL_PRODUCT / math.sqrt(self.terms or 1)
        values = np.linspace(scale / 2, scale, math.prod(dims), dtype=np.float32)
        return {"weights": Masked(mask, values.reshape(dims))}

    @property
    def terms(self) -> int:
        """How many products make one result."""
        return math.prod(self.inputs["weights"].dims) // (self.outputs["dst"].dims[1] or 1)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        dims, dtype = self.inputs[name].dims, self.inputs[name].dtype
        needs_small_results = self.types["dst"] in ("s8", "u8") or self.post_ops
        if self.is_int8 and self.settings.attr_scales and needs_small_results:
            return self._small_values(name, rng)
        if self.is_int8 and name == "weights":
            half = LARGEST_WEIGHT // 2
            return np.asarray(2 * rng.integers(-half, half, dims, np.int8, endpoint=True))
        if self.is_int8 and name == "bias" and dtype not in ("s8", "u8"):
            return rng.integers(-4 * TYPICAL_PRODUCT, 4 * TYPICAL_PRODUCT, dims)
        return super().random_values(name, rng)

    def _small_values(self, name: str, rng: np.random.Generator) -> Array:
        """The scales are stated, so the data must not saturate dst or drown out the post-ops."""
        tensor = self.inputs[name]
        if name != "weights":
            low = 0 if tensor.dtype == "u8" else -LARGEST_SMALL
            return rng.integers(low, LARGEST_SMALL, tensor.dims, np.int8, endpoint=True)
        gain = 1.0
        for argument, (_, scales) in self.attributes.scales.items():
            typical = float(np.abs(scales).mean()) or 1.0
            gain = gain / typical if argument == "dst" else gain * typical
        wanted_terms = max((TYPICAL_RESULT / TYPICAL_SMALL_PRODUCT / gain) ** 2, 1)
        is_kept = rng.random(tensor.dims, np.float32) < wanted_terms / (self.terms or 1)
        return np.where(is_kept, rng.choice(np.array([-2, 2], np.int8), tensor.dims), 0)

    def centred(self, inputs: Arrays) -> Arrays:
        return {name: self.attributes.centred(name, values) for name, values in inputs.items()}

    def onednn_inputs(self, inputs: Arrays) -> Arrays:
        """Version 3 adds the bias after the scales."""
        scales, bias = self.attributes.output_scales, self.inputs.get("bias")
        if scales is None or not bias:
            return inputs
        scaled = inputs["bias"] * (scales.ravel() if len(bias.dims) == 1 else scales)
        if scaled.shape != bias.dims or bias.dtype in INTEGERS:
            raise PeerError("it adds the bias after the scales, and this one cannot be scaled")
        return inputs | {"bias": bias.array(scaled)}
