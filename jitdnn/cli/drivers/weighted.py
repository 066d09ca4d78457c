"""`ip`, `conv` and `deconv`, which have a backward pass for the data and one for the weights."""

import functools
import math
from typing import Any, ClassVar

from jitdnn import algorithm, prop_kind
from jitdnn.cli.drivers.product import Product
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import Dims, format_pairs, spatial_sizes
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.cli.problems.window import KEYS, by_axis, deduce_windows, spell_windows
from jitdnn.reference import convolution, deconvolution, inner_product


class Weighted(Product):
    is_grouped = False

    def set_dims(self, src: Dims, weights: Dims, dst: Dims) -> None:
        self.products_per_result = math.prod(weights) // (dst[1] or 1)
        self.set_tensors(src, weights, dst[1:2], dst, self.settings.layout)

    @property
    def pass_name(self) -> str:
        return self.prop.name if self.is_backward else "forward"

    def turn_backward(self) -> None:
        if self.prop is prop_kind.backward_data:
            self.differentiate(["src"], reads=["weights"])
        else:
            self.differentiate(["weights", "bias"], reads=["src"])

    def mask(self, name: str, policy: str) -> int:
        if name == "weights" and policy == "per_oc":
            return 0b11 if self.is_grouped else 0b1
        return super().mask(name, policy)


class InnerProduct(Weighted):
    """Problems such as `mb32ic256ih6iw6oc4096`."""

    driver = "ip"
    kind = "inner_product"

    def parse(self, sizes: str) -> None:
        given = self.parse_sizes(sizes, ["ic", "oc"], "mb", "id", "ih", "iw")
        mb, oc = given["mb"], given["oc"]
        features = {"ic": given["ic"]} | spatial_sizes(given, "i")
        self.text = f"mb{mb}{format_pairs(features)}oc{oc}"
        self.flops = 2 * mb * oc * math.prod(features.values())
        self.set_dims((mb, *features.values()), (oc, *features.values()), (mb, oc))

    def compute(self, inputs: Arrays) -> Any:
        return getattr(inner_product, self.pass_name)(**inputs)


class Convolution(Weighted):
    """Problems such as `mb8_g2ic64oc64_ih56oh28kh3sh2ph1`."""

    driver = "conv"
    kind = "convolution"
    options = Weighted.options | {"alg"}
    algorithms: ClassVar = {
        "auto": algorithm.convolution_auto,
        "direct": algorithm.convolution_direct,
        "wino": algorithm.convolution_winograd,
    }
    is_transposed = False

    def parse(self, sizes: str) -> None:
        given = self.parse_sizes(sizes, ["ic", "oc"], "g", "mb", *KEYS)
        mb, ic, oc, groups = given["mb"], given["ic"], given["oc"], given.get("g", 1)
        if not groups or ic % groups or oc % groups:
            raise BadInputError(f"g is {groups}, expected a divisor of both ic {ic} and oc {oc}")
        self.windows = deduce_windows(given, self.is_transposed)
        self.is_grouped = "g" in given  # Even g1 gives the weights an axis for groups.
        self._groups_text = f"g{groups}" if self.is_grouped else ""
        self.text = "_".join([f"mb{mb}_{self._groups_text}ic{ic}oc{oc}", *map(str, self.windows)])

        src, dst, self.parameters = by_axis(self.windows)
        weights = (groups, oc // groups, ic // groups, *self.parameters["kernel"])
        dims = (mb, ic, *src), weights if self.is_grouped else weights[1:], (mb, oc, *dst)
        self.set_dims(*dims)
        steps = [self.parameters[name] for name in ("strides", "dilates", "padding_l")]
        self.geometry = convolution.Geometry(*dims, *steps)

    @property
    def benchdnn_text(self) -> str:
        (mb, ic, *_), oc = self.geometry.src_dims, self.geometry.dst_dims[1]
        return self._groups_text + spell_windows(self.windows, mb, f"ic{ic}", f"oc{oc}")

    @functools.cached_property
    def flops(self) -> int:  # type: ignore[override]
        """Counted late, so that an absurd kernel is refused before its taps are visited."""
        channel_pairs = math.prod(self.geometry.grouped_weights_dims[:3])
        taps = math.prod(window.taps_inside for window in self.windows)
        return 2 * self.geometry.src_dims[0] * channel_pairs * taps

    def compute(self, inputs: Arrays) -> Any:
        module = deconvolution if self.is_transposed else convolution
        return getattr(module, self.pass_name)(**inputs, geometry=self.geometry)


class Deconvolution(Convolution):
    driver = "deconv"
    kind = "deconvolution"
    algorithms: ClassVar = {
        "auto": algorithm.convolution_auto,
        "direct": algorithm.deconvolution_direct,
        "wino": algorithm.deconvolution_winograd,
    }
    is_transposed = True
