"""`bnorm` and `lnorm`: problems such as `mb32ic64ih56eps1e-5` and `8x128x768`."""

import functools
from ctypes import c_float
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jitdnn import normalization_flags, prop_kind
from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.errors import BadInputError, PeerError
from jitdnn.cli.problems.notation import Dims, format_dims, format_pairs, parse_image, take_numbers
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.cli.problems.types import wide_type
from jitdnn.reference import normalization

EPSILON = 1 / 16  # benchdnn's.
# Each letter of --flags in jitdnn, and in oneDNN, where scale and shift are two flags.
FLAGS = {
    "G": (normalization_flags.use_global_stats, 1),
    "S": (normalization_flags.use_scale_shift, 2 | 4),
    "R": (normalization_flags.fuse_norm_relu, 8),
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
    onednn_statistics: ClassVar[list[None]] = []
    """The descriptor of the statistics, where oneDNN asks for one."""
    epsilon = EPSILON

    @property
    def statistics_tag(self) -> str:
        return "" if self.settings.stat_tag in ("any", "undef") else self.settings.stat_tag

    def set_data(self, data: Tensor, statistics: Dims, channels: int) -> None:
        flags = self.settings.flags
        if "O" in flags:
            raise BadInputError(f"--flags: O applies to rnn, not to {self.driver}")
        for letter in filter(flags.__contains__, LACKING_FLAGS):
            self.lacks(f"{LACKING_FLAGS[letter]} (--flags={letter})")
        statistic = Tensor(statistics, wide_type(data.dtype), self.statistics_tag or "plain")
        inputs, outputs = {"src": data}, {"dst": data}
        if "G" in flags or self.prop is not prop_kind.forward_inference:
            (inputs if "G" in flags else outputs).update(mean=statistic, variance=statistic)
        if "S" in flags:
            inputs["scale_shift"] = Tensor((2, channels), statistic.dtype, "plain")
        self.set_tensors(inputs, outputs)
        if "S" in flags and self.prop is prop_kind.backward:
            self.outputs["diff_scale_shift"] = inputs["scale_shift"]

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """A variance is positive, and a mean near 0 could not be checked by its relative error."""
        offset = {"src": 0.25, "variance": 1.0}.get(name, 0.0)
        return super().random_values(name, rng) + offset

    def desc_arguments(self, descs: Descs) -> list[Any]:
        flags = normalization_flags(sum(FLAGS[letter][0] for letter in self.settings.flags))
        statistics = [descs["mean"]] if self.statistics_tag and "mean" in descs else []
        return [*self.data_descs(descs), *statistics, self.epsilon, flags]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        flags = sum(FLAGS[letter][1] for letter in self.settings.flags)
        tensors = [*self.onednn_data_descs(descs), *self.onednn_statistics]
        return [*tensors, c_float(self.epsilon), flags]

    def reference(self, inputs: Arrays) -> Arrays:
        flags, src, scale_shift = self.settings.flags, inputs["src"], inputs.get("scale_shift")
        kind = self.kind.removesuffix("_normalization")
        setup: dict[str, Any] = {"kind": kind, "epsilon": self.epsilon, "relu": "R" in flags}
        mean, variance = (inputs["mean"], inputs["variance"]) if "G" in flags else (None, None)
        results: Any = normalization.forward(src, mean, variance, scale_shift, **setup)
        if self.is_backward:
            arguments = src, results[1], results[2], inputs["diff_dst"], scale_shift
            results = normalization.backward(*arguments, global_stats="G" in flags, **setup)
        else:
            results = self.attributes.epilogue(results[0]), *results[1:]
        return dict(zip(self.outputs, results, strict=False))

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        if set(self.settings.flags) - {"S"}:
            raise PeerError("it is given only the flag S")
        rows = [arrays["src"], *arrays.get("scale_shift", ())]
        src, *affine = (torch.from_numpy(row).requires_grad_(self.is_backward) for row in rows)
        weight, bias = affine or (None, None)

        def forward() -> Any:
            if self.driver == "lnorm":
                return torch.native_layer_norm(src, src.shape[-1:], weight, bias, self.epsilon)
            return torch.native_batch_norm(src, weight, bias, None, None, True, 0.0, self.epsilon)

        def results(dst: Any, mean: Any, inverse_deviation: Any) -> dict[str, Any]:
            variance = inverse_deviation.double() ** -2 - self.epsilon
            made = zip(self.outputs, (dst, mean, variance), strict=False)
            return {name: each.reshape(arrays[name].shape) for name, each in made}

        def gradients(diff_src: Any, *rows: Any) -> dict[str, Any]:
            return {"diff_src": diff_src, "diff_scale_shift": [row.numpy() for row in rows]}

        if not self.is_backward:
            return lambda: functools.partial(results, *forward())
        wanted = [src, *affine] if "diff_scale_shift" in self.outputs else [src]
        graph = forward()[0], wanted, torch.from_numpy(arrays["diff_dst"])
        return lambda: functools.partial(gradients, *torch.autograd.grad(*graph, retain_graph=True))

    @property
    def _head(self) -> list[prop_kind]:
        is_data_only = self.is_backward and "diff_scale_shift" not in self.outputs
        return [prop_kind.backward_data if is_data_only else self.prop]


class BatchNormalization(Normalization):
    driver = "bnorm"
    kind = "batch_normalization"
    onednn_likes_blocks = True

    def parse(self, sizes: str) -> None:
        sizes, numbers = take_numbers(sizes, eps=EPSILON)
        image, _ = parse_image(sizes, self.settings.mb)
        self.epsilon, self.text = numbers["eps"], format_pairs(image | numbers)
        self.set_data(self.shared_data(tuple(image.values())), (image["ic"],), image["ic"])


class LayerNormalization(Normalization):
    driver = "lnorm"
    kind = "layer_normalization"
    options = Normalization.options | {"stat_tag"}
    onednn_statistics: ClassVar = [None]

    def parse(self, sizes: str) -> None:
        if "R" in self.settings.flags:
            raise BadInputError("--flags: R applies to bnorm, not to lnorm")
        dims = self.batch_dims(sizes)
        self.text = format_dims(dims)
        if len(dims) < 2:
            return self.lacks("a lnorm of one dim")
        self.operand_axis = len(dims) - 1
        data = replace(self.shared_data(dims), channel_axis=len(dims) - 1)
        return self.set_data(data, dims[:-1], dims[-1])
