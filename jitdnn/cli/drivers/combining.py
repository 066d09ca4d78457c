"""`binary`, `sum` and `concat`, which make one tensor from several."""

from collections.abc import Sequence
from ctypes import c_float, c_void_p
from typing import Any, ClassVar

import numpy as np

import jitdnn
from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.errors import BadInputError, PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import Dims, format_dims, parse_dims
from jitdnn.cli.problems.options import Settings
from jitdnn.cli.problems.post_ops import BINARY, LACKING_BINARY
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.cli.problems.types import INTEGERS
from jitdnn.reference import arithmetic, rearrange
from jitdnn.reference.reorder import convert
from jitdnn.reference.values import widen


class Combining(MemoryBound):
    options = MemoryBound.options | {"stag", "dtag", "sdt", "ddt"}
    source_prefix: ClassVar[str] = "multiple_src"

    def set_tensors(self, sources: Sequence[Dims], dst: Dims) -> None:
        """A tensor of `any` has the first source's layout, and a dst of `undef` also its type."""
        settings = self.settings
        tags, types = self.each("stag", len(sources)), self.each("sdt", len(sources))
        first = self.data(sources[0], tags[0], types[0])
        self.inputs = {
            f"{self.source_prefix}_{number}": self.data(
                dims, first.layout if tag == "any" else tag, dtype
            )
            for number, (dims, tag, dtype) in enumerate(zip(sources, tags, types, strict=True))
        }
        # A single --stag speaks of the sources alone.
        tag = settings.dtag or ("any" if ":" in settings.stag or settings.inplace else "")
        dtype = first.dtype if tag == "undef" else settings.ddt
        self.outputs = {
            "dst": self.data(dst, first.layout if tag in ("any", "undef") else tag, dtype)
        }

    def parse_sources(self, sizes: str) -> list[Dims]:
        """`2x3:1x3`. `--mb` resizes each first dim that equals the first source's."""
        sources = [parse_dims(each) for each in sizes.split(":")]
        if self.driver == "binary":  # The shorter one broadcasts along the last dims.
            rank = max(map(len, sources))
            sources = [dims + (1,) * (rank - len(dims)) for dims in sources]
        if len({len(dims) for dims in sources}) > 1:
            raise BadInputError("every source needs the same number of dims")
        resized = {sources[0][0]: self.settings.mb} if self.settings.mb else {}
        sources = [(resized.get(first, first), *others) for first, *others in sources]
        self.text = ":".join(map(format_dims, sources))
        return sources

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values = super().random_values(name, rng)
        if values.dtype.kind == "f" and self.outputs["dst"].dtype in INTEGERS:
            values *= 64  # Or every result would round to 0.
        return values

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
    options = Combining.options | {"alg", "inplace", "strides"}
    strided = ("src_0", "src_1", "dst")
    source_prefix = "src"
    algorithms = BINARY
    lacking_algorithms = LACKING_BINARY

    def parse(self, sizes: str) -> None:
        self.operation = self.algorithm.name.removeprefix("binary_")
        if self.settings.alg == "select":  # It is skipped, and may list a third source.
            return
        if sizes.count(":") != 1:
            raise BadInputError("expected the dims of two sources, such as 8x16:1x16")
        left, right = self.parse_sources(sizes)
        dst = tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))
        self.set_tensors([left, right], dst)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values = super().random_values(name, rng)
        is_whole = values.dtype.kind in "iu" or self.result_type in INTEGERS
        if name == "src_1" and self.operation in ("mul", "div") and is_whole:
            return np.asarray(values % 3 + 1)  # Larger ones would give only limits or zeros.
        return values + 1 if self.operation == "div" and name == "src_1" else values

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        desc = self.primitive.desc(self.algorithm, *self.descs.values())
        return self.primitive.primitive_desc(desc, attr, engine)

    def reference(self, inputs: Arrays) -> Arrays:
        scales = self.attributes.scales
        src0, src1 = (
            widen(inputs[name]) * scales[name].values if name in scales else inputs[name]
            for name in self.inputs
        )
        dst = arithmetic.binary(src0, src1, algorithm=self.algorithm.name)
        return {"dst": self.attributes.epilogue(dst)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        tensors, attr = [*self.sources(descs), descs["dst"]], self.attributes.onednn(library)
        return library.primitive_desc("binary", self.algorithm, *tensors, attr=attr)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        name = {"min": "minimum", "max": "maximum"}.get(self.operation, self.operation)
        function, (left, right, dst) = getattr(torch, name), self.torch_tensors(torch, arrays)
        return lambda: function(left, right, out=dst)


class Sum(Combining):
    """Problems such as `32x256x56x56`, with a source for each of `--scales` or `--sdt`."""

    driver = "sum"
    options = Combining.options | {"scales", "inplace"}

    def parse(self, sizes: str) -> None:
        settings = self.settings
        counts = [len(each.split(":")) for each in (settings.sdt, settings.stag) if ":" in each]
        if settings.scales == Settings.scales:
            self.factors = [1.0] * max(counts, default=2)
        else:
            count = max([*counts, settings.scales.count(":") + 1])
            self.factors = [float(scale) for scale in self.each("scales", count)]
        dims = self.batch_dims(sizes)
        self.text = format_dims(dims)
        self.set_tensors([dims] * len(self.factors), dims)

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        dst, sources = self.descs["dst"], self.sources(self.descs)
        return self.primitive.primitive_desc(dst, self.factors, sources, engine, attr)

    def reference(self, inputs: Arrays) -> Arrays:
        dst = arithmetic.weighted_sum(self.sources(inputs), scales=self.factors)
        return {"dst": self.attributes.epilogue(dst)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        count, sources = len(self.factors), self.onednn_sources(descs)
        scales = (c_float * count)(*self.factors)
        attr = self.attributes.onednn(library)
        return library.primitive_desc("sum", descs["dst"], count, scales, sources, attr=attr)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        if len(self.factors) != 2 or self.factors[0] != 1:
            raise PeerError("it sums only two sources, the first with scale 1")
        left, right, dst = self.torch_tensors(torch, arrays)
        return lambda: torch.add(left, right, alpha=self.factors[1], out=dst)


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
        if len({tensor.dtype for tensor in self.inputs.values()}) > 1:
            self.lacks("a concat of sources in different types")
        if self.settings.attr_scales:
            self.lacks("scales on a concat")

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        dst, sources = self.descs["dst"], self.sources(self.descs)
        return self.primitive.primitive_desc(dst, self.axis, sources, engine, attr)

    def reference(self, inputs: Arrays) -> Arrays:
        dst = rearrange.concat(self.sources(inputs), axis=self.axis)
        return {"dst": convert(dst, self.outputs["dst"].numpy_dtype)}

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        count, sources = len(self.inputs), self.onednn_sources(descs)
        return library.primitive_desc("concat", descs["dst"], count, self.axis, sources)

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        *sources, dst = self.torch_tensors(torch, arrays)
        return lambda: torch.cat(sources, self.axis, out=dst)
