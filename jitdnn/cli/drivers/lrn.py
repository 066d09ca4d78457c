"""`lrn`: problems such as `mb32ic96ih55ls5beta0.75`."""

import math
from ctypes import c_float, c_int64
from typing import Any, ClassVar

import numpy as np

from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.notation import format_pairs, parse_image, take_numbers
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import lrn


class Lrn(Differentiable):
    driver = kind = "lrn"
    options = Differentiable.options | {"alg"}
    algorithms: ClassVar = {
        "across": algorithm.lrn_across_channels,
        "within": algorithm.lrn_within_channel,
    }
    backward_reads = ("src",)
    onednn_likes_blocks = True

    def parse(self, sizes: str) -> None:
        sizes, numbers = take_numbers(sizes, alpha=1 / 8192, beta=0.75, k=1.0)
        image, given = parse_image(sizes, self.settings.mb, others=("ls",))
        self.size = given.get("ls", 5)
        self.setup: dict[str, Any] = {"algorithm": self.algorithm.name, "local_size": self.size}
        self.numbers = numbers
        self.text = format_pairs(image | {"ls": self.size} | numbers)
        data = self.shared_data(tuple(image.values()))
        self.set_tensors({"src": data}, {"dst": data})

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """The squares must weigh as much as `k`, or a plain copy would pass the check."""
        values, alpha = super().random_values(name, rng), self.numbers["alpha"]
        if name == "src" and alpha > 0:
            values *= min(4 * math.sqrt(abs(self.numbers["k"] or 1) / alpha), 1000)
        return values

    def desc_arguments(self, descs: Descs) -> list[Any]:
        # Alone among the backward passes, LRN's takes `data` before `diff_data`.
        return [self.algorithm, *self.data_descs(descs)[::-1], self.size, *self.numbers.values()]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        numbers = map(c_float, self.numbers.values())
        return [self.algorithm, *self.onednn_data_descs(descs), c_int64(self.size), *numbers]

    def reference(self, inputs: Arrays) -> Arrays:
        setup: dict[str, Any] = self.setup | self.numbers
        if self.is_backward:
            return {"diff_src": lrn.backward(inputs["src"], inputs["diff_dst"], **setup)}
        return {"dst": self.attributes.epilogue(lrn.forward(inputs["src"], **setup))}

    def torch_forward(self, torch: Any, src: Any) -> Any:
        if self.algorithm is algorithm.lrn_within_channel or self.size % 2 == 0:
            raise PeerError("its LRN is DNNL's only across an odd number of channels")
        return torch.nn.functional.local_response_norm(src, self.size, **self.numbers)
