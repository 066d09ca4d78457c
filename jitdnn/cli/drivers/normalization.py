"""`bnorm` and `lnorm`: problems such as `mb32ic64ih56eps1e-5` and `8x128x768`."""

from dataclasses import replace
from typing import Any

import numpy as np

from jitdnn import normalization_flags, prop_kind
from jitdnn.cli.drivers.memory_bound import Differentiable
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import Dims, format_pairs, take_numbers, wide_type
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.reference import normalization

EPSILON = 1 / 16  # benchdnn's default.
FLAGS = {
    "G": normalization_flags.use_global_stats,
    "S": normalization_flags.use_scale_shift,
    "R": normalization_flags.fuse_norm_relu,
}
LACKING_FLAGS = {
    "C": "a scale without a shift",
    "H": "a shift without a scale",
    "A": "a normalization fused with an addition",
    "M": "RMS normalization",
}


class Normalization(Differentiable):
    options = Differentiable.options | {"flags", "inplace"}
    backward_reads = ("src", "mean", "variance", "scale_shift")

    @property
    def statistics_tag(self) -> str:
        return "" if self.settings.stat_tag in ("any", "undef") else self.settings.stat_tag

    def add_statistics(self, dims: Dims, channels: int, epsilon: float) -> None:
        """Add the tensors and parameters that `--flags` asks for, beside src and dst."""
        letters, flags = self.settings.flags, normalization_flags.none
        for letter in letters:
            if letter in FLAGS:
                flags |= FLAGS[letter]
            elif letter in LACKING_FLAGS:
                self.lacks(f"{LACKING_FLAGS[letter]} (--flags={letter})")
            else:
                raise BadInputError(f"--flags: {letter} applies to rnn, not to {self.driver}")
        self.parameters = {"epsilon": epsilon, "flags": flags}
        statistic = Tensor(dims, wide_type(self.src.dtype), self.statistics_tag or "plain")
        if "G" in letters:
            self.inputs.update(mean=statistic, variance=statistic)
        elif self.prop is not prop_kind.forward_inference:
            self.outputs.update(mean=statistic, variance=statistic)
        if "S" in letters:
            self.inputs["scale_shift"] = Tensor((2, channels), statistic.dtype, "plain")
        elif self.is_backward:
            self.prop = prop_kind.backward_data

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        statistics = descs.get("mean") if self.statistics_tag else None
        return super().arguments(descs) | {"statistics": statistics}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """A variance is positive, and a mean near 0 could not be checked by its relative error."""
        offset = {"src": 0.25, "variance": 1.0}.get(name, 0.0)
        return super().random_values(name, rng) + offset

    def compute(self, inputs: Arrays) -> Any:
        letters, src, scale_shift = self.settings.flags, inputs["src"], inputs.get("scale_shift")
        kind, epsilon = self.kind.removesuffix("_normalization"), self.parameters["epsilon"]
        setup = {"kind": kind, "epsilon": epsilon, "relu": "R" in letters}
        mean, variance = (inputs["mean"], inputs["variance"]) if "G" in letters else (None, None)
        dst, mean, variance = normalization.forward(src, mean, variance, scale_shift, **setup)
        if not self.is_backward:
            return dst, mean, variance
        arguments = src, mean, variance, inputs["diff_dst"], scale_shift
        return normalization.backward(*arguments, global_stats="G" in letters, **setup)


class BatchNormalization(Normalization):
    driver = "bnorm"
    kind = "batch_normalization"

    def parse(self, sizes: str) -> None:
        sizes, numbers = take_numbers(sizes, eps=EPSILON)
        image, _ = self.parse_image(sizes)
        self.text = format_pairs(image | numbers)
        self.set_data(tuple(image.values()))
        self.add_statistics((image["ic"],), image["ic"], numbers["eps"])


class LayerNormalization(Normalization):
    driver = "lnorm"
    kind = "layer_normalization"
    options = Normalization.options | {"stat_tag"}

    def parse(self, sizes: str) -> None:
        if "R" in self.settings.flags:
            raise BadInputError("--flags: R applies to bnorm, not to lnorm")
        dims = self.parse_shape(sizes)
        if len(dims) < 2:
            self.lacks("a lnorm of one dim")
            return
        self.operand_axis = len(dims) - 1
        self.set_data(dims)
        self.inputs["src"] = self.outputs["dst"] = replace(self.src, channel_axis=len(dims) - 1)
        self.add_statistics(dims[:-1], dims[-1], EPSILON)
