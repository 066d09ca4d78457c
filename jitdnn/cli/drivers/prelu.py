"""`prelu`: problems such as `32x64x56x56:1x64x1x1`, the dims of src and then of the weights."""

from typing import Any

import numpy as np

from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.problems.notation import INTEGERS
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import prelu


class Prelu(MemoryBound):
    """`--sdt` and `--stag` may have a second value, for the weights."""

    driver = kind = "prelu"
    options = MemoryBound.options | {"dir", "stag", "sdt", "inplace"}
    directions = ("fwd", "FWD_D", "FWD_I", "bwd", "BWD_DW")

    def parse(self, sizes: str) -> None:
        whole, part = self.parse_whole_and_part(sizes)
        (sdt, wdt), (stag, wtag) = self.per_tensor("sdt", 2), self.per_tensor("stag", 2)
        src = self.data(whole, stag, sdt)
        self.inputs = {"src": src, "weights": self.data_beside(src, part, wtag, wdt)}
        self.outputs = {"dst": src}

    def turn_backward(self) -> None:
        self.differentiate(("src", "weights"), ("src", "weights"))

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Large whole slopes would saturate, and a lone weight's gradient must not cancel."""
        values = super().random_values(name, rng)
        if name == "weights" and self.inputs[name].dtype in INTEGERS:
            return np.asarray(values % 3 + 1)
        return values + 0.25 if name == "diff_dst" else values

    def compute(self, inputs: Arrays) -> Any:
        return prelu.backward(**inputs) if self.is_backward else prelu.forward(**inputs)
