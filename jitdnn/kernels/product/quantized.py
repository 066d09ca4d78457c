"""A factor of small integers, with a scale and perhaps a zero point for each group along K."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from jitdnn.codegen.bit_fields import BitFields
from jitdnn.codegen.contract import contract, longest_first
from jitdnn.codegen.index import Index, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.tile import Tile, TileShape, TileVariable
from jitdnn.codegen.tiling import Span, Tiles
from jitdnn.codegen.view import Axis, View
from jitdnn.core.data_types import data_type

# This many columns of words fill a cache line.
PANEL = CACHE_LINE // 4


def along_k(view: View, axis: str, length: int) -> View:
    """With `axis` as k, and each of its elements standing for `length` positions along that."""
    if axis not in view.axes:
        return view
    own = view[axis]
    assert not own.blocks
    stretched = Axis(own.size * length, own.stride, ((length, 0),))
    return view.at(**{axis: 0}).with_axes(k=stretched)


@dataclass(frozen=True)
class Scaling:
    """What makes real numbers of the integers in b, and in a if that is quantized too.

    Like the factors, these views count k in elements, so that one position narrows them all.
    """

    fields: BitFields
    # The length of a run: a stretch of K within which no scale changes.
    run: int
    scales: View
    zero_points: View | None
    # For each run of a: its scale, and its sum if b's operands are not centred on zero.
    a_scales: View | None = None
    a_sums: View | None = None

    @property
    def is_centred(self) -> bool:
        return self.zero_points is None and self.fields.offset == 0

    def at(self, **where: Index | Span) -> Scaling:
        return self.viewed(lambda view: view.at(**where))

    def viewed(self, change: Callable[[View], View]) -> Scaling:
        views = self.zero_points, self.a_scales, self.a_sums
        others = (view and change(view) for view in views)
        return Scaling(self.fields, self.run, change(self.scales), *others)

    def product(self, k: KernelBuilder, a: View, b: View) -> Tile:
        """One register tile, with b decoded in registers. Each run's sums are scaled as a whole."""
        fields, width, columns = self.fields, k.target.lanes(data_type.f32), b["n"].size
        sizes = longest_first({"m": a["m"].size, "n": columns}, "n", width)
        shape = TileShape(k, sizes, "n", width, data_type.f32)
        total = TileVariable(shape.zeros())
        # The next tile's columns arrive while these are multiplied.
        ahead = [columns + n for n in range(0, upper_bound(columns), PANEL)]
        for number in k.range("run", b["k"].size // self.run):
            span = Span(number * self.run, self.run)
            own, words = self.at(k=span.start), _words(b.at(k=span))
            halves = {"k": words["k"].size, "field": fields.count}
            factors = _words(a.at(k=span)).split("k", halves), words
            for column in ahead if "k" in self.scales.axes else ():
                k.prefetch(own.scales.at(n=column))
            coming = [words.at(n=column) for column in ahead]
            over, unroll = ["k", "field"], fields.count
            sums = contract(k, factors, over, "n", fields.sum_type, unroll, coming, fields=fields)
            terms = own._less_zero_points(shape.tile(map(fields.as_float, sums.vectors.values())))
            pairs = zip(terms.vectors.values(), shape.vectors(own.scales), strict=True)
            for register, (term, scale) in zip(total.registers, pairs, strict=True):
                register.set(register.get().add_product(term, scale))
        return total.get()

    def _less_zero_points(self, sums: Tile) -> Tile:
        """The sum of a * (b - z) is that of a * b, less z times that of a."""
        if self.a_scales:
            sums = sums.map(lambda total, scale: total * scale, self.a_scales)
        if self.a_sums is None:
            return sums
        offset = self.fields.offset
        if self.zero_points is None:
            return sums.map(lambda total, a: total.add_product(a, -offset), self.a_sums)
        views = self.a_sums, self.zero_points
        return sums.map(lambda total, a, zero: total.add_product(a, -offset - zero), *views)

    def decode(self, k: KernelBuilder, b: View, columns: Tiles, real: View) -> None:
        """Writes the numbers that a block of b stands for."""
        fields, width = BitFields(self.fields.word), k.target.lanes(data_type.f32)
        for where in k.nest({"n": columns, "run": b["k"].size // self.run}):
            tile, start = where["n"], where["run"] * self.run
            own, words = self.at(n=tile, k=start), _words(b.at(n=tile, k=Span(start, self.run)))
            shape = TileShape(k, {"n": tile.size}, "n", width, data_type.f32)
            scales = list(shape.vectors(own.scales))
            zeros = shape.load(own.zero_points) if own.zero_points else shape.zeros()
            centres = [zero + fields.offset for zero in zeros.vectors.values()]
            for word in k.range("word", words["k"].size):
                loaded = list(replace(shape, dtype=fields.word).vectors(words.at(k=word)))
                for field in range(fields.count):
                    values = (
                        (fields.number(vector, field) - centre) * scale
                        for vector, centre, scale in zip(loaded, centres, scales, strict=True)
                    )
                    position = start + word * fields.count + field
                    shape.tile(values).store(real.at(n=tile, k=position))


def _words(view: View) -> View:
    """Undoes `along_k`, for a view that begins and ends with a whole word."""
    axis = view["k"]
    if not axis.blocks:
        return view
    [(length, _)] = axis.blocks
    return view.at(k=0).with_axes(k=Axis(axis.size // length, axis.stride))
