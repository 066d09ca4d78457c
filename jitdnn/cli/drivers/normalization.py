"""`bnorm`, `gnorm` and `lnorm`: problems such as `mb8ic64ih56`, `g8ic64ih56` and `8x128x768`."""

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
    "C": normalization_flags.use_scale,
    "H": normalization_flags.use_shift,
    "R": normalization_flags.fuse_norm_relu,
    "A": normalization_flags.fuse_norm_add_relu,
    "M": normalization_flags.rms_norm,
}
# The tensor that each of these flags adds.
PARAMETERS = {"S": "scale_shift", "C": "scale", "H": "shift"}
_DRIVER_OF_FLAG = {"R": "bnorm", "A": "bnorm", "M": "lnorm", "O": "rnn"}


class Normalization(Differentiable):
    options = Differentiable.options | {"flags", "inplace"}
    scales_result = True

    @property
    def statistics_tag(self) -> str:
        return "" if self.settings.stat_tag in ("any", "undef") else self.settings.stat_tag

    def check_options(self) -> None:
        super().check_options()
        letters = self.settings.flags
        for letter in letters:
            if (driver := _DRIVER_OF_FLAG.get(letter, self.driver)) != self.driver:
                raise BadInputError(f"--flags: {letter} applies to {driver}, not to {self.driver}")
        if "S" in letters and ("C" in letters or "H" in letters):
            raise BadInputError("--flags: S is both scale and shift, so it excludes C and H")

    def add_statistics(self, dims: Dims, channels: int, epsilon: float) -> None:
        """Add the tensors and parameters that `--flags` asks for, beside src and dst."""
        letters, dtype = self.settings.flags, wide_type(self.src.dtype)
        flags = normalization_flags(sum(FLAGS[letter] for letter in letters))
        self.parameters |= {"epsilon": epsilon, "flags": flags}
        names = ["variance"] if "M" in letters else ["mean", "variance"]
        statistics = dict.fromkeys(names, Tensor(dims, dtype, self.statistics_tag or "plain"))
        if "G" in letters:
            self.inputs |= statistics
        elif self.prop is not prop_kind.forward_inference:
            self.outputs |= statistics
        for letter, name in PARAMETERS.items():
            if letter in letters:
                shape = (2, channels) if letter == "S" else (channels,)
                self.inputs[name] = Tensor(shape, dtype, "plain")
        if "A" in letters:
            self.inputs["src_1"] = self.src
        if self.is_backward and PARAMETERS.keys().isdisjoint(letters):
            self.prop = prop_kind.backward_data

    def turn_backward(self) -> None:
        self.forward_pass = self.with_settings(dir="fwd", inplace="")
        learned = PARAMETERS.values() if self.prop is prop_kind.backward else ()
        reads = "src", "mean", "variance", "scale_shift", "scale"
        self.differentiate(["src", "src_1", *learned], reads)

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        statistics = descs.get("variance") if self.statistics_tag else None
        return super().arguments(descs) | {"statistics": statistics}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """A variance is positive, and a mean near 0 could not be checked by its relative error."""
        offset = {"src": 0.25, "variance": 1.0}.get(name, 0.0)
        return super().random_values(name, rng) + offset

    def compute(self, inputs: Arrays) -> Any:
        letters, src = self.settings.flags, inputs["src"]
        setup = {
            "kind": "rms" if "M" in letters else self.kind.removesuffix("_normalization"),
            "epsilon": self.parameters["epsilon"],
            "groups": self.parameters.get("groups", 1),
            "relu": "R" in letters or "A" in letters,
            "scale_shift": inputs.get("scale_shift"),
            "src_1": inputs.get("src_1", 0),
        }
        if "C" in letters or "H" in letters:
            setup["scale_shift"] = np.broadcast_arrays(
                inputs.get("scale", 1), inputs.get("shift", 0)
            )
        given = (inputs.get("mean"), inputs["variance"]) if "G" in letters else (None, None)
        dst, mean, variance = normalization.forward(src, *given, **setup)
        found = {"dst": dst, "mean": mean, "variance": variance}
        if self.is_backward:
            dx, both, dy = normalization.backward(
                src, mean, variance, inputs["diff_dst"], global_stats="G" in letters, **setup
            )
            found = {"diff_src": dx, "diff_src_1": dy, "diff_scale_shift": both}
            found["diff_scale"], found["diff_shift"] = both
        return tuple(found[name] for name in self.outputs)


class BatchNormalization(Normalization):
    driver = "bnorm"
    kind = "batch_normalization"

    def parse(self, sizes: str) -> None:
        sizes, numbers = take_numbers(sizes, eps=EPSILON)
        image, _ = self.parse_image(sizes)
        self.text = format_pairs(image | numbers)
        self.set_data(tuple(image.values()))
        self.add_statistics((image["ic"],), image["ic"], numbers["eps"])


class GroupNormalization(Normalization):
    driver = "gnorm"
    kind = "group_normalization"

    def parse(self, sizes: str) -> None:
        sizes, numbers = take_numbers(sizes, eps=EPSILON)
        image, given = self.parse_image(sizes, "g")
        self.parameters["groups"] = groups = given.get("g", 1)
        self.text = format_pairs({"g": groups} | image | numbers)
        self.set_src_and_dst(tuple(image.values()), tuple(image.values()))
        self.add_statistics((image["mb"], groups), image["ic"], numbers["eps"])


class LayerNormalization(Normalization):
    driver = "lnorm"
    kind = "layer_normalization"
    options = Normalization.options | {"stat_tag"}

    def parse(self, sizes: str) -> None:
        dims = self.parse_shape(sizes)
        if len(dims) < 2:
            self.lacks("a lnorm of one dim")
            return
        self.operand_axis = last = len(dims) - 1
        self.set_src_and_dst(dims, dims)
        self.inputs["src"] = replace(self.src, channel_axis=last)
        self.outputs["dst"] = replace(self.dst, channel_axis=last)
        self.add_statistics(dims[:-1], dims[-1], EPSILON)

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        """A dst that is like src has no descriptor of its own, as in DNNL 1."""
        name = "diff_dst" if self.is_backward else "dst"
        own = None if self.src == self.dst else descs[name]
        return super().arguments(descs) | {f"{name}_desc": own}
