"""`pool`: problems such as `mb32ic64_ih112oh56kh3sh2ph1`."""

from typing import Any, ClassVar

import numpy as np

from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import Descs, Differentiable
from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.notation import Dims, parse_pairs
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.cli.problems.types import INTEGERS
from jitdnn.cli.problems.window import KEYS, deduce_windows, spell_windows
from jitdnn.reference import pooling
from jitdnn.reference.reorder import convert


class Pooling(Differentiable):
    driver = "pool"
    kind = "pooling"
    options = Differentiable.options | {"alg"}
    algorithms: ClassVar = {
        "max": algorithm.pooling_max,
        "avg_np": algorithm.pooling_avg_exclude_padding,
        "avg_p": algorithm.pooling_avg_include_padding,
    }
    onednn_likes_blocks = True

    def parse(self, sizes: str) -> None:
        self.is_max = self.algorithm is algorithm.pooling_max
        given = parse_pairs(sizes, required=("ic",), optional=("mb", *KEYS))
        mb, ic = self.settings.mb or given.get("mb", 2), given["ic"]
        self.windows = deduce_windows(given, transposed=False)
        self.text = "_".join([f"mb{mb}ic{ic}", *map(str, self.windows)])
        src, self.dst = self.src_and_dst(*((mb, ic, *self._each(end)) for end in ("src", "dst")))
        self.set_tensors({"src": src}, {"dst": self.dst})
        excludes = self.algorithm is algorithm.pooling_avg_exclude_padding
        if excludes and any(window.misses_src for window in self.windows):
            self.skip("a window wholly in the padding has nothing to average")

    @property
    def benchdnn_text(self) -> str:
        mb, ic, *_ = self.dst.dims
        return ("" if mb == 2 else f"mb{mb}") + spell_windows(self.windows, f"ic{ic}", "")

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Bell-shaped, since large windows of uniform values all have the same maximum."""
        tensor = self.inputs[name]
        values = rng.standard_normal(tensor.dims)
        if tensor.dtype in INTEGERS or self.dst.dtype in INTEGERS:
            values *= 32
        if tensor.dtype == "u8" or self.has_steep_post_op:
            values = np.abs(values)
        return convert(values, tensor.numpy_dtype)

    def desc_keywords(self) -> dict[str, Any]:
        return {"dilates": self._each("dilate")}

    def desc_arguments(self, descs: Descs) -> list[Any]:
        geometry = map(self._each, ("stride", "kernel", "padding_l", "padding_r"))
        return [self.algorithm, *self.ends(descs), *geometry]

    def onednn_arguments(self, descs: Descs) -> list[Any]:
        for window in self.windows:
            if max(window.padding_l, window.padding_r) > (window.kernel - 1) * (window.dilate + 1):
                raise PeerError("it does not pool a window that lies wholly in the padding")
        geometry = map(self._each, ("stride", "kernel", "dilate", "padding_l", "padding_r"))
        return [self.algorithm, *self.ends(descs), *geometry]

    def reference(self, inputs: Arrays) -> Arrays:
        setup: dict[str, Any] = {
            "algorithm": self.algorithm.name,
            "dst_dims": self.dst.dims,
            "kernel": self._each("kernel"),
            "strides": self._each("stride"),
            "dilates": self._each("dilate"),
            "padding_l": self._each("padding_l"),
        }
        if self.is_backward:
            return {"diff_src": pooling.backward(inputs["src"], inputs["diff_dst"], **setup)}
        return {"dst": self.attributes.epilogue(pooling.forward(inputs["src"], **setup))}

    def torch_forward(self, torch: Any, src: Any) -> Any:
        if any(w.dilate or not 0 <= w.padding_l - w.padding_r < w.stride for w in self.windows):
            raise PeerError("it is given only undilated windows, padded alike on both sides")
        name = f"{'max' if self.is_max else 'avg'}_pool{len(self.windows)}d"
        keywords = {} if self.is_max else {"count_include_pad": self.settings.alg == "avg_p"}
        geometry = map(self._each, ("kernel", "stride", "padding_l"))
        return getattr(torch.nn.functional, name)(src, *geometry, **keywords)

    def _each(self, size: str) -> Dims:
        return tuple(getattr(window, size) for window in self.windows)
