"""What the sums of products share: src, weights, bias and dst, and the data and scales of int8."""

import math

import numpy as np

from jitdnn import fpmath_mode
from jitdnn.cli.problems.attributes import Masked, masked_dims
from jitdnn.cli.problems.notation import INTEGERS, NIBBLES, Dims, product_types
from jitdnn.cli.problems.problem import LIMITS, Problem
from jitdnn.cli.problems.tensor import Array, Tensor

# Without VNNI, oneDNN saturates each sum of two products at 16 bits, and under an s8 source it
# halves the weights. Even weights up to this size come through both unharmed.
LARGEST_WEIGHT = 62
TYPICAL_PRODUCT = 4000
TYPICAL_RESULT = 32
# These are for the small values that go with stated scales.
LARGEST_SMALL_SOURCE = 7
TYPICAL_SMALL_PRODUCT = 9


class Product(Problem):
    options = frozenset(
        {"dir", "mb", "layout", "stag", "wtag", "dtag", "strides", "dtype", "bia_dt"}
    )
    directions = ("fwd", "bwd_d", "bwd_w", "FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB")
    type_counts = (1, 3)
    strided = ("src", "weights", "dst")
    products_per_result: int
    output_axis = 1
    """dst's axis of output channels."""

    def set_tensors(self, src: Dims, weights: Dims, bias: Dims, dst: Dims, layout: str) -> None:
        settings = self.settings
        src_type, weights_type, dst_type = product_types(settings.dtype)
        channel_axis = 2 if len(weights) > len(src) else 1  # Groups come first.
        self.is_int8 = src_type in INTEGERS and weights_type not in NIBBLES
        self.is_weight_only = src_type not in INTEGERS and weights_type in INTEGERS
        self.inputs = {
            "src": Tensor(src, src_type, settings.stag or layout),
            "weights": Tensor(weights, weights_type, settings.wtag or layout, channel_axis),
        }
        self.outputs = {"dst": Tensor(dst, dst_type, settings.dtag or layout)}
        # FWD_B and BWD_WB always have a bias. fwd and bwd_w have one unless it is `undef`.
        by_default = settings.dir in ("fwd", "bwd_w") and not settings.bia_dt
        if settings.bia_dt not in ("", "undef"):
            self.inputs["bias"] = Tensor(bias, settings.bia_dt, "plain")
        elif by_default or settings.dir in ("FWD_B", "BWD_WB"):
            self.inputs["bias"] = Tensor(bias, "f32" if dst_type in INTEGERS else dst_type, "plain")

    @property
    def fpmath(self) -> tuple[fpmath_mode, bool]:
        """Floats times integer weights can mean nothing else, so they need no --attr-fpmath."""
        if self.is_weight_only and not self.settings.attr_fpmath:
            return fpmath_mode.strict, True
        return super().fpmath

    @property
    def tolerance(self) -> float:
        """Any mode but strict lets a library round both factors."""
        is_strict = self.fpmath[0] is fpmath_mode.strict
        return super().tolerance if is_strict else max(super().tolerance, 2 * LIMITS["bf16"])

    @property
    def has_default_scales(self) -> bool:
        """An s32 dst takes the bare sums."""
        dst = self.outputs.get("dst")
        return bool(self.is_int8 and dst and dst.dtype != "s32" and not self.settings.attr_scales)

    @property
    def output_scale_mask(self) -> int | None:
        """Stored tuning records and exported functions rely on the default scales being fixed."""
        has_usual_bias = not (self.settings.bia_dt or self.settings.bia_mask)
        if self.has_default_scales and has_usual_bias and self.scales()["weights"].values.size:
            return 1 << self.output_axis
        return None

    def scales(self) -> dict[str, Masked]:
        """By default int8 gets one for each channel, such that few results saturate."""
        if not self.has_default_scales:
            return super().scales()
        mask = self.mask("weights", "per_oc")
        dims = masked_dims(self.inputs["weights"].dims, mask)
        scale = TYPICAL_RESULT / TYPICAL_PRODUCT / math.sqrt(self.products_per_result or 1)
        values = np.linspace(scale / 2, scale, math.prod(dims), dtype=np.float32)
        return {"weights": Masked(mask, values.reshape(dims))}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        if not self.is_int8:
            return super().random_values(name, rng)
        dims, dtype = self.inputs[name].dims, self.inputs[name].dtype
        if self.settings.attr_scales and (self.result_type in ("s8", "u8", "f16") or self.post_ops):
            return self._small_values(name, rng)
        if name == "weights":
            half = LARGEST_WEIGHT // 2
            return np.asarray(2 * rng.integers(-half, half, dims, np.int8, endpoint=True))
        if name == "bias" and (self.attributes.scales or dtype not in ("s8", "u8")):
            is_narrow = self.has_default_scales and self.output_scale_mask is None
            size = TYPICAL_RESULT if is_narrow or dtype in ("s8", "u8") else 4 * TYPICAL_PRODUCT
            return rng.integers(0 if dtype == "u8" else -size, size, dims)
        return super().random_values(name, rng)

    def _small_values(self, name: str, rng: np.random.Generator) -> Array:
        """The scales are stated, so the data must not saturate dst or drown out the post-ops."""
        tensor = self.inputs[name]
        if name != "weights":
            low = 0 if tensor.dtype == "u8" else -LARGEST_SMALL_SOURCE
            return rng.integers(low, LARGEST_SMALL_SOURCE, tensor.dims, np.int8, endpoint=True)
        gain = 1.0
        for argument, scales in self.attributes.scales.items():
            typical = float(np.abs(scales.spread).mean()) or 1.0
            gain = gain / typical if argument == "dst" else gain * typical
        # A sum of n random products grows as the root of n, so all weights but n are zero.
        nonzero = max((TYPICAL_RESULT / TYPICAL_SMALL_PRODUCT / gain) ** 2, 1)
        is_kept = rng.random(tensor.dims, np.float32) < nonzero / (self.products_per_result or 1)
        return np.where(is_kept, rng.choice(np.array([-2, 2], np.int8), tensor.dims), 0)
