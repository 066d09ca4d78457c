"""`pool`, `lrn` and `resampling`, in which each result comes from a neighbourhood of src."""

import math
from typing import Any, ClassVar

import numpy as np

from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import Differentiable
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import INTEGERS, format_pairs, spatial_sizes, take_numbers
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.cli.problems.window import KEYS, by_axis, deduce_windows, spell_windows
from jitdnn.reference import lrn, pooling, resampling
from jitdnn.reference.reorder import convert


class Pooling(Differentiable):
    """Problems such as `mb32ic64_ih112oh56kh3sh2ph1`."""

    driver = "pool"
    kind = "pooling"
    options = Differentiable.options | {"alg"}
    algorithms: ClassVar = {
        "max": algorithm.pooling_max,
        "avg_np": algorithm.pooling_avg_exclude_padding,
        "avg_p": algorithm.pooling_avg_include_padding,
    }

    def parse(self, sizes: str) -> None:
        given = self.parse_sizes(sizes, ["ic"], "mb", *KEYS)
        mb, ic = given["mb"], given["ic"]
        self.windows = deduce_windows(given, transposed=False)
        self.text = "_".join([f"mb{mb}ic{ic}", *map(str, self.windows)])
        src, dst, self.parameters = by_axis(self.windows)
        self.set_src_and_dst((mb, ic, *src), (mb, ic, *dst))
        if self.settings.alg == "avg_np" and any(window.misses_src for window in self.windows):
            self.skip("a window wholly in the padding has nothing to average")

    @property
    def benchdnn_text(self) -> str:
        return spell_windows(self.windows, self.src.dims[0], f"ic{self.src.dims[1]}", "")

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Bell-shaped, since large windows of uniform values all have the same maximum."""
        tensor = self.inputs[name]
        values = rng.standard_normal(tensor.dims)
        if tensor.dtype in INTEGERS or self.dst.dtype in INTEGERS:
            values *= 32
        if tensor.dtype == "u8" or self.has_steep_post_op:
            values = np.abs(values)
        return convert(values, tensor.numpy_dtype)

    def compute(self, inputs: Arrays) -> Any:
        geometry = self.parameters | {"dst_dims": self.dst.dims}
        del geometry["padding_r"]
        return getattr(pooling, self.pass_name)(**inputs, algorithm=self.algorithm.name, **geometry)


class Lrn(Differentiable):
    """Problems such as `mb32ic96ih55ls5beta0.75`."""

    driver = kind = "lrn"
    options = Differentiable.options | {"alg"}
    algorithms: ClassVar = {
        "across": algorithm.lrn_across_channels,
        "within": algorithm.lrn_within_channel,
    }
    backward_reads = ("src",)

    def parse(self, sizes: str) -> None:
        sizes, numbers = take_numbers(sizes, alpha=1 / 8192, beta=0.75, k=1.0)
        image, given = self.parse_image(sizes, "ls")
        local_size = given.get("ls", 5)
        self.parameters = {"local_size": local_size} | numbers
        self.text = format_pairs(image | {"ls": local_size} | numbers)
        self.set_data(tuple(image.values()))

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """The squares must weigh as much as `k`, or a plain copy would pass the check."""
        values, alpha = super().random_values(name, rng), self.parameters["alpha"]
        if name == "src" and alpha > 0:
            values *= min(4 * math.sqrt(abs(self.parameters["k"] or 1) / alpha), 1000)
        return values

    def compute(self, inputs: Arrays) -> Any:
        function = getattr(lrn, self.pass_name)
        return function(**inputs, algorithm=self.algorithm.name, **self.parameters)


class Resampling(Differentiable):
    """Problems such as `mb8ic256_ih28oh56`."""

    driver = kind = "resampling"
    options = Differentiable.options | {"alg", "sdt", "ddt"}
    algorithms: ClassVar = {
        "nearest": algorithm.resampling_nearest,
        "linear": algorithm.resampling_linear,
    }

    def parse(self, sizes: str) -> None:
        _, given = self.parse_image(sizes, "od", "oh", "ow")
        mb, ic = given["mb"], given["ic"]
        before, after = spatial_sizes(given, "i"), spatial_sizes(given, "o")
        if not before or len(before) != len(after):
            raise BadInputError("the outermost axis needs both its sizes, such as ih and oh")
        axes = [f"{i}{before[i]}{o}{after[o]}" for i, o in zip(before, after, strict=True)]
        self.text = "_".join([f"mb{mb}ic{ic}", *axes])
        self.set_src_and_dst((mb, ic, *before.values()), (mb, ic, *after.values()))

    def compute(self, inputs: Arrays) -> Any:
        name = self.algorithm.name
        if self.is_backward:
            return resampling.backward(inputs["diff_dst"], algorithm=name, src_dims=self.src.dims)
        return resampling.forward(inputs["src"], algorithm=name, dst_dims=self.dst.dims)
