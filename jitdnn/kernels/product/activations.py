"""Quantizes a product's activations as they come, so that integer dot products can take them."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import add

from jitdnn.codegen import access
from jitdnn.codegen.bit_fields import BitFields
from jitdnn.codegen.conversion import narrow
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tiling import Blocks, Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type

_LARGEST = 127


@dataclass(frozen=True)
class QuantizeRuns:
    """Each run of a row has its own scale, so an outlier costs only its neighbours' digits."""

    source: View
    # Each run's words, in the order of `fields`; its scale; and the sum of what they stand for.
    words: View
    scales: View
    sums: View | None
    fields: BitFields
    run: int
    tasks: Mapping[str, Blocks]

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("quantize", **self.tasks):
            for inner in k.nest({axis: block.size for axis, block in task.items()}):
                where = {axis: task[axis].start + position for axis, position in inner.items()}
                source = self.source.at(**where, k=Span(where["run"] * self.run, self.run))
                values = access.Vectors(k, source, "k").load(
                    {}, 0, self.run, self.run, data_type.f32
                )
                scale = _largest(abs(values)) / _LARGEST
                integers = narrow(values / scale.shuffle([0] * self.run), data_type.s8)
                words = self._in_words(integers)
                access.store(k, self.words.at(**where), "k", 0, words.type.lanes, words)
                access.store(k, self.scales.at(**where), "k", 0, 1, scale)
                if self.sums:
                    total = integers.cast("sext", "i32").folded(add).cast("sitofp", "float")
                    access.store(k, self.sums.at(**where), "k", 0, 1, total * scale)

    def _in_words(self, integers: Value) -> Value:
        order, terms = self.fields.order, self.fields.terms
        lanes = [start + n for start in range(0, self.run, len(order)) for n in order]
        return (
            integers.shuffle(lanes)
            .cast("sext", f"i{32 // terms}")
            .bitcast("i32", self.run // terms)
        )

    def describe(self, sizes: Mapping[str, int]) -> str:
        name = self.source.buffer.name
        return f"Round {name} to 8 bits, with a scale for every {self.run} elements of a row."


def _largest(magnitudes: Value) -> Value:
    """They are compared as integers, among which NaN is the largest."""
    bits = magnitudes.cast("bitcast", "i32")
    return bits.folded(lambda a, b: a.where(a > b, b)).cast("bitcast", "float")
