"""`eltwise`, `softmax` and `shuffle`, whose problems are only dims, such as `32x64x56x56`."""

from typing import Any, ClassVar

import numpy as np

from jitdnn.cli.drivers.memory_bound import Differentiable
from jitdnn.cli.problems.notation import INTEGERS
from jitdnn.cli.problems.post_ops import ELTWISE
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import eltwise, rearrange, softmax


class Eltwise(Differentiable):
    driver = kind = "eltwise"
    options = Differentiable.options | {"alg", "alpha", "beta", "inplace"}
    algorithms = ELTWISE

    def parse(self, sizes: str) -> None:
        alpha, beta, name = self.settings.alpha, self.settings.beta, self.algorithm.name
        uses_dst = name.endswith(eltwise.SUFFIX)
        self.function = name.removeprefix("eltwise_").removesuffix(eltwise.SUFFIX)
        self.parameters = {"alpha": alpha, "beta": beta}
        self.backward_reads = ("dst",) if uses_dst else ("src",)
        if self.function.startswith("clip") and beta < alpha:
            self.skip("clip needs a --beta that is not below --alpha")
        if uses_dst and self.function in ("relu", "elu") and alpha < 0:
            self.skip("relu_dst and elu_dst need an --alpha that is not negative")
        self.set_data(self.parse_shape(sizes))

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        return super().arguments(descs) | {"data": descs.get(self.backward_reads[0])}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Wide enough to reach every branch."""
        values, width = super().random_values(name, rng), 8.0
        if self.inputs[name].dtype in INTEGERS:
            return values
        if self.function in ("clip", "clip_v2", "bounded_relu") and name in ("src", "dst"):
            bound = max(abs(self.settings.alpha), abs(self.settings.beta))
            width = max(width, min(3 * bound, 1000))
        return width * values + (4.5 if self.function in ("sqrt", "log", "pow") else 0)

    def compute(self, inputs: Arrays) -> Any:
        """The reference takes src, even where the primitive finds the slope from dst."""
        tensors = [inputs[name] for name in ("src", "diff_dst") if name in inputs]
        return getattr(eltwise, self.pass_name)(self.function, *tensors, **self.parameters)


class Softmax(Differentiable):
    driver = "softmax"
    options = Differentiable.options | {"alg", "axis", "stag", "dtag", "sdt", "ddt", "inplace"}
    # Only oneDNN has these algorithms. In jitdnn each is a primitive.
    algorithms: ClassVar = {"softmax": "softmax_accurate", "logsoftmax": "softmax_log"}
    lacking_algorithms = ("softmax_inf_as_zero",)
    backward_reads = ("dst",)
    scales_result = True

    def parse(self, sizes: str) -> None:
        self.kind = "logsoftmax" if self.settings.alg == "logsoftmax" else "softmax"
        self.parameters = {"axis": self.settings.axis}
        dims = self.parse_shape(sizes)
        if self.is_backward:
            self.set_data(dims)
        else:
            self.set_src_and_dst(dims, dims)

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        own = None if self.src == self.dst else descs["dst"]
        return super().arguments(descs) | {"dst_desc": own}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Integers are small, or one of them would take nearly the whole sum."""
        values = super().random_values(name, rng)
        return values % 4 if self.inputs[name].dtype in INTEGERS else values

    def compute(self, inputs: Arrays) -> Any:
        axis, is_log = self.settings.axis, self.kind == "logsoftmax"
        dst = softmax.forward(inputs["src"], axis=axis, is_log=is_log)
        if self.is_backward:
            return softmax.backward(dst, inputs["diff_dst"], axis=axis, is_log=is_log)
        return dst


class Shuffle(Differentiable):
    driver = kind = "shuffle"
    options = Differentiable.options | {"axis", "group"}
    tolerance = 0.0

    def parse(self, sizes: str) -> None:
        self.parameters = {"axis": self.settings.axis, "group_size": self.settings.group}
        self.set_data(self.parse_shape(sizes))

    def compute(self, inputs: Arrays) -> Any:
        [source] = self.inputs
        return rearrange.shuffle(inputs[source], backward=self.is_backward, **self.parameters)
