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
    options = frozenset({"mb", "layout", "stag", "dtag", "dtype", "sdt", "ddt"})
    primitive = jitdnn.reorder
    tolerance = 0.0

    def parse(self, sizes: str) -> None:
        settings = self.settings
        batch, *others = parse_dims(sizes)
        dims = (settings.mb or batch, *others)
        layout = "plain" if settings.layout == "any" else settings.layout
        self.text = format_dims(dims)
        self.src = Tensor(dims, settings.sdt or settings.dtype, settings.stag or layout)
        self.dst = Tensor(dims, settings.ddt or settings.dtype, settings.dtag or layout)
        self.inputs, self.outputs = {"src": self.src}, {"dst": self.dst}

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values = rng.uniform(-300, 300, self.src.dims)  # Wide enough to saturate a byte.
        return values if self.src.dtype in ("f32", "f64") else convert(values, self.src.numpy_dtype)

    def primitive_desc(self, engine: jitdnn.engine) -> Any:
        return self.primitive.primitive_desc(engine, self.src.desc, engine, self.dst.desc)

    def reference(self, inputs: Arrays) -> Arrays:
        return {"dst": convert(inputs["src"], self.dst.numpy_dtype)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        return library.reorder_desc(descs["src"], descs["dst"])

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
