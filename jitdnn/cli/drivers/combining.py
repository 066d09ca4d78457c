"""`binary`, `sum` and `concat`, which make one tensor from several."""

from collections.abc import Sequence
from ctypes import c_float, c_void_p
from typing import Any, ClassVar

import numpy as np

import jitdnn
from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.errors import BadInputError, PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import Dims, format_dims, parse_dims
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import arithmetic, rearrange


class Combining(MemoryBound):
    options = MemoryBound.options | {"stag", "dtag"}
    source_prefix: ClassVar[str] = "multiple_src"

    def set_tensors(self, sources: Sequence[Dims], dst: Dims) -> None:
        self.inputs = {
            f"{self.source_prefix}_{number}": self.data(dims, self.settings.stag)
            for number, dims in enumerate(sources)
        }
        self.outputs = {"dst": self.data(dst, self.settings.dtag)}

    def parse_sources(self, sizes: str) -> list[Dims]:
        """`2x3:1x3`. `--mb` resizes each first dim that equals the first source's."""
        sources = [parse_dims(each) for each in sizes.split(":")]
        if len({len(dims) for dims in sources}) > 1:
            raise BadInputError("every source needs the same number of dims")
        resized = {sources[0][0]: self.settings.mb} if self.settings.mb else {}
        sources = [(resized.get(first, first), *others) for first, *others in sources]
        self.text = ":".join(map(format_dims, sources))
        return sources

    def sources(self, by_name: dict[str, Any]) -> list[Any]:
        return [by_name[name] for name in self.inputs]

    def onednn_sources(self, descs: dict[str, Handle]) -> Any:
        return (c_void_p * len(self.inputs))(*self.sources(descs))

    def torch_tensors(self, torch: Any, arrays: Arrays) -> list[Any]:
        """The sources, then dst."""
        return [torch.from_numpy(arrays[name]) for name in self.tensors]

    @property
    def primitive(self) -> Any:
        return getattr(jitdnn, self.driver)


class Binary(Combining):
    """Problems such as `32x64x56x56:1x64x1x1`."""

    driver = "binary"
    options = Combining.options | {"alg"}
    source_prefix = "src"
    algorithms: ClassVar = {
        name: algorithm[f"binary_{name}"] for name in ("add", "sub", "mul", "div", "min", "max")
    }

    def parse(self, sizes: str) -> None:
        self.operation = self.algorithm.name.removeprefix("binary_")
        if sizes.count(":") != 1:
            raise BadInputError("expected the dims of two sources, such as 8x16:1x16")
        left, right = self.parse_sources(sizes)
        dst = tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))
        self.set_tensors([left, right], dst)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values = super().random_values(name, rng)
        if name == "src_1" and self.operation in ("mul", "div") and values.dtype.kind in "iu":
            return np.asarray(values % 3 + 1)  # Larger ones would give only limits or zeros.
        return values + 1 if self.operation == "div" and name == "src_1" else values

    def primitive_desc(self, engine: jitdnn.engine) -> Any:
        desc = self.primitive.desc(self.algorithm, *self.descs.values())
        return self.primitive.primitive_desc(desc, engine)

    def reference(self, inputs: Arrays) -> Arrays:
        src0, src1 = self.sources(inputs)
        return {"dst": arithmetic.binary(src0, src1, algorithm=self.algorithm.name)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        return library.primitive_desc("binary", self.algorithm, *self.sources(descs), descs["dst"])

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        name = {"min": "minimum", "max": "maximum"}.get(self.operation, self.operation)
        function, (left, right, dst) = getattr(torch, name), self.torch_tensors(torch, arrays)
        return lambda: function(left, right, out=dst)


class Sum(Combining):
    """Problems such as `32x256x56x56`, with one source for each of `--scales`."""

    driver = "sum"
    options = Combining.options | {"scales"}

    def parse(self, sizes: str) -> None:
        self.scales = [float(scale) for scale in self.settings.scales.split(":")]
        dims = self.batch_dims(sizes)
        self.text = format_dims(dims)
        self.set_tensors([dims] * len(self.scales), dims)

    def primitive_desc(self, engine: jitdnn.engine) -> Any:
        descs = self.descs
        return self.primitive.primitive_desc(descs["dst"], self.scales, self.sources(descs), engine)

    def reference(self, inputs: Arrays) -> Arrays:
        return {"dst": arithmetic.weighted_sum(self.sources(inputs), scales=self.scales)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        count, sources = len(self.scales), self.onednn_sources(descs)
        scales = (c_float * count)(*self.scales)
        return library.primitive_desc("sum", descs["dst"], count, scales, sources)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        if len(self.scales) != 2 or self.scales[0] != 1:
            raise PeerError("it sums only two sources, the first with scale 1")
        left, right, dst = self.torch_tensors(torch, arrays)
        return lambda: torch.add(left, right, alpha=self.scales[1], out=dst)


class Concat(Combining):
    """Problems such as `32x64x28x28:32x128x28x28`."""

    driver = "concat"
    options = Combining.options | {"axis"}
    tolerance = 0.0

    def parse(self, sizes: str) -> None:
        self.axis = axis = self.settings.axis
        sources = self.parse_sources(sizes)
        dst = list(sources[0])
        if axis >= len(dst):
            raise BadInputError(f"--axis is {axis}, expected 0 to {len(dst) - 1}")
        dst[axis] = sum(dims[axis] for dims in sources)
        self.set_tensors(sources, tuple(dst))

    def primitive_desc(self, engine: jitdnn.engine) -> Any:
        descs = self.descs
        return self.primitive.primitive_desc(descs["dst"], self.axis, self.sources(descs), engine)

    def reference(self, inputs: Arrays) -> Arrays:
        return {"dst": rearrange.concat(self.sources(inputs), axis=self.axis)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        count, sources = len(self.inputs), self.onednn_sources(descs)
        return library.primitive_desc("concat", descs["dst"], count, self.axis, sources)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        *sources, dst = self.torch_tensors(torch, arrays)
        return lambda: torch.cat(sources, self.axis, out=dst)
