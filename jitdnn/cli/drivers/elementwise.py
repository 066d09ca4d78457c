"""`eltwise`, `softmax` and `shuffle`, whose problems are only dims, such as `32x64x56x56`."""

from typing import Any, ClassVar

import numpy as np

from jitdnn.cli.drivers.memory_bound import Differentiable
from jitdnn.cli.problems.post_ops import ELTWISE, LACKING_ELTWISE, SAME_FORWARD
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import eltwise, rearrange, softmax


class Eltwise(Differentiable):
    driver = kind = "eltwise"
    options = Differentiable.options | {"alg", "alpha", "beta", "inplace"}
    algorithms = ELTWISE | SAME_FORWARD
    lacking_algorithms = LACKING_ELTWISE
    backward_reads = ("src",)

    def parse(self, sizes: str) -> None:
        self.function = self.algorithm.name.removeprefix("eltwise_")
        self.parameters = {"alpha": self.settings.alpha, "beta": self.settings.beta}
        if self.is_backward and self.settings.alg in SAME_FORWARD:
            self.lacks("the backward passes of clip_v2 and of the algorithms that end in _dst")
        if self.function == "clip" and self.settings.beta < self.settings.alpha:
            self.skip("clip needs a --beta that is not below --alpha")
        self.set_data(self.parse_shape(sizes))

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Wide enough to reach every branch."""
        width = 8.0
        if self.function in ("clip", "bounded_relu") and name == "src":
            bound = max(abs(self.settings.alpha), abs(self.settings.beta))
            width = max(width, min(3 * bound, 1000))
        values = width * super().random_values(name, rng)
        return values + 4.5 if self.function in ("sqrt", "log") else values

    def compute(self, inputs: Arrays) -> Any:
        return getattr(eltwise, self.pass_name)(self.function, **inputs, **self.parameters)


class Softmax(Differentiable):
    driver = "softmax"
    options = Differentiable.options | {"alg", "axis", "stag", "dtag", "sdt", "ddt", "inplace"}
    # Only oneDNN has these algorithms. In jitdnn each is a primitive.
    algorithms: ClassVar = {"softmax": "softmax_accurate", "logsoftmax": "softmax_log"}
    lacking_algorithms = ("softmax_inf_as_zero",)
    backward_reads = ("dst",)

    def parse(self, sizes: str) -> None:
        self.kind = "logsoftmax" if self.settings.alg == "logsoftmax" else "softmax"
        self.parameters = {"axis": self.settings.axis}
        self.set_data(self.parse_shape(sizes))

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
