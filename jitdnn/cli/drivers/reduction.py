"""`reduction`: problems such as `32x64x7x7:32x64x1x1`, the dims of src and then of dst."""

import math
from typing import Any, ClassVar

import numpy as np

from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.problems.notation import INTEGERS
from jitdnn.cli.problems.options import ALGORITHMS
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import reduction


class Reduction(MemoryBound):
    driver = kind = "reduction"
    options = MemoryBound.options | {"alg", "p", "eps", "stag", "dtag", "sdt", "ddt"}
    algorithms: ClassVar = {n: algorithm[f"reduction_{n}"] for n in ALGORITHMS["reduction"]}

    def parse(self, sizes: str) -> None:
        settings = self.settings
        whole, part = self.parse_whole_and_part(sizes)
        [sdt], [stag] = self.per_tensor("sdt", 1), self.per_tensor("stag", 1)
        src = self.data(whole, stag, sdt)
        self.inputs = {"src": src}
        self.outputs = {"dst": self.data_beside(src, part, settings.dtag, settings.ddt)}
        self.parameters = {"p": settings.p, "eps": settings.eps}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """No result may overflow, saturate or cancel, however many elements it has."""
        src, dst = self.inputs["src"], self.outputs["dst"]
        count = math.prod(src.dims) // max(1, math.prod(dst.dims))
        is_among_few = rng.random(src.dims) * count < 4
        if self.algorithm is algorithm.reduction_mul:
            signs = 1 if src.dtype == "u8" else rng.choice([-1, 1], src.dims)
            return np.where(is_among_few, 2 if src.dtype in INTEGERS else 1.5, 1) * signs
        values = super().random_values(name, rng)
        if src.dtype not in INTEGERS:
            return values + 0.25
        if self.algorithm is algorithm.reduction_sum and dst.dtype in ("s8", "u8"):
            return np.where(is_among_few, values // 8, 0)
        return values

    def compute(self, inputs: Arrays) -> Any:
        dims, name = self.outputs["dst"].dims, self.algorithm.name
        return reduction.forward(inputs["src"], dims=dims, algorithm=name, **self.parameters)
