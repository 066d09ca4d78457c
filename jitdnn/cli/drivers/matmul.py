"""`matmul`: problems such as `mb4m8n16k32`, or `4x8x32:1x32x16` with each tensor's dims."""

import math
from typing import Any

from jitdnn.cli.drivers.product import Product
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.attributes import masked_dims
from jitdnn.cli.problems.notation import Dims, format_dims, parse_dims, parse_pairs
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.reference import matmul


class Matmul(Product):
    driver = kind = "matmul"
    options = Product.options | {"bia_mask"}

    def check_options(self) -> None:
        if not self.settings.dir.lower().startswith("fwd"):
            raise BadInputError(f"matmul has no --dir={self.settings.dir}; it only runs forward")
        super().check_options()

    def parse(self, sizes: str) -> None:
        settings = self.settings
        src, weights = _from_dims(sizes) if sizes[:1].isdigit() else _from_pairs(sizes)
        if settings.mb:
            src, weights = _with_batch(src, weights, settings.mb)
        dst = _product_dims(src, weights)
        self.text = f"{format_dims(src)}:{format_dims(weights)}"
        self.products_per_result, self.output_axis = src[-1], len(dst) - 1
        self.flops = 2 * math.prod(dst) * src[-1]
        # The bias is one row, but beside --bia-dt it has benchdnn's default mask at any rank.
        default_mask = 2 if settings.bia_dt else 1 << (len(dst) - 1)
        bias = masked_dims(dst, int(settings.bia_mask or default_mask))
        layout = "any" if settings.layout == "any" else "plain"  # A matrix has no channels.
        self.set_tensors(src, weights, bias, dst, layout)

    def mask(self, name: str, policy: str) -> int:
        """Here benchdnn's policies count from after the batch dims."""
        batch_rank = len(self.inputs["src"].dims) - 2
        if policy in ("per_oc", "per_dim_1", "per_ocic"):
            return super().mask(name, policy) << batch_rank
        return super().mask(name, policy)

    def compute(self, inputs: Arrays) -> Any:
        return matmul.forward(**inputs)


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
