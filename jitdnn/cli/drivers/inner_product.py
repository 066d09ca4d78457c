"""`ip`: problems such as `mb32ic256ih6iw6oc4096`."""

import math
from typing import Any, ClassVar

import numpy as np

from jitdnn.cli.drivers.weighted import Weighted
from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.notation import format_pairs, parse_pairs, spatial_sizes
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.reference import inner_product


class InnerProduct(Weighted):
    driver = "ip"
    kind = "inner_product"
    references: ClassVar = inner_product

    def parse(self, sizes: str) -> None:
        given = parse_pairs(sizes, required=("ic", "oc"), optional=("mb", "id", "ih", "iw"))
        mb, oc = self.settings.mb or given.get("mb", 2), given["oc"]
        features = {"ic": given["ic"]} | spatial_sizes(given, "i")
        self.text = f"mb{mb}{format_pairs(features)}oc{oc}"
        self.flops = 2 * mb * oc * math.prod(features.values())
        self.set_tensors((mb, *features.values()), (oc, *features.values()), (mb, oc))

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        tensors: list[Any] = [a if a is None else torch.from_numpy(a) for a in _matrices(arrays)]
        x, w, b, y = tensors
        if self.direction.name == "forward" and b is not None:
            transposed = w.T
            return lambda: torch.addmm(b, x, transposed, out=y)
        return self._products(torch, x, w, b, y)

    def numpy(self, arrays: Arrays) -> Call:
        return self._products(np, *_matrices(arrays))

    def _products(self, library: Any, x: Any, w: Any, b: Any, y: Any) -> Call:
        """NumPy and PyTorch spell these alike."""
        left, right, out = {
            "forward": (x, w.T, y),
            "backward_data": (y, w, x),
            "backward_weights": (y.T, x, w),
        }[self.direction.name]
        if b is None:
            return lambda: library.matmul(left, right, out=out)
        if self.direction.name == "forward":
            return lambda: library.add(library.matmul(left, right, out=out), b, out=out)
        return lambda: (library.matmul(left, right, out=out), library.sum(y, 0, out=b))


def _matrices(arrays: Arrays) -> list[Any]:
    """Views of src, weights, bias and dst, or of their gradients, with the features on one axis."""
    roles = {name.removeprefix("diff_"): array for name, array in arrays.items()}
    src, weights = roles["src"], roles["weights"]
    features = sorted(range(1, src.ndim), key=lambda axis: -weights.strides[axis])
    try:
        matrices = [
            np.reshape(array.transpose(0, *features), (len(array), weights[0].size), copy=False)
            for array in (src, weights)
        ]
    except ValueError:
        raise PeerError("it needs src and weights to order their features alike") from None
    return [*matrices, roles.get("bias"), roles["dst"]]
