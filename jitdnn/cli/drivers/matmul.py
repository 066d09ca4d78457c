"""`matmul`: problems such as `mb4m8n16k32`, or `4x8x32:1x32x16` with each tensor's dims."""

import math
from typing import Any

import numpy as np

import jitdnn
from jitdnn.cli.drivers.product import Product
from jitdnn.cli.drivers.weighted import DIRECTIONS
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.attributes import masked_dims
from jitdnn.cli.problems.notation import Dims, format_dims, parse_dims, parse_pairs
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.reference import matmul

ARGUMENTS = ("src", "weights", "bias", "dst")


class Matmul(Product):
    driver = "matmul"
    options = Product.options | {"bia_mask"}
    primitive = jitdnn.matmul

    def parse(self, sizes: str) -> None:
        settings, types = self.settings, self.types
        direction = DIRECTIONS.get(settings.dir)
        if not direction or direction.name != "forward":
            raise BadInputError(f"matmul has no --dir={settings.dir}; it only runs forward")
        src, weights = _from_dims(sizes) if sizes[:1].isdigit() else _from_pairs(sizes)
        if settings.mb:
            src, weights = _with_batch(src, weights, settings.mb)
        dst = _product_dims(src, weights)
        self.text = f"{format_dims(src)}:{format_dims(weights)}"
        self.flops = 2 * math.prod(dst) * src[-1]

        layout = "any" if settings.layout == "any" else "plain"  # A matrix has no channels.
        self.inputs = {
            "src": Tensor(src, types["src"], settings.stag or layout),
            "weights": Tensor(weights, types["weights"], settings.wtag or layout),
        }
        if self.has_bias(direction.has_bias):
            # benchdnn's default mask is 2 at any rank.
            mask = int(settings.bia_mask or (2 if settings.bia_dt else 1 << len(dst) - 1))
            self.inputs["bias"] = Tensor(masked_dims(dst, mask), types["bias"], "plain")
        self.outputs = {"dst": Tensor(dst, types["dst"], settings.dtag or layout)}

    @property
    def terms(self) -> int:
        return self.inputs["src"].dims[-1]

    def per_oc_mask(self, name: str) -> int:
        return 1 << len(self.inputs["src"].dims) - 1

    def mask(self, name: str, policy: str) -> int:
        """Here benchdnn's policies pass over the batch dims."""
        batch_rank = len(self.inputs["src"].dims) - 2
        if policy in ("per_dim_1", "per_ocic"):
            return super().mask(name, policy) << batch_rank
        return super().mask(name, policy)

    def on_dst(self, name: str, scales: Array) -> Array | None:
        summed_axis = -2 if name == "weights" else -1
        return scales if scales.shape[summed_axis] == 1 else None

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        desc = self.primitive.desc(**{f"{name}_desc": md for name, md in self.descs.items()})
        return self.primitive.primitive_desc(desc, attr, engine)

    def reference(self, inputs: Arrays) -> Arrays:
        return {"dst": self.attributes.epilogue(matmul.forward(**self.centred(inputs)))}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        attr = self.attributes.onednn(library)
        return library.primitive_desc("matmul", *map(descs.get, ARGUMENTS), attr=attr)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        x, w, b, y = (tensors.get(name) for name in ARGUMENTS)
        src, weights = arrays["src"].shape, arrays["weights"].shape
        if b is not None and len(src) <= 3 and src[:-2] == weights[:-2]:
            fused = torch.addmm if len(src) == 2 else torch.baddbmm
            return lambda: fused(b, x, w, out=y)
        return _product(torch, x, w, b, y)

    def numpy(self, arrays: Arrays) -> Call:
        return _product(np, *map(arrays.get, ARGUMENTS))


def _product(library: Any, *tensors: Any) -> Call:
    """NumPy and PyTorch spell this alike."""
    x, w, b, y = tensors
    if b is None:
        return lambda: library.matmul(x, w, out=y)
    return lambda: library.add(library.matmul(x, w, out=y), b, out=y)


def _from_pairs(text: str) -> tuple[Dims, Dims]:
    given = parse_pairs(text, required=("m", "n", "k"), optional=("mb",))
    batch = (given["mb"],) if given.get("mb") else ()
    return (*batch, given["m"], given["k"]), (*batch, given["k"], given["n"])


def _from_dims(text: str) -> tuple[Dims, Dims]:
    if text.count(":") not in (1, 2):
        raise BadInputError("expected MxK:KxN or MxK:KxN:MxN, with any batch dims in front")
    src, weights, *stated = map(parse_dims, text.split(":"))
    dst = _product_dims(src, weights)
    if stated not in ([], [dst]):
        raise BadInputError(f"dst is {format_dims(*stated)}, but the product is {format_dims(dst)}")
    return src, weights


def _product_dims(src: Dims, weights: Dims) -> Dims:
    if len(src) != len(weights) or len(src) < 2:
        raise BadInputError("src and weights need the same number of dims, 2 or more")
    if src[-1] != weights[-2]:
        raise BadInputError(f"src has {src[-1]} columns, but weights has {weights[-2]} rows")
    batch = []
    for left, right in zip(src[:-2], weights[:-2], strict=True):
        if left != right and 1 not in (left, right):
            raise BadInputError(f"batch dims {left} and {right} do not broadcast")
        batch.append(right if left == 1 else left)
    return (*batch, src[-2], weights[-1])


def _with_batch(src: Dims, weights: Dims, mb: int) -> tuple[Dims, Dims]:
    """Add a first batch dim, or resize it where it is not broadcast."""
    if len(src) == 2:
        return (mb, *src), (mb, *weights)
    batch = _product_dims(src, weights)[0]
    src, weights = ((mb if dims[0] == batch else 1, *dims[1:]) for dims in (src, weights))
    return src, weights
