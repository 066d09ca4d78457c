"""The one elementwise loop nest. It merges and orders axes, and picks those that fill a tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import mul

from jitdnn.codegen.access import is_contiguous
from jitdnn.codegen.contract import contract
from jitdnn.codegen.conversion import compute_type, finishing_type
from jitdnn.codegen.elements import Element, is_word
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import Computation, is_long
from jitdnn.codegen.index import Index, clamp, magnitude, maximum, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import INTERLEAVED, TileShape
from jitdnn.codegen.tiling import Blocks, Span, Tiles, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import Axis, View

_TASK_ELEMENTS = 1 << 14
_WIDEST_TRANSPOSE = 16
# Each kind of tile is much code, which a thinner edge of a transpose would not repay.
_THINNEST_EDGE = 4


def sweep(
    k: KernelBuilder,
    out: View,
    *inputs: View,
    function: Callable[..., Value] | None = None,
    phase: str | None = None,
    over: Sequence[str] = (),
    dtype: Element | None = None,
) -> None:
    """Sets each element of `out` to `function` of the inputs' elements at its position.

    With no function it copies the one input, and with no input it writes zeros. Given the name of
    a `phase` it is a parallel phase of its own; otherwise it runs inside the current task. The
    first input may have further axes, `over` which it is summed first, term by term.
    """
    views = _merge_axes([out, *inputs])
    types = {view.dtype for view in views}
    is_move = function is None and (len(types) == 1 or is_word(out.dtype))
    dtype = out.dtype if is_move else dtype or compute_type(*types)
    nest = _Nest.over(
        views, min(k.target.lanes(dtype), _WIDEST_TRANSPOSE), INTERLEAVED if function else 1
    )
    if over:
        nest = nest.with_fine_edge()
    places = nest.tiles(k, views, phase)
    if not over:
        places = (line for tile in places for line in nest.lines_if_scattered(k, tile))
    is_short = isinstance(function, Computation) and not is_long(function.formula)
    for result, *operands in places:
        spread = [name for name in nest.tiled if result[name].size != 1]
        lanes, width = (spread[0], nest.width) if spread else (nest.tiled[0], 1)
        shape = TileShape(k, result.sizes, lanes, width, dtype)
        if over:
            # With so few registers, the loop's own instructions would take most of the time.
            unroll = INTERLEAVED if len(shape.positions) <= 2 else 1
            tile = contract(k, operands[:1], over, lanes, dtype, unroll, in_order=True)
        else:
            tile = shape.load(operands[0]) if operands else shape.zeros()
        if function:
            tile = tile.map(function, *operands[1:], interleave=not is_short)
        tile.store(result)


def pack(k: KernelBuilder, block: View, space: View | None) -> View:
    """A copy of the block at the start of `space`, or with no space the block itself."""
    if space is None:
        return block
    copy = space.resized(block.sizes)
    sweep(k, copy, block)
    return copy


def finish(k: KernelBuilder, result: View, sums: View, then: Epilogue) -> None:
    """Takes whole sums from scratch to their place, through the epilogue."""
    dtype = finishing_type(sums.dtype, result.dtype)
    sweep(k, result, sums, *then.operands, function=then.function, dtype=dtype)


@dataclass(frozen=True)
class _Nest:
    """Loops as (axis, tiles per step), outermost first, round a tile of one or two axes."""

    tiled: Sequence[str]
    width: int
    cuts: Mapping[str, Tiles]
    loops: Sequence[tuple[str, int]]

    @staticmethod
    def over(views: Sequence[View], width: int, vectors: int) -> _Nest:
        out = views[0]
        lanes = (out.by_stride() or list(out.axes))[-1]
        finest = [
            view.by_stride()[-1]
            for view in views[1:]
            if view[lanes].step not in (0, 1) and view.by_stride()
        ]
        tiled = list(dict.fromkeys([lanes, *finest[:1]]))
        for view, name in itertools.product(views, tiled):
            width = view[name].vector_width(width)
        runs = [view[lanes].blocks[-1][0] for view in views if view[lanes].blocks]
        if runs:  # A loop over the few vectors of one block would cost more than they do.
            vectors = INTERLEAVED
        length = width if tiled[1:] else max(width, math.gcd(width * vectors, *runs))
        cuts = {
            name: tiles(size, length if name in tiled else 1) for name, size in out.sizes.items()
        }
        # The loops follow a tensor in memory, not scratch, which is likely to be in the cache.
        guide = next((view for view in views if view.buffer.length is None), out)
        loops = [(name, 1) for name in cuts]
        for view, (name, cut) in itertools.product((out, guide), cuts.items()):
            edges = itertools.accumulate((size for size, _ in reversed(view[name].blocks)), mul)
            loops += [(name, edge // cut.size) for edge in edges if edge % cut.size == 0]

        def distance(loop: tuple[str, int]) -> tuple[int, int]:
            name, step = loop
            return magnitude(replace(guide[name], start=0).offset(step * cuts[name].size)), step

        ordered = sorted(dict.fromkeys(loops), key=distance, reverse=True)
        # However memory lies, the loops over one axis must go from coarse to fine.
        steps = {name: sorted(step for axis, step in ordered if axis == name) for name in cuts}
        return _Nest(tiled, width, cuts, [(name, steps[name].pop()) for name, _ in ordered])

    def with_fine_edge(self) -> _Nest:
        """A run-time remainder goes in pairs of vectors, which is more code but less idle work."""
        lanes = self.tiled[0]
        cut = tiles(self.cuts[lanes].extent, self.cuts[lanes].size, 2 * self.width)
        return replace(self, cuts={**self.cuts, lanes: cut})

    def tiles(
        self, k: KernelBuilder, views: Sequence[View], phase: str | None
    ) -> Iterator[Sequence[View]]:
        """Emits the loops, and yields the views narrowed to one tile."""
        if phase is None:
            yield from self._descend(k, views, self.cuts, self.loops)
            return
        for where in k.parallel(phase, **self._tasks()):
            cuts = {name: block.tiles for name, block in where.items()}
            yield from self._descend(k, [view.at(**where) for view in views], cuts, self.loops)

    def lines_if_scattered(
        self, k: KernelBuilder, views: Sequence[View]
    ) -> Iterator[Sequence[View]]:
        """A square tile as a loop over its lines, unless whole vectors can be transposed.

        Elements that go one by one gain nothing from the square, which is very much code.
        """
        sizes = {name: views[0][name].size for name in self.tiled if views[0][name].size != 1}
        dense = [
            name
            for name, size in sizes.items()
            if any(is_contiguous(view, name, 0, upper_bound(size)) for view in views)
        ]
        if len(sizes) < 2 or len(dense) == 2:
            yield views
            return
        lanes = (dense or self.tiled)[0]
        [across] = sizes.keys() - {lanes}
        for line in k.range(across, sizes[across]):
            yield [view.at(**{across: Span(line, 1)}) for view in views]

    def _descend(
        self,
        k: KernelBuilder,
        views: Sequence[View],
        cuts: Mapping[str, Tiles],
        loops: Sequence[tuple[str, int]],
    ) -> Iterator[Sequence[View]]:
        if not loops:
            yield views
            return
        (name, step), inner = loops[0], loops[1:]
        places: Iterator[tuple[Span, Tiles]]
        if step == 1:
            places = ((span, cuts[name]) for span in self._spans(k, name, cuts[name]))
        else:
            places = ((block, block.tiles) for block in k.blocks(name, cuts[name].in_runs(step)))
        for span, cut in places:
            narrowed = [view.at(**{name: span}) for view in views]
            yield from self._descend(k, narrowed, {**cuts, name: cut}, inner)

    def _spans(self, k: KernelBuilder, name: str, cut: Tiles) -> Iterator[Span]:
        """A transpose takes an edge a line at a time if that is thin, or has a run-time size."""
        for span in k.tiles(name, cut):
            is_tile = isinstance(span.size, int) and span.size >= min(cut.size, _THINNEST_EDGE)
            if self.tiled[1:] and not is_tile and cut.full_count != 0:
                yield from (Span(span.start + line, 1) for line in k.range(name, span.size))
            else:
                yield span

    def _tasks(self) -> dict[str, Blocks]:
        """Cuts the work into pieces that fit the cache, squarish ones if they are transposed."""
        inward = list(dict.fromkeys(name for name, _ in reversed(self.loops)))
        room: Index = _TASK_ELEMENTS
        runs = {}
        for name in dict.fromkeys([*self.tiled, *inward]):
            cut, grain = self.cuts[name], max(step for axis, step in self.loops if axis == name)
            share = math.isqrt(_TASK_ELEMENTS) if name in self.tiled[:-1] else room
            length = maximum(1, share // (cut.size * grain)) * grain
            if isinstance(length, int) and isinstance(cut.count, int):
                length = min(length, cut.count)
            runs[name] = cut.in_runs(length)
            room //= clamp(cut.count, 1, length) * cut.size
        return {name: runs[name] for name in reversed(inward)}


def _step(view: View, axis: str) -> int:
    return magnitude(view[axis].step)


def _merge_axes(views: Sequence[View]) -> list[View]:
    """Drops axes of size 1, and joins neighbours that all views lay out as one."""
    sizes: dict[str, Index] = views[0].sizes
    single = {name: 0 for name, size in sizes.items() if size == 1}
    sizes = {name: size for name, size in sizes.items() if size != 1} or {"element": 1}
    merged = [view.at(**single) for view in views]
    # An axis of size 1 broadcasts, as an absent one does.
    merged = [view.at(**{name: 0 for name in sizes if view[name].size == 1}) for view in merged]
    merged = [
        view.with_axes(**{name: Axis(n, 0) for name, n in sizes.items() if name not in view.axes})
        for view in merged
    ]
    for outer, inner in itertools.pairwise(merged[0].by_stride()):
        joined = [view.merged(inner, [outer, inner]) for view in merged]
        if None not in joined:
            merged = [view for view in joined if view]
    return merged
