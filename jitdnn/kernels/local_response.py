"""Local response normalization, whose sums are over a sliding window and so are not rows."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import traced
from jitdnn.codegen.index import Index, magnitude, maximum, minimum, product
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tiling import Blocks, Span, tiles
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule

_BLOCK_ELEMENTS = 1 << 15
_VECTOR_GRAIN = 16
# How far a window reaches along each of its axes, before its centre and after it.
Reach = Mapping[str, tuple[int, int]]


class Response(NamedTuple):
    """x * w**-beta, where w = offset + scale * the sum of x * x over a window."""

    offset: float
    scale: float
    beta: float

    def base(self, total: Any) -> Any:
        return self.offset + self.scale * total

    @property
    def largest_f32_square(self) -> float:
        """Up to this, sums of squares and w**(beta + 1) stay well inside the range of f32."""
        return float(2 ** (100 / (abs(self.beta) + 1)) / max(abs(self.scale), 2**-20))


class _Scratch(NamedTuple):
    """A task's terms of the window sums, between zeros, and space for its w."""

    padded: View
    kept: View


@dataclass(frozen=True)
class _Normalize:
    """The response or its gradient. A task has whole each axis along which the window lies."""

    src: View
    diff_dst: View | None
    result: View
    then: Epilogue
    response: Response
    reach: Reach
    grid: Mapping[str, Blocks]
    space: _Scratch
    # In f64, for a task whose elements are too large for f32.
    wide_space: _Scratch | None

    def emit(self, k: KernelBuilder) -> None:
        for task in k.parallel("normalize", **self.grid):
            self._emit_task(k, task)

    def _emit_task(self, k: KernelBuilder, task: Mapping[str, Span]) -> None:
        x, is_large = self.src.at(**task), k.variable(k.constant(Type("i1"), 0))

        def watched_square(x: Value) -> Value:
            square = x * x
            is_large.set(is_large.get() | (square > self.response.largest_f32_square).any())
            return square

        self._fill(k, self.space, x, watched_square)
        if self.wide_space is None:
            self._finish(k, self.space, task)
            return
        with k.when(is_large.get().equals(0)):
            self._finish(k, self.space, task)
        with k.when(is_large.get()):
            self._fill(k, self.wide_space, x, lambda x: x * x)
            self._finish(k, self.wide_space, task)

    def _fill(
        self, k: KernelBuilder, space: _Scratch, x: View, square: Callable[..., Value]
    ) -> None:
        block, radii = space.padded.resized(x.sizes), _radii(self.reach)
        whole = {name: Span(0, x[name].size + 2 * radius) for name, radius in radii.items()}
        for name, radius in radii.items():
            for start in (0, radius + x[name].size) if radius else ():
                sweep(k, block.at(**whole | {name: Span(start, radius)}))
        sweep(k, self._terms(space, x), x, function=square)

    def _finish(self, k: KernelBuilder, space: _Scratch, task: Mapping[str, Span]) -> None:
        x, result, then = self.src.at(**task), self.result.at(**task), self.then.at(**task)
        base, (_, scale, beta) = self.response.base, self.response
        terms, taps = self._terms(space, x), [f"{name}_tap" for name in self.reach]
        window = _windows(terms, self.reach)
        if self.diff_dst is None:
            function = then.after(traced(lambda total, x: x * base(total) ** -beta, 2), 2)
            sweep(k, result, window, x, *then.operands, function=function, over=taps)
            return
        w, power = (space.kept.at(value=number).resized(x.sizes) for number in range(2))
        sweep(k, w, window, function=traced(base, 1), over=taps)
        dy = self.diff_dst.at(**task)
        sweep(k, power, w, dy, function=traced(lambda w, dy: dy * w**-beta, 2))
        sweep(k, terms, power, x, w, function=traced(lambda power, x, w: power * x / w, 3))
        # An element's gradient comes from the windows that hold it, which lie the other way round.
        mirrored = _windows(terms, {name: (b, a) for name, (a, b) in self.reach.items()})
        slope = traced(lambda total, x, power: power - 2 * scale * beta * x * total, 3)
        sweep(k, result, mirrored, x, power, function=slope, over=taps)

    def _terms(self, space: _Scratch, x: View) -> View:
        inside = {name: Span(radius, x[name].size) for name, radius in _radii(self.reach).items()}
        return space.padded.resized(x.sizes).at(**inside)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return (
            f"Normalize {self.src.buffer.name} by sums along {', '.join(self.reach)}, in blocks "
            "that fit the L2 cache, with the terms between zeros so that edges are not special."
        )


def _radii(reach: Reach) -> dict[str, int]:
    return {name: max(sides) for name, sides in reach.items()}


def _windows(terms: View, reach: Reach) -> View:
    """With a further axis of taps for each axis of the window."""
    for name, (before, after) in reach.items():
        taps = {f"{name}_tap": Axis(before + 1 + after, terms[name].stride)}
        terms = terms.at(**{name: Span(-before, terms[name].size)}).with_axes(**taps)
    return terms


def plan_response(
    schedule: Schedule,
    response: Response,
    reach: Reach,
    src: View,
    diff_dst: View | None,
    result: View,
    then: Epilogue,
) -> None:
    """The result is the response or, given `diff_dst`, the gradient of src."""
    if not (elements := schedule.elements(result)):
        return
    farthest = {name: schedule.value(src[name].size) - 1 for name in reach}
    reach = {n: (min(a, farthest[n]), min(b, farthest[n])) for n, (a, b) in reach.items()}
    for outer, inner in itertools.pairwise(result.by_stride()):
        views = [src, diff_dst or src, result, *then.operands]
        if outer not in reach and inner not in reach and (merged := _merged(views, outer, inner)):
            src, diff_dst, result = merged[0], diff_dst and merged[1], merged[2]
            then = replace(then, operands=tuple(merged[3:]))
    grid, sizes = _cut(schedule, result, reach)
    padded = {name: size + 2 * _radii(reach).get(name, 0) for name, size in sizes.items()}

    def space(dtype: data_type) -> _Scratch:
        return _Scratch(
            scratch(f"{dtype.name}_terms", dtype, padded, per_worker=True),
            scratch(f"{dtype.name}_powers", dtype, {"value": 2, **sizes}, per_worker=True),
        )

    dtype = compute_type(src.dtype)
    wide_space = None if dtype is data_type.f64 else space(data_type.f64)
    step = _Normalize(src, diff_dst, result, then, response, reach, grid, space(dtype), wide_space)
    schedule.add(step, costs.formula_cycles(schedule.target, elements, 24))


def _merged(views: Sequence[View], outer: str, inner: str) -> list[View] | None:
    """With two axes as one, so that a block need not end where a row does."""
    merged = []
    for view in views:
        present = [name for name in (outer, inner) if name in view.axes]
        whole = view.merged(inner, present) if present else view
        if whole is None or len(present) == 1:
            return None
        merged.append(whole)
    return merged


def _cut(
    schedule: Schedule, result: View, reach: Reach
) -> tuple[dict[str, Blocks], dict[str, Index]]:
    """The grid of tasks and the sizes of the largest, both from the outermost axis inwards.

    A task's elements decide whether it computes in f64. So a general kernel works the lengths out
    from its run-time sizes, and cuts exactly where a specialised one does.
    """
    order = sorted(result.axes, key=lambda name: magnitude(result[name].step))
    sizes = {name: result[name].size for name in reach}
    budget, grid = _BLOCK_ELEMENTS // product(sizes.values()), {}
    for name in (name for name in order if name not in reach):
        size, grain = result[name].size, _VECTOR_GRAIN if result[name].step == 1 else 1
        length = maximum(1, budget // grain) * grain
        if name != order[-1] and schedule.value(size) <= schedule.value(length):
            # The largest problem leaves the least budget, so the axis is whole in all of them.
            grid[name], sizes[name] = tiles(size, 1).in_blocks(1), size
        else:
            if schedule.least(length) == grain:
                length = grain
            grid[name], sizes[name] = tiles(size, 1).in_runs(length), minimum(length, size)
        budget //= sizes[name]
    return dict(reversed(grid.items())), {name: sizes[name] for name in reversed(order)}
