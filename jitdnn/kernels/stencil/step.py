"""The one loop nest of pooling and resampling, in both directions. Vectors lie along channels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, evaluate, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import pack, sweep
from jitdnn.codegen.tile import Tile, TileShape, TileVariable
from jitdnn.codegen.tiling import Blocks, Span, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import Axis, View
from jitdnn.core.data_types import data_type
from jitdnn.kernels.stencil.axis import StencilAxis
from jitdnn.kernels.stencil.reads import Run


class Combine(Enum):
    SUM = "sum"
    MEAN = "mean"
    MAX = "maximum"
    # The gradient of a mean: each input counts divided by its own divisor.
    SHARES = "sum of shares"
    # A sum that is never empty, and that keeps the sign of a zero.
    BLEND = "blend"


class _Output(NamedTuple):
    """An output along one axis."""

    axis: StencilAxis
    position: Index
    run: Run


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
    # How many images lie side by side in a vector, if channels are few.
    images: int
    channels: Blocks
    width: int
    dtype: data_type
    source_patch: View | None
    result_patch: View | None
    winners_patch: View | None
    then: Epilogue

    def emit(self, k: KernelBuilder) -> None:
        grid = {axis.name: axis.blocks for axis in self.axes}
        batch = self.result["batch"].size
        images = tiles(batch, 1).in_runs(self.images) if self.images > 1 else batch
        for task in k.parallel("stencil", batch=images, **grid, channel=self.channels):
            source = self._fetch(k, self.source, self.source_patch, task)
            result, then = self.result.at(**task), self.then.at(**task)
            out = self.result_patch.resized(result.sizes) if self.result_patch else result
            # Winners have the shape of a maximum's result, and of its gradient's source.
            winners = None
            if self.winners and self.combine is Combine.MAX:
                winners = self.winners_patch or self.winners.at(**task)
            elif self.winners:
                winners = self._fetch(k, self.winners, self.winners_patch, task)
            self._combine(k, task, source, out, winners, Epilogue() if self.result_patch else then)
            if self.result_patch:
                sweep(k, result, out, *then.operands, function=then.function)
            if self.winners and self.winners_patch and self.combine is Combine.MAX:
                own = self.winners.at(**task)
                sweep(k, own, self.winners_patch.resized(own.sizes))

    def _combine(
        self,
        k: KernelBuilder,
        task: Mapping[str, Any],
        source: View,
        out: View,
        winners: View | None,
        then: Epilogue,
    ) -> None:
        cut = task["channel"].tiles
        if self.images > 1:
            # All three are then patches. The lanes of images past the batch's end are never used.
            cut = tiles(self.images * cut.extent, self.width)
            source, out = (_as_one_image(view, cut.extent) for view in (source, out))
            winners = winners and _as_one_image(winners, cut.extent)
        for pixel, box in _outputs(k, self.axes, task):
            for span in k.tiles("channel", cut):
                shape = TileShape(k, {"channel": span.size}, "channel", self.width, self.dtype)
                place, inputs = {**pixel, "channel": span}, source.at(channel=span)
                if self.combine is Combine.MAX:
                    tile = _maximum(shape, box, inputs, winners and winners.at(**place))
                else:
                    tile = self._sum(shape, box, inputs, winners and winners.at(channel=span))
                then.at(**place)(tile).store(out.at(**place))

    def describe(self, sizes: Mapping[str, int]) -> str:
        source, result = self.source.buffer.name, self.result.buffer.name
        box = " x ".join(str(evaluate(axis.blocks.longest, sizes)) for axis in self.axes)
        text = (
            f"Set each element of {result} to a {self.combine.value} over {source}, in "
            f"{self.dtype.name}, {self.channels.tiles.size} channels at a time. A task takes "
            f"{self.channels.longest} channels of {box} outputs."
        )
        for name, patch in (source, self.source_patch), (result, self.result_patch):
            if patch:
                text += f" It transposes {name}, to make channels contiguous."
        if self.images > 1:
            text += f" A vector has the channels of {self.images} images."
        return text

    def _fetch(
        self, k: KernelBuilder, tensor: View, patch: View | None, task: Mapping[str, Span]
    ) -> View:
        """Copies what the task reads to the patch, and views that with the tensor's positions."""
        planes = tensor.at(batch=task["batch"], channel=task["channel"])
        if not patch:
            return planes
        box = {axis.name: axis.inputs_of(k, task[axis.name]) for axis in self.axes}
        copy = pack(k, planes.at(**box), patch)
        return copy.at(**{name: Span(-span.start, planes[name].size) for name, span in box.items()})

    def _sum(
        self, shape: TileShape, box: Sequence[_Output], source: View, winners: View | None
    ) -> Tile:
        k = shape.k
        # Adding to -0 changes nothing, so a lone tap is copied exactly.
        total = _filled(shape, -0.0 if self.combine is Combine.BLEND else 0.0)
        for where, number, weight in _taps(shape, self.combine, box):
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
        if self.combine is not Combine.MEAN:
            return total.get()
        count = k.integer(product(_divisor(k, output) for output in box))
        divisor = count.cast("sitofp", shape.vector_type.element).broadcast(shape.width)
        return total.get().map(lambda value: value / divisor)


def _as_one_image(patch: View, channels: Index) -> View:
    return patch.at(batch=0).with_axes(channel=Axis(channels, 1))


def _divisor(k: KernelBuilder, output: _Output) -> Index:
    axis, position, run = output
    return run.count if axis.divisor == axis.reads else axis.divisor_at(k, position)


def _maximum(shape: TileShape, box: Sequence[_Output], source: View, winners: View | None) -> Tile:
    """The winner is the last NaN, or else the first maximum."""
    best = _filled(shape, -math.inf)
    first = _number(shape, sum(output.run.label for output in box))
    numbers = TileVariable(shape.tile(first for _ in shape.positions))
    for where, number, _ in _taps(shape, Combine.MAX, box):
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
) -> Iterator[tuple[dict[str, Index], list[_Output]]]:
    """Loops over a task's pixels. Gives each one's place in the task, and what it reads."""
    if not axes:
        yield {}, []
        return
    axis, span = axes[0], task[axes[0].name]
    for at in k.range(axis.name, span.size):
        own = _Output(axis, span.start + at, axis.run(k, span.start + at))
        for pixel, box in _outputs(k, axes[1:], task):
            yield {axis.name: at, **pixel}, [own, *box]


def _taps(
    shape: TileShape, combine: Combine, box: Sequence[_Output], weight: Value | None = None
) -> Iterator[tuple[dict[str, Index], Index, Value | None]]:
    """Loops over a box. Gives each input's position, its tap's number and its weight."""
    if not box:
        yield {}, 0, weight
        return
    axis, _, run = box[0]
    for tap in axis.taps(shape.k, run, is_innermost=len(box) == 1):
        position = run.first + tap * axis.reads.step
        label, scale = run.label + tap * axis.reads.label_step, weight
        own = (
            axis.share(shape, position) if combine is Combine.SHARES else axis.weight(shape, label)
        )
        if own is not None:
            scale = own if weight is None else own * weight
        for where, number, whole in _taps(shape, combine, box[1:], scale):
            yield {axis.name: position, **where}, label + number, whole


def _filled(shape: TileShape, number: float) -> TileVariable:
    vector = shape.k.constant(shape.vector_type, number)
    return TileVariable(shape.tile(vector for _ in shape.positions))


def _number(shape: TileShape, number: Index) -> Value:
    """A vector of a tap's number, in integers as wide as the data so that one mask serves both."""
    scalar = shape.k.integer(number).cast("trunc", f"i{shape.vector_type.bits}")
    return scalar.broadcast(shape.width)
