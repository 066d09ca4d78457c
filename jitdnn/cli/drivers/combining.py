"""`reorder`, `binary`, `sum` and `concat`, which make one tensor from one or several."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import INTEGERS, NIBBLES, Dims, format_dims, parse_dims
from jitdnn.cli.problems.options import Settings
from jitdnn.cli.problems.post_ops import BINARY, COMPARISONS
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import arithmetic, rearrange
from jitdnn.reference.reorder import convert
from jitdnn.reference.values import widen


class Reorder(MemoryBound):
    """Problems such as `2x16x7x7`."""

    driver = kind = "reorder"
    options = frozenset({"mb", "layout", "stag", "dtag", "dtype", "sdt", "ddt", "strides"})
    strided = ("src", "dst")

    def parse(self, sizes: str) -> None:
        dims = self.parse_shape(sizes)
        [sdt], [stag] = self.per_tensor("sdt", 1), self.per_tensor("stag", 1)
        self.inputs = {"src": self.data(dims, stag, sdt)}
        self.outputs = {"dst": self.data(dims, self.settings.dtag, self.settings.ddt)}

    @property
    def tolerance(self) -> float:
        return super().tolerance if self.has_attributes else 0.0

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        src = self.inputs[name]
        # Wide enough to saturate the narrowest type.
        size = 20 if {src.dtype, self.result_type} & set(NIBBLES) else 300
        values = rng.uniform(-size, size, src.dims)
        return values if src.dtype in ("f32", "f64") else convert(values, src.numpy_dtype)

    def compute(self, inputs: Arrays) -> Any:
        if self.has_attributes:
            return inputs["src"]
        return convert(inputs["src"], self.outputs["dst"].numpy_dtype)


class Combining(MemoryBound):
    """A primitive with several sources."""

    options = MemoryBound.options | {"stag", "dtag", "sdt", "ddt"}
    source_prefix: ClassVar[str] = "multiple_src"

    def set_sources(self, sources: Sequence[Dims], dst: Dims) -> None:
        """A tensor of `any` has the first source's layout, and a dst of `undef` also its type."""
        settings = self.settings
        tags, types = self.per_tensor("stag", len(sources)), self.per_tensor("sdt", len(sources))
        first = self.data(sources[0], tags[0], types[0])
        for number, dims in enumerate(sources):
            tag = first.layout if tags[number] == "any" else tags[number]
            self.inputs[f"{self.source_prefix}_{number}"] = self.data(dims, tag, types[number])
        tag = settings.dtag
        if not tag and (":" in settings.stag or settings.inplace):  # One --stag is not for dst.
            tag = "any"
        dtype = first.dtype if tag == "undef" else settings.ddt
        layout = first.layout if tag in ("any", "undef") else tag
        self.outputs["dst"] = self.data(dst, layout, dtype)

    def resize_sources(self, sources: list[Dims]) -> list[Dims]:
        """Set `text`, after `--mb` has replaced each first dim that equals the first source's."""
        if len({len(dims) for dims in sources}) > 1:
            raise BadInputError("every source needs the same number of dims")
        if mb := self.settings.mb:
            batch = sources[0][0]
            sources = [(mb, *dims[1:]) if dims[0] == batch else dims for dims in sources]
        self.text = ":".join(map(format_dims, sources))
        return sources

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values = super().random_values(name, rng)
        if values.dtype.kind == "f" and self.outputs["dst"].dtype in INTEGERS:
            values *= 64  # Or every result would round to 0.
        return values

    def arguments(self, descs: dict[str, Any]) -> dict[str, Any]:
        sources = [descs[name] for name in self.inputs]
        return super().arguments(descs) | {"sources": sources, "count": len(sources)}


class Binary(Combining):
    """Problems such as `32x64x56x56:1x64x1x1`. A select may list its condition's dims too."""

    driver = kind = "binary"
    options = Combining.options | {"alg", "inplace", "strides"}
    strided = ("src_0", "src_1", "dst")
    source_prefix = "src"
    algorithms = BINARY

    def parse(self, sizes: str) -> None:
        is_select = self.settings.alg == "select"
        if sizes.count(":") not in ((1, 2) if is_select else (1,)):
            raise BadInputError("expected the dims of two sources, such as 8x16:1x16")
        sources = [parse_dims(each) for each in sizes.split(":")]
        rank = max(map(len, sources))  # The shorter source broadcasts along the last dims.
        sources = self.resize_sources([dims + (1,) * (rank - len(dims)) for dims in sources])
        dst = tuple(b if a == 1 else a for a, b in zip(*sources[:2], strict=True))
        self.set_sources([*sources, dst][: 3 if is_select else 2], dst)

    def per_tensor(self, option: str, count: int) -> list[str]:
        """Unless they are stated, a select's condition is s8 and lies as the first source does."""
        of_condition = {"sdt": "s8", "stag": "any"}.get(option)
        if of_condition and count == 3 and getattr(self.settings, option).count(":") < 2:
            return [*super().per_tensor(option, 2), of_condition]
        return super().per_tensor(option, count)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        values, operation = super().random_values(name, rng), self.settings.alg
        if (
            name == "src_2" or operation in COMPARISONS
        ):  # With few values, there are zeros and ties.
            least = 0 if self.inputs[name].dtype == "u8" else -1
            return rng.integers(least, 3, values.shape, np.int8)
        is_whole = values.dtype.kind in "iu" or self.result_type in INTEGERS
        if name == "src_1" and operation in ("mul", "div") and is_whole:
            return np.asarray(values % 3 + 1)  # Larger ones would give only limits or zeros.
        return values + 1 if name == "src_1" and operation == "div" else values

    def compute(self, inputs: Arrays) -> Any:
        return arithmetic.binary(*map(widen, inputs.values()), algorithm=self.algorithm.name)


class Sum(Combining):
    """Problems such as `32x256x56x56`, with a source for each of `--scales` or `--sdt`."""

    driver = kind = "sum"
    options = Combining.options | {"scales", "inplace"}

    def parse(self, sizes: str) -> None:
        settings = self.settings
        counts = [len(each.split(":")) for each in (settings.sdt, settings.stag) if ":" in each]
        if settings.scales == Settings.scales:
            scales = [1.0] * max(counts, default=2)
        else:
            count = max([*counts, len(settings.scales.split(":"))])
            scales = [float(scale) for scale in self.per_tensor("scales", count)]
        self.parameters = {"scales": scales}
        dims = self.parse_shape(sizes)
        self.set_sources([dims] * len(scales), dims)

    def compute(self, inputs: Arrays) -> Any:
        return arithmetic.weighted_sum(list(inputs.values()), **self.parameters)


class Concat(Combining):
    """Problems such as `32x64x28x28:32x128x28x28`."""

    driver = kind = "concat"
    options = Combining.options | {"axis"}

    def parse(self, sizes: str) -> None:
        self.parameters["axis"] = axis = self.settings.axis
        sources = self.resize_sources([parse_dims(each) for each in sizes.split(":")])
        dst = list(sources[0])
        if axis >= len(dst):
            raise BadInputError(f"--axis is {axis}, expected 0 to {len(dst) - 1}")
        dst[axis] = sum(dims[axis] for dims in sources)
        self.set_sources(sources, tuple(dst))
        if len({tensor.dtype for tensor in self.inputs.values()}) > 1:
            self.lacks("a concat of sources in different types")

    @property
    def tolerance(self) -> float:
        return super().tolerance if self.has_attributes else 0.0

    def compute(self, inputs: Arrays) -> Any:
        dst = rearrange.concat(list(inputs.values()), **self.parameters)
        return dst if self.has_attributes else convert(dst, self.outputs["dst"].numpy_dtype)
