"""Zero points of the factors of an integer product.

A source keeps its 8 bits, since sum((x - zero) * w) = sum(x * w) - zero * sum(w). A register tile
takes the last term off in its own type, so the result stays exact. The same serves weights, if the
sums of the source are given. Other zero points need a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from jitdnn.codegen.contract import contract
from jitdnn.codegen.elements import Word, is_word, operand_type, sum_type
from jitdnn.codegen.index import Index, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tile import Tile, TileVariable
from jitdnn.codegen.tiling import Span, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.register_tiles import panel_vectors
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.words import terms_per_word


@dataclass(frozen=True)
class ZeroPoint:
    """That of one factor, as a rule the source. It does not vary along K."""

    value: View
    # The other factor, summed over K. If that is missing, a planner adds a step to sum the weights.
    sums: View | None = None

    def viewed(self, change: Callable[[View], View]) -> ZeroPoint:
        """With each view changed as the result's was."""
        return ZeroPoint(change(self.value), self.sums and change(self.sums))

    def at(self, **where: Index | Span) -> ZeroPoint:
        return self.viewed(lambda view: view.at(**where))

    def with_sums(self, schedule: Schedule, weights: View, over: Sequence[str]) -> ZeroPoint:
        """`weights` are in words, if the product is."""
        if self.sums:
            return self
        kept = {name: size for name, size in weights.sizes.items() if name not in over}
        sums, ones = scratch("weight_sums", sum_type(weights.dtype), kept), None
        if is_word(weights.dtype):
            word = cast(Word, operand_type(weights.dtype))
            ones = schedule.table("ones", _ones(word), data_type.s32, [])
            ones = replace(ones, buffer=replace(ones.buffer, read_as=_left_of(schedule, word)))
        cycles = costs.formula_cycles(schedule.target, schedule.elements(weights), operations=1)
        schedule.add(_WeightSums(weights, ones, sums), cycles)
        return replace(self, sums=sums)

    def taken_off(self, sums: Tile, is_first: Index) -> Tile:
        """A tile's sums for one K block. The first block's get the whole correction."""
        assert self.sums
        result = TileVariable(sums)
        with sums.shape.k.when(is_first):
            result.set(sums.map(lambda x, zero, w: x - zero * w, self.value, self.sums))
        return result.get()

    def fill(self, k: KernelBuilder, space: View) -> None:
        """Sets all of a packed source to the zero point, as its padding must be."""
        if not is_word(space.dtype):
            sweep(k, space, self.value)
            return
        word = cast(Word, space.dtype)

        def repeated(zero: Value) -> Value:
            return (zero & ((1 << 32 // word.count) - 1)) * _ones(word)

        sweep(k, space, self.value, function=repeated, dtype=data_type.s32)


def less_zero_point(schedule: Schedule, view: View, zero_points: View | None, finest: str) -> View:
    """The view itself, or a copy less its zero points, in which `finest` is contiguous."""
    if zero_points is None:
        return view
    sizes = dict(sorted(view.sizes.items(), key=lambda item: item[0] == finest))
    centred = scratch(f"centred_{view.buffer.name}", Word.s16, sizes)
    schedule.map(lambda value, zero: value - zero, centred, view, zero_points, dtype=data_type.f32)
    return centred


def keeps_source(
    schedule: Schedule, src: View, weights: View, zero: ZeroPoint, run: Index, pads: bool = False
) -> bool:
    """Whether to correct the sums, and not to copy the source. A word may lie along `run` terms."""
    terms = schedule.value(run)
    takes_bytes = terms_per_word(schedule.target, src.dtype, weights.dtype, terms, terms) == 4
    if takes_bytes:
        # Padding then has 8 bits too, and a zero point of another type may not fit them.
        is_better = not pads or zero.value.dtype is src.dtype
    else:
        # The source is widened anyway, so a small one is quicker to copy than weights are to sum.
        src_size, weights_size = (product(view.sizes.values()) for view in (src, weights))
        is_better = bool(zero.sums) or schedule.value(src_size - weights_size) > 0
    return schedule.settle("keeps_source", is_better)


def source_of_product(
    schedule: Schedule, src: View, weights: View, zero: ZeroPoint | None, summed: Sequence[str]
) -> tuple[View, ZeroPoint | None]:
    """The source to multiply, and the zero point that it still has."""
    if zero is None:
        return src, None
    is_uniform = zero.value.axes.keys().isdisjoint(summed)
    terms = product(src[name].size for name in summed)
    if is_uniform and keeps_source(schedule, src, weights, zero, terms):
        return src, zero
    return less_zero_point(schedule, src, zero.value, summed[-1]), None


@dataclass(frozen=True)
class _WeightSums:
    """Sums the weights over the axes that `sums` lacks. Words are multiplied by `ones`."""

    weights: View
    ones: View | None
    sums: View

    def emit(self, k: KernelBuilder) -> None:
        weights, sums = self.weights, self.sums
        over = [name for name in weights.axes if name not in sums.axes]
        lanes = (weights.by_stride() or over)[-1]
        over.sort(key=lambda name: name == lanes)
        if lanes in sums.axes:
            tiled, width = lanes, panel_vectors(k.target) * k.target.lanes(sums.dtype)
        else:
            tiled, width = list(sums.axes)[-1], 1
        others = {name: size for name, size in sums.sizes.items() if name != tiled}
        cut = tiles(sums[tiled].size, width)
        for task in k.parallel("sum_weights", **others, **{tiled: cut.in_runs(1)}):
            for span in k.tiles(tiled, task[tiled].tiles):
                part, result = (view.at(**task).at(**{tiled: span}) for view in (weights, sums))
                factors = [self.ones, part] if self.ones else [part]
                contract(k, factors, over, lanes, sums.dtype).store(result)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Sum {self.weights.buffer.name} for each output, to allow for the zero point."


def _ones(word: Word) -> int:
    """The bits of a word whose parts are all 1."""
    return sum(1 << bit for bit in range(0, 32, 32 // word.count))


def _left_of(schedule: Schedule, word: Word) -> Word:
    """A kind of word that the target can multiply by this one."""
    return next(dot.left for dot in schedule.target.dots if dot.right is word)
