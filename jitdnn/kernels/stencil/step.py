"""The one loop nest of pooling and resampling, in both directions. Vectors lie along channels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from jitdnn.codegen import access
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tile import Tile, TileShape, TileVariable
from jitdnn.codegen.tiling import Blocks, Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type

COLUMNS = ("first", "count", "label", "patch_start")
# The innermost loop over taps is unrolled if it always has this many or fewer.
_MOST_UNROLLED = 3


class Combine(Enum):
    SUM = "sum"
    MEAN = "mean"
    MAX = "maximum"


@dataclass(frozen=True)
class StencilAxis:
    """`Reads` as the kernel sees them. `table` has a row of `COLUMNS` for each output."""

    name: str
    blocks: Blocks
    table: View
    step: int
    label_step: int
    weights: View | None
    # The number of inputs, if it is the same for every output.
    count: int | None

    def look_up(self, k: KernelBuilder, output: Index, column: str) -> Index:
        cell = self.table.at(output=output, column=COLUMNS.index(column))
        entry = access.load_broadcast(k, cell, 1, cell.dtype).lane(0)
        return k.index(f"{self.name}.{column}", entry.cast("sext", "i64"))


@dataclass(frozen=True)
class _Run:
    """The inputs of one output along one axis."""

    axis: StencilAxis
    first: Index
    count: Index
    label: Index


@dataclass(frozen=True)
class Stencil:
    """Sets each element of `result` from a box of `source`.

    A tap's number is the sum of its labels along all axes. Max pooling writes the number of each
    output's largest tap to `winners`. Its gradient is a sum of only the taps that won.

    A tensor whose channels are not contiguous passes through a patch, a task's worth at a time.
    """

    combine: Combine
    source: View
    result: View
    winners: View | None
    axes: tuple[StencilAxis, ...]
    channels: Blocks
    width: int
    dtype: data_type
    source_patch: View | None
    result_patch: View | None
    # What a mean divides by, if not the number of its inputs.
    divisor: int | None
    then: Epilogue

    def emit(self, k: KernelBuilder) -> None:
        grid = {axis.name: axis.blocks for axis in self.axes}
        batch = self.result["batch"].size
        for task in k.parallel("stencil", batch=batch, **grid, channel=self.channels):
            planes = {name: task[name] for name in ("batch", "channel")}
            source = self._fetch(k, self.source.at(**planes), task)
            result, then = self.result.at(**task), self.then.at(**task)
            out = self.result_patch.resized(result.sizes) if self.result_patch else result
            # Winners have the shape of a maximum's result, and of its gradient's source.
            where = task if self.combine is Combine.MAX else planes
            winners = self.winners.at(**where) if self.winners else None
            for pixel, runs in _outputs(k, self.axes, task):
                for span in k.tiles("channel", task["channel"].tiles):
                    shape = TileShape(k, {"channel": span.size}, "channel", self.width, self.dtype)
                    place, inputs = {**pixel, "channel": span}, source.at(channel=span)
                    if self.combine is Combine.MAX:
                        tile = _maximum(shape, runs, inputs, winners and winners.at(**place))
                    else:
                        tile = self._sum(shape, runs, inputs, winners and winners.at(channel=span))
                    if not self.result_patch:
                        tile = then.at(**place)(tile)
                    tile.store(out.at(**place))
            if self.result_patch:
                sweep(k, result, out, *then.operands, function=then.function)

    def describe(self, sizes: Mapping[str, int]) -> str:
        source, result = self.source.buffer.name, self.result.buffer.name
        box = " x ".join(str(axis.blocks.longest) for axis in self.axes)
        text = (
            f"Set each element of {result} to a {self.combine.value} over {source}, in "
            f"{self.dtype.name}, {self.channels.tiles.size} channels at a time. A task takes "
            f"{self.channels.longest} channels of {box} outputs."
        )
        for name, patch in (source, self.source_patch), (result, self.result_patch):
            if patch:
                text += f" It transposes {name}, to make channels contiguous."
        return text

    def _fetch(self, k: KernelBuilder, planes: View, task: Mapping[str, Span]) -> View:
        """Copies what the task reads to the patch, and views that with the source's positions."""
        if not (patch := self.source_patch):
            return planes
        starts = {a.name: a.look_up(k, task[a.name].start, "patch_start") for a in self.axes}
        box = planes.at(**{name: Span(at, patch[name].size) for name, at in starts.items()})
        copy = pack(k, box, patch)
        return copy.at(**{name: Span(-at, planes[name].size) for name, at in starts.items()})

    def _sum(
        self, shape: TileShape, runs: Sequence[_Run], source: View, winners: View | None
    ) -> Tile:
        k = shape.k
        # Adding to -0 changes nothing, so a lone tap is copied exactly.
        total = _filled(shape, -0.0 if all(run.count == 1 for run in runs) else 0.0)
        for where, number, weight in _taps(shape, runs):
            terms = shape.load(source.at(**where))
            if winners:
                found = replace(shape, dtype=winners.dtype).vectors(winners.at(**where))
                tap = _number(shape, number)
                terms = shape.tile(
                    term.where(best.cast("zext", tap.type.element).equals(tap), 0)
                    for term, best in zip(terms.vectors.values(), found, strict=True)
                )
            for register, term in zip(total.registers, terms.vectors.values(), strict=True):
                old = register.get()
                register.set(old + term if weight is None else old.add_product(term, weight))
        if self.combine is Combine.SUM:
            return total.get()
        count = k.integer(self.divisor or product(run.count for run in runs))
        divisor = count.cast("sitofp", shape.vector_type.element).broadcast(shape.width)
        return total.get().map(lambda value: value / divisor)


def _maximum(shape: TileShape, runs: Sequence[_Run], source: View, winners: View | None) -> Tile:
    """The winner is the last NaN, or else the first maximum."""
    best = _filled(shape, -math.inf)
    first = _number(shape, sum(run.label for run in runs))
    numbers = TileVariable(shape.tile(first for _ in shape.positions))
    for where, number, _ in _taps(shape, runs):
        tap, values = _number(shape, number), shape.vectors(source.at(**where))
        for largest, winner, x in zip(best.registers, numbers.registers, values, strict=True):
            old, integer = largest.get(), tap.type.element
            is_nan = shape.k.define(x.type.of("i1"), f"fcmp uno {x}, {x.name}")
            if winners:
                winner.set(tap.where((x > old) | is_nan, winner.get()))
            # All bits set is a NaN, and an `or` is cheaper than a second selection.
            bits = x.where(x > old, old).cast("bitcast", integer) | is_nan.cast("sext", integer)
            largest.set(bits.cast("bitcast", x.type.element))
    if winners:
        stored = f"i{8 * winners.dtype.itemsize}"
        numbers.get().map(lambda number: number.cast("trunc", stored)).store(winners)
    return best.get()


def _outputs(
    k: KernelBuilder, axes: Sequence[StencilAxis], task: Mapping[str, Span]
) -> Iterator[tuple[dict[str, Index], list[_Run]]]:
    """Loops over a task's pixels. Gives each one's place in the task, and what it reads."""
    if not axes:
        yield {}, []
        return
    axis, span = axes[0], task[axes[0].name]
    for at in k.range(axis.name, span.size):
        first, count, label = (axis.look_up(k, span.start + at, name) for name in COLUMNS[:3])
        run = _Run(axis, first, count if axis.count is None else axis.count, label)
        for pixel, runs in _outputs(k, axes[1:], task):
            yield {axis.name: at, **pixel}, [run, *runs]


def _taps(
    shape: TileShape, runs: Sequence[_Run], weight: Value | None = None
) -> Iterator[tuple[dict[str, Index], Index, Value | None]]:
    """Loops over a box. Gives each input's position, its tap's number and its weight."""
    if not runs:
        yield {}, 0, weight
        return
    k, run, axis = shape.k, runs[0], runs[0].axis
    unroll = axis.count if len(runs) == 1 and axis.count and axis.count <= _MOST_UNROLLED else 1
    for tap in k.range(f"{axis.name}_tap", run.count, unroll):
        label, scale = run.label + tap * axis.label_step, weight
        if axis.weights:
            own = access.load_broadcast(k, axis.weights.at(label=label), shape.width, shape.dtype)
            scale = own if weight is None else own * weight
        for where, number, whole in _taps(shape, runs[1:], scale):
            yield {axis.name: run.first + tap * axis.step, **where}, label + number, whole


def _filled(shape: TileShape, number: float) -> TileVariable:
    vector = shape.k.constant(shape.vector_type, number)
    return TileVariable(shape.tile(vector for _ in shape.positions))


def _number(shape: TileShape, number: Index) -> Value:
    """A vector of a tap's number, in integers as wide as the data so that one mask serves both."""
    scalar = shape.k.integer(number).cast("trunc", f"i{shape.vector_type.bits}")
    return scalar.broadcast(shape.width)
