"""Cuts a formula with sums and maxima into steps.

If all of them lie along the same axes, one `Rows` step does it all, and reads each row from memory
once. Otherwise some values are computed first, into scratch:

- sums along other axes, unless they cross the rows and can be tallied on the way, as the gradient
  of a layer norm's weight can;
- costly values with fewer axes, such as the reciprocal root of each channel's variance;
- sums of rows that would make poor tasks, which are found in parts and then pooled;
- sums of rows that are many short runs in memory, which `stages.py` cuts in two.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, product
from jitdnn.codegen.reduction import Reduction
from jitdnn.codegen.view import INDICES, Axis, View, scratch
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type
from jitdnn.core.traced_math import maximum
from jitdnn.core.tracing import Formula, Number, Reduce, Traced, apply
from jitdnn.kernels import costs
from jitdnn.kernels.rows.stages import LONGEST_RUN, in_stages, short_run
from jitdnn.kernels.rows.step import MOMENTS, Rows
from jitdnn.kernels.rows.values import Axes, Result, Values
from jitdnn.kernels.schedule import Schedule

# Rows that lie side by side in memory are cut into parts if they are longer than this.
_LONGEST_STRIDED_ROW = 1024
# So are shorter ones, of two parts or more, that span enough elements to crowd a few cache sets.
_TWO_PARTS, _LONGEST_SPAN = 64, 1 << 17
# So are long rows that are too few to share among threads.
_FEW_ROWS, _LONG_ROW = 32, 1 << 15
# A task that tallies takes 32 rows, so fewer than this would leave threads idle.
_ROWS_TO_TALLY = 128
# A small input is copied, for the sake of whole vectors, only if the copy is read this often.
_USES_OF_A_COPY = 16


def plan_rows(
    schedule: Schedule,
    function: Callable[..., Mapping[str, Number]],
    inputs: Mapping[str, View],
    results: Mapping[str, View],
    then: Epilogue | None = None,
    dtype: data_type | None = None,
    rounds_products: bool = False,
) -> None:
    """Adds the steps for `function`, which takes the inputs and gives the results by their names.

    The first input guides the order of the loops and, by default, gives the type to compute in.
    The first result goes through the epilogue, and may share its memory with an input.

    Unless it `rounds_products`, a product is fused with the sum that uses it. That is not for
    formulas from elsewhere: in `s - max(s)`, both must see the same s.
    """

    def by_position(*values: Traced) -> list[Number]:
        found = function(**dict(zip(inputs, values, strict=True)))
        return [found[name] for name in results]

    formula = Formula.of_several(by_position, len(inputs))
    guide, *others = *inputs.values(), *results.values()
    reduced = {
        axis for step in formula.steps if isinstance(step[0], Reduce) for axis in step[0].axes
    }
    unknown = reduced.difference(guide.axes, *(view.axes for view in others))
    assert not unknown, f"no tensor has the axes {unknown}"
    with ExitStack() as copies:
        if (reduced or len(results) > 1) and schedule.elements(guide):
            others = [copies.enter_context(schedule.staged(v, _like(guide, v))) for v in others]
        views = [_squeezed(view) for view in (guide, *others)]
        then = then and then.viewed(_squeezed)
        formula = in_stages(formula, partial(_run_of, schedule, views[0]))
        planner = _Planner(schedule, formula, views, dtype, rounds_products)
        wanted = map(Result, formula.results, views[len(inputs) :])
        planner.compute([each for each in wanted if schedule.elements(each.view)], then)


def _run_of(schedule: Schedule, guide: View, over: Axes) -> tuple[str, ...]:
    if over.isdisjoint(guide.by_stride()[-1:]):
        return ()
    return schedule.settle(f"run of {sorted(over)}", short_run(guide, over, schedule.value))


def _like(guide: View, view: View) -> View | None:
    """Space in the guide's order, for a whole tensor that vectors would cross in strides."""
    order, own_order = guide.by_stride(), view.by_stride()
    if view.sizes != guide.sizes or len(own_order) < len(order) or own_order[-1:] == order[-1:]:
        return None
    sizes = {axis: size for axis, size in view.sizes.items() if axis not in order}
    sizes |= {axis: view[axis].size for axis in order}
    return scratch(f"dense_{view.buffer.name}", view.dtype, sizes)


def _squeezed(view: View) -> View:
    return view.at(**{axis: 0 for axis, size in view.sizes.items() if size == 1})


class _Planner:
    """Decides which values each step finds, and adds the steps to the schedule."""

    def __init__(
        self,
        schedule: Schedule,
        formula: Formula,
        views: Sequence[View],
        dtype: data_type | None,
        rounds_products: bool,
    ) -> None:
        self._schedule, self._given_dtype, self._guide = schedule, dtype, views[0]
        self._dtype = dtype or compute_type(self._guide.dtype)
        self._sizes: dict[str, Index] = {}
        for view in views:
            self._sizes |= view.sizes
        self._values = Values(formula, views, self._sizes, rounds_products)

    def compute(self, results: Sequence[Result], then: Epilogue | None = None) -> None:
        """Adds steps for the results. The last of them writes the first result."""
        results = [each for each in results if self._values.stored.get(each.number) != each.view]
        if not results:
            return None
        over, axes = self._values.rows_of(results[0]), Axes(results[0].view.axes)
        if over is None:
            over = self._rows_beside(results[0], results[1:])
        reductions = self._values.reductions([each.number for each in results], over)
        if over is not None:
            axes = axes.union(
                over, *(self._values.axes[self._values.steps[n][1]] for n in reductions)
            )
            if parts := self._needing_parts(reductions, over, axes):
                rest = [each for each in results[1:] if each.number not in parts]
                is_elementwise = self._values.rows_of(results[0]) is None and not (rest or then)
                self._reduce_in_parts(parts, over, axes, results[:1] if is_elementwise else [])
                return self.compute(results[1:] if is_elementwise else results, then)

        shapes = axes, axes - (over or Axes())
        now = [
            r
            for r in results
            if self._values.rows_of(r) in (over, None) and {*r.view.axes} in shapes
        ]
        now = [results[0], *(each for each in now if each is not results[0])]
        tallied = self._tallied([each for each in results if each not in now], over, axes)
        numbers = [each.number for each in now] + [self._values.steps[n][1] for n, _ in tallied]
        earlier = [each for each in results if each not in now + tallied]
        earlier += self._hoisted(numbers, self._values.reductions(numbers, over), axes, over)
        if earlier:
            self._store(earlier)
            return self.compute(now + tallied, then)

        if over is None and len(now) == 1:
            self._add_map(now[0], then)
        else:
            self._add_rows(now, tallied, over or Axes(), axes, then or Epilogue())
        return None

    # What the formula needs.

    def _rows_beside(self, result: Result, others: Sequence[Result]) -> Axes | None:
        """Rows in which an elementwise result can share its pass with a sum of as many terms."""
        axes = Axes(result.view.axes)
        for number, _ in others:
            operation, *operands = self._values.steps[number]
            if self._values.is_pending_sum(number) and self._values.axes[operands[0]] == axes:
                is_across = operation.axes.isdisjoint(self._guide.by_stride()[-1:])
                return axes.difference(operation.axes) if is_across else Axes(operation.axes)
        return None

    def _hoisted(
        self, numbers: Sequence[int], own: Collection[int], axes: Axes, over: Axes | None
    ) -> list[Result]:
        """What to store before a step with loops over `axes`, which finds the reductions `own`."""
        pending, behind = self._values.pending(numbers), self._values.work_behind(numbers)
        hoisted, needed = [], set(numbers)
        for number in reversed(pending):
            operation, *operands = self._values.steps[number]
            if number not in needed or operation == "constant":
                continue
            (reductions, is_costly), varying = behind[number], self._values.axes[number]
            if isinstance(operation, Reduce):  # The step cannot find any but its own.
                hoists = number not in own
            elif reductions:  # What follows from others alone is stored whole, if it is as small.
                hoists = all(
                    n not in own and varying.isdisjoint(self._values.steps[n][0].axes)
                    for n in reductions
                )
            else:  # The step would repeat it along the axes that it lacks, unless once for a row.
                hoists = (
                    is_costly
                    and varying < axes
                    and not (over is not None and varying.isdisjoint(over))
                )
            if hoists:
                hoisted.append(number)
            else:
                needed.update(operands)
        # Storing rare reductions too spares later steps the code of their passes.
        rare = [
            n for n in self._values.pending(hoisted) if n not in hoisted and self._values.is_rare(n)
        ]
        return [Result(number, self._scratch(number)) for number in [*reversed(hoisted), *rare]]

    def _needing_parts(self, reductions: Sequence[int], over: Axes, axes: Axes) -> list[int]:
        """If the rows would make poor tasks, the reductions of the first pass over them.

        Long strided rows would not stay in the cache, and a few long rows would leave threads idle.
        Rows with a maximum stay whole, since their exponentials are kept from pass to pass.
        """
        usual = [number for number in reductions if not self._values.is_rare(number)]
        kinds = [self._values.steps[number][0].kind for number in usual]
        if not usual or not over or "max" in kinds:
            return []
        length, rows = self._size(over), self._size(axes - over)
        innermost = [axis for axis in self._guide.by_stride() if axis in axes][-1:]
        extents = (self._guide[axis].stride * self._sizes[axis] for axis in over)
        span = max(abs(self._schedule.value(extent)) for extent in extents)
        is_long = length > _LONGEST_STRIDED_ROW or (length > _TWO_PARTS and span > _LONGEST_SPAN)
        is_strided = over.isdisjoint(innermost) and is_long
        needs_parts = is_strided or (rows < _FEW_ROWS and length >= _LONG_ROW)
        if not self._schedule.settle(f"parts of {usual}", needs_parts):
            return []
        alike = [n for n, kind in zip(usual, kinds, strict=True) if kind == kinds[0]]
        if kinds[0] in MOMENTS:
            moments = [n for n, kind in zip(usual, kinds, strict=True) if kind in MOMENTS]
            return [
                n for n in moments if self._values.steps[n][1:] == self._values.steps[usual[0]][1:]
            ]
        return [n for n in alike if {*self._values.pending([n])}.intersection(usual) == {n}]

    def _tallied(self, results: Sequence[Result], over: Axes | None, axes: Axes) -> list[Result]:
        """The sums across rows that a step can gather as it goes, and so read each row once."""
        if not over or over.isdisjoint(self._guide.by_stride()[-1:]):
            return []
        # Two results may be one value, which is tallied once.
        found = {
            number: Result(number, view)
            for number, view in results
            if self._values.is_pending_sum(number)
            and self._values.steps[number][0].axes == axes - over
            and self._values.axes[self._values.steps[number][1]] == axes
            and {*view.axes} == over
        }
        if not found:
            return []
        has_rows = self._size(axes - over) >= _ROWS_TO_TALLY and self._size(over) < _LONG_ROW
        is_tallied = self._schedule.settle(f"tallies of {[*found]}", has_rows)
        return [*found.values()] if is_tallied else []

    def _size(self, axes: Axes) -> int:
        return self._schedule.value(product(self._sizes[axis] for axis in axes))

    # Steps.

    def _store(self, results: Sequence[Result]) -> None:
        self.compute(results)
        for number, view in results:
            if view.buffer == self._scratch(number).buffer:
                self._values.stored[number] = view

    def _scratch(self, number: int) -> View:
        order = dict.fromkeys([*self._guide.by_stride(), *self._sizes])
        sizes = {axis: self._sizes[axis] for axis in order if axis in self._values.axes[number]}
        return scratch(f"value{number}", self._dtype, sizes)

    def _add_map(self, result: Result, then: Epilogue | None) -> None:
        function, inputs = self._values.as_function([result.number])
        inputs = self._spread(inputs, Axes(), Axes(result.view.axes))
        self._schedule.map(
            lambda *each: function(*each)[0],
            result.view,
            *inputs.values(),
            then=then,
            dtype=self._given_dtype,
        )

    def _add_rows(
        self,
        results: Sequence[Result],
        tallied: Sequence[Result],
        over: Axes,
        axes: Axes,
        then: Epilogue,
    ) -> None:
        terms = [self._values.steps[each.number][1] for each in tallied]
        function, inputs = self._values.as_function([*(each.number for each in results), *terms])
        inputs = self._spread(inputs, over, axes)
        outputs = {f"result{index}": each.view for index, each in enumerate(results)}
        operands = {f"operand{index}": view for index, view in enumerate(then.operands)}
        totals = {f"total{index}": each.view for index, each in enumerate(tallied)}
        whole = self._reduction(inputs | outputs, operands | totals, over, axes)
        reduction, tallies = whole.with_tallies(*(f"value{each.number}" for each in tallied))
        formula = Formula.of_several(function, len(inputs))
        self._add(Rows(formula, reduction, (*inputs,), (*outputs, *tallies), then, (*operands,)))
        if tallied:
            self._pool(partial(_pooled, "sum"), tallies, whole, totals, [*whole.kept, "part"])

    def _reduce_in_parts(
        self, numbers: Sequence[int], over: Axes, axes: Axes, beside: Sequence[Result]
    ) -> None:
        """One step reduces each part, which is compact in memory, and a second pools the parts.

        The first also stores the elementwise results `beside` them.
        """
        first, element = self._values.steps[numbers[0]]
        pool: Callable[..., list[Traced]] = partial(_pooled, first.kind)
        extra = []
        if first.kind in MOMENTS:
            kinds = {self._values.steps[number][0].kind: number for number in numbers}
            numbers = [
                kinds.get(kind) or self._values.append(Reduce(kind, over), element)
                for kind in MOMENTS
            ]
            pool, extra = _pooled_moments, [self._values.append(Reduce("count", over))]
        own = [*numbers, *extra]
        wanted = [*(each.number for each in beside), *own]
        self._store(self._hoisted(wanted, own, axes, over))

        function, inputs = self._values.as_function(wanted)
        outputs = {f"result{index}": each.view for index, each in enumerate(beside)}
        inputs = self._spread(inputs, over, axes)
        totals = {f"total{number}": self._scratch(number) for number in numbers}
        whole = self._reduction(inputs | outputs, totals, over, axes)
        length = whole.compact_length(self._schedule.value)
        length = self._schedule.settle(f"length of {numbers}", length)
        parts, partials = whole.in_parts(length, *(f"value{number}" for number in own))
        formula = Formula.of_several(function, len(inputs))
        self._add(Rows(formula, parts, (*inputs,), (*outputs, *partials)))

        self._pool(pool, partials, whole, totals, [*whole.over, "part"])
        self._values.stored.update(zip(numbers, totals.values(), strict=True))

    def _pool(
        self,
        pool: Callable[..., list[Traced]],
        partials: dict[str, View],
        whole: Reduction,
        totals: Collection[str],
        across: Sequence[str],
    ) -> None:
        """Adds the step that takes the results of parts to those tensors of the whole."""
        tensors = partials | {name: whole.tensors[name] for name in totals}
        formula = Formula.of_several(partial(pool, across), len(partials))
        pooling = Reduction.of(tensors, across, self._dtype)
        self._add(Rows(formula, pooling, (*partials,), (*totals,)))

    def _spread(self, inputs: Mapping[str, View], over: Axes, axes: Axes) -> dict[str, View]:
        """Lets a step with these axes join a short innermost one with the next, for whole vectors.

        Small inputs that have only one of the two, as a group's mean does, are copied to have both.
        """
        pair = self._guide.by_stride()[-2:]
        if len(pair) < 2 or not over.isdisjoint(pair) or not axes.issuperset(pair):
            return dict(inputs)
        outer, inner = pair
        narrow = [name for name, v in inputs.items() if outer in v.axes and inner not in v.axes]
        uses = (self._size(axes.difference(inputs[name].axes, pair)) for name in narrow)
        if (
            self._size(Axes([inner])) > LONGEST_RUN
            or min(uses, default=0) < _USES_OF_A_COPY
            or not self._guide.merged(inner, pair)
            or any(inputs[name].buffer == INDICES for name in narrow)
        ):
            return dict(inputs)
        spread = dict(inputs)
        for name in narrow:
            view = inputs[name]
            order = [*(axis for axis in view.axes if axis != outer), *pair]
            label = f"spread{len(self._schedule.steps)}_{view.buffer.name}"
            spread[name] = scratch(label, view.dtype, {axis: self._sizes[axis] for axis in order})
            self._schedule.copy(view, spread[name])
        return spread

    def _reduction(
        self, tensors: Mapping[str, View], others: Mapping[str, View], over: Axes, axes: Axes
    ) -> Reduction:
        """The tensor that varies along most axes guides the loops, with any that it lacks."""
        name = max(tensors, key=lambda name: len(tensors[name].by_stride()))
        guide = tensors[name]
        if missing := sorted(axes - guide.axes.keys()):
            name, guide = "guide", guide.with_axes(**{a: Axis(self._sizes[a], 0) for a in missing})
        return Reduction.of({name: guide, **tensors, **others}, over, self._dtype)

    def _add(self, step: Rows) -> None:
        schedule, elements = self._schedule, self._schedule.elements(step.reduction.guide)
        step = replace(step, reduction=step.reduction.fitted(schedule.value))
        schedule.add(step, costs.rows_cycles(schedule.target, elements))


def _pooled(kind: str, axes: Sequence[str], *partials: Traced) -> list[Traced]:
    return [apply(Reduce(kind, Axes(axes)), each) for each in partials]


def _pooled_moments(axes: Sequence[str], *partials: Traced) -> list[Traced]:
    """As in `Rows`, the distances from a rough mean then correct it."""
    means, variances, counts = partials
    count = along.sum(counts, axes)
    rough_mean = along.sum(counts * means, axes) / count
    gaps = means - rough_mean
    error = along.sum(counts * gaps, axes) / count
    mean_square = along.sum(counts * (variances + gaps * gaps), axes) / count
    return [rough_mean + error, maximum(mean_square - error * error, 0)]
