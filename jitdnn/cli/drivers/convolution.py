"""`conv` and `deconv`: problems such as `mb8_g2ic64oc64_ih56oh28kh3sh2ph1`."""

import functools
import math
from types import ModuleType
from typing import Any, ClassVar

from jitdnn import algorithm
from jitdnn.cli.drivers.weighted import Weighted
from jitdnn.cli.errors import BadInputError, PeerError
from jitdnn.cli.problems.notation import Dims, parse_pairs
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.cli.problems.window import KEYS, deduce_windows, spell_windows
from jitdnn.reference import convolution, deconvolution


class Convolution(Weighted):
    driver = "conv"
    options = Weighted.options | {"alg"}
    kind = "convolution"
    references: ClassVar[ModuleType] = convolution
    transposed: ClassVar[bool] = False
    algorithms: ClassVar[dict[str, algorithm]] = {
        "auto": algorithm.convolution_auto,
        "direct": algorithm.convolution_direct,
        "wino": algorithm.convolution_winograd,
    }
    onednn_algorithm: ClassVar[algorithm] = algorithm.convolution_auto

    def parse(self, sizes: str) -> None:
        self.require("alg", self.algorithms)
        given = parse_pairs(sizes, required=("ic", "oc"), optional=("g", "mb", *KEYS))
        mb, ic, oc = self.settings.mb or given.get("mb", 2), given["ic"], given["oc"]
        groups = given.get("g", 1)
        if not groups or ic % groups or oc % groups:
            raise BadInputError(f"g is {groups}, expected a divisor of both ic {ic} and oc {oc}")
        self.windows = deduce_windows(given, self.transposed)
        self.grouped = "g" in given  # Even g1 gives the weights an axis for groups.
        channels = f"{f'g{groups}' if self.grouped else ''}ic{ic}oc{oc}"
        self.text = "_".join([f"mb{mb}", channels, *map(str, self.windows)])

        weights = (groups, oc // groups, ic // groups, *self._each("kernel"))
        dims = (
            (mb, ic, *self._each("src")),
            weights if self.grouped else weights[1:],
            (mb, oc, *self._each("dst")),
        )
        self.set_tensors(*dims)
        self.geometry = convolution.Geometry(
            *dims, self._each("stride"), self._each("dilate"), self._each("padding_l")
        )

    @property
    def benchdnn_text(self) -> str:
        (mb, ic, *_), oc = self.geometry.src_dims, self.geometry.dst_dims[1]
        groups = f"g{self.geometry.weights_dims[0]}" if self.grouped else ""
        batch = "" if mb == 2 else f"mb{mb}"
        return groups + batch + spell_windows(self.windows, f"ic{ic}", f"oc{oc}")

    @functools.cached_property
    def flops(self) -> int:  # type: ignore[override]
        """Counted late, so that an absurd kernel is refused before its taps are visited."""
        channel_pairs = math.prod(self.geometry.grouped_weights_dims[:3])
        return 2 * self.geometry.src_dims[0] * channel_pairs * math.prod(self._each("taps_inside"))

    def desc_arguments(self, direction: str, descs: dict[str, Any]) -> list[Any]:
        return [
            self.algorithms[self.settings.alg],
            *super().desc_arguments(direction, descs),
            *map(self._each, ("stride", "dilate", "padding_l", "padding_r")),
        ]

    def onednn_arguments(self, direction: str, descs: dict[str, Any]) -> list[Any]:
        """oneDNN is given its best, whatever `--alg` asks of jitdnn."""
        return [self.onednn_algorithm, *self.desc_arguments(direction, descs)[1:]]

    def reference(self, inputs: Arrays, **keywords: Any) -> Arrays:
        return super().reference(inputs, geometry=self.geometry)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        roles = {name.removeprefix("diff_"): torch.from_numpy(a) for name, a in arrays.items()}
        x, w, b = roles["src"], self._to_torch(roles["weights"]), roles.get("bias")
        geometry = self._torch_geometry()
        if self.direction.name == "forward":
            return lambda: {"dst": torch.convolution(x, w, b, *geometry)}

        wanted = [name in self.outputs for name in ("diff_src", "diff_weights", "diff_bias")]
        arguments = roles["dst"], x, w, None if b is None else b.shape, *geometry, wanted
        backward = torch.ops.aten.convolution_backward.default

        def call() -> dict[str, Any]:
            dx, dw, db = backward(*arguments)
            if self.direction.name == "backward_data":
                return {"diff_src": dx}
            return {"diff_weights": self._from_torch(dw), "diff_bias": db}

        return call

    def _torch_geometry(self) -> tuple[Any, ...]:
        """Stride, padding, dilation, transposed, output_padding and groups."""
        if not all(self.geometry.weights_dims):
            raise PeerError("it needs at least one channel")
        # It pads both sides alike, and can leave less than a stride unused on the right.
        unused = [window.padding_l - window.padding_r for window in self.windows]
        if not all(0 <= n < s for n, s in zip(unused, self.geometry.strides, strict=True)):
            left, right = self._each("padding_l"), self._each("padding_r")
            raise PeerError(
                f"it cannot pad by {list(left)} on the left and {list(right)} on the right"
            )
        return (
            self.geometry.strides,
            self.geometry.padding_l,
            [dilate + 1 for dilate in self.geometry.dilates],
            self.transposed,
            unused if self.transposed else [0] * len(unused),
            self.geometry.grouped_weights_dims[0],
        )

    def _to_torch(self, weights: Any) -> Any:
        """PyTorch merges the groups into the first axis, which is IC when it is transposed."""
        weights = weights if self.grouped else weights[None]
        if not self.transposed:
            return weights.flatten(0, 1)
        weights = weights.transpose(1, 2).flatten(0, 1)
        innermost = 1 if self.settings.layout == "last" else -1
        return weights.movedim(innermost, -1).contiguous().movedim(-1, innermost)

    def _from_torch(self, weights: Any) -> Any:
        """Only views, since this is timed."""
        if self.grouped:
            weights = weights.unflatten(0, (self.geometry.weights_dims[0], -1))
        first = 1 if self.grouped else 0
        return weights.transpose(first, first + 1) if self.transposed else weights

    def _each(self, size: str) -> Dims:
        return tuple(getattr(window, size) for window in self.windows)


class Deconvolution(Convolution):
    driver = "deconv"
    kind = "deconvolution"
    references: ClassVar = deconvolution
    transposed = True
    algorithms: ClassVar[dict[str, algorithm]] = {
        "auto": algorithm.convolution_auto,
        "direct": algorithm.deconvolution_direct,
        "wino": algorithm.deconvolution_winograd,
    }
    onednn_algorithm = algorithm.deconvolution_direct  # It has no auto.
