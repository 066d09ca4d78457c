"""`reorder`: problems such as `2x16x7x7`."""

from typing import Any

import numpy as np

import jitdnn
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import format_dims, parse_dims
from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.cli.problems.types import INTEGERS
from jitdnn.reference.reorder import convert


class Reorder(Problem):
    driver = "reorder"
    options = frozenset({"mb", "layout", "stag", "dtag", "dtype", "sdt", "ddt", "strides"})
    primitive = jitdnn.reorder
    strided = ("src", "dst")

    def parse(self, sizes: str) -> None:
        settings = self.settings
        batch, *others = parse_dims(sizes)
        dims = (settings.mb or batch, *others)
        layout = "plain" if settings.layout == "any" else settings.layout
        self.text = format_dims(dims)
        [sdt], [stag] = self.each("sdt", 1), self.each("stag", 1)
        self.inputs = {"src": Tensor(dims, sdt or settings.dtype, stag or layout)}
        self.outputs = {
            "dst": Tensor(dims, settings.ddt or settings.dtype, settings.dtag or layout)
        }

    @property
    def src(self) -> Tensor:
        return self.inputs["src"]

    @property
    def dst(self) -> Tensor:
        return self.outputs["dst"]

    @property
    def tolerance(self) -> float:
        return super().tolerance if self.has_attributes else 0.0

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values = rng.uniform(-300, 300, self.src.dims)  # Wide enough to saturate a byte.
        return values if self.src.dtype in ("f32", "f64") else convert(values, self.src.numpy_dtype)

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        return self.primitive.primitive_desc(engine, self.src.desc, engine, self.dst.desc, attr)

    def reference(self, inputs: Arrays) -> Arrays:
        dst = self.attributes.epilogue(self.attributes.centred("src", inputs["src"]))
        return {"dst": dst if self.has_attributes else convert(dst, self.dst.numpy_dtype)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        return library.reorder_desc(descs["src"], descs["dst"], self.attributes.onednn(library))

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        self._require_plain_cast()
        # Through integers, because from_numpy refuses bfloat16.
        src, dst = (
            torch.from_numpy(array.view(f"i{array.itemsize}")).view(
                getattr(torch, array.dtype.name)
            )
            for array in (arrays["src"], arrays["dst"])
        )
        return lambda: dst.copy_(src)

    def numpy(self, arrays: Arrays) -> Call:
        self._require_plain_cast()
        return lambda: np.copyto(arrays["dst"], arrays["src"], casting="unsafe")

    def _require_plain_cast(self) -> None:
        src, dst = self.src.dtype, self.dst.dtype
        if (dst in INTEGERS and dst != src) or (src == "f64" and dst in ("f16", "bf16")):
            raise PeerError("its casts do not round and saturate as a reorder does")
