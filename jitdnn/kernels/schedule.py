"""The schedule: a kernel's steps in the order in which they run, as planners add them."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import is_long
from jitdnn.codegen.index import Index, Sizes, evaluate, maximum, minimum, product, symbol
from jitdnn.codegen.kernel import WORKERS, Step, points
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import tiles
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.choices import Choices
from jitdnn.core.data_types import data_type
from jitdnn.core.tracing import Formula
from jitdnn.kernels import costs
from jitdnn.kernels.steps import Copy, Map, Repeat, Retargeted, Sum, When

# Plans aim to have work for this many threads, and give up some efficiency for the first few.
SERVER_CORES, FEW_TASKS = 64, 8
# Several tasks for each worker leave some to steal, when one core is slower than the rest.
WANTED_TASKS = maximum(1, minimum(WORKERS - 1, 1) * 4 * WORKERS)
# Tasks that repeat no work may be smaller still, and then end more evenly.
WANTED_SMALL_TASKS = maximum(1, minimum(WORKERS - 1, 1) * 12 * WORKERS)
# An output of this size would not stay in the last cache until it is read.
_STREAMED_BYTES = 16 << 20
# Where along an octave sizes are sampled. Uneven steps meet different remainders.
_SAMPLES = 0.07, 0.23, 0.45, 0.61, 0.83, 1
# A range of no more sizes than this is not worth finding the middle of.
_NARROW = 32
# What planners add to, and so what a trial has its own copy of.
_GROWING = "steps", "cycles", "constants", "definitions", "order", "preparation", "_largest"


class _HasCycles(Protocol):
    @property
    def cycles(self) -> float: ...


T = TypeVar("T")
Priced = TypeVar("Priced", bound=_HasCycles)


def _samples(ranges: Mapping[str, range], related: Collection[Index]) -> list[dict[str, int]]:
    """Sizes from the octave that ends with the typical ones."""
    samples = []
    for share in _SAMPLES if ranges else [1]:
        sample = {}
        for name, sizes in ranges.items():
            is_wide = len(sizes) > _NARROW and sizes[-1] > 2 * sizes[0]
            top = sizes[-1] // 2 if is_wide else sizes[-1]
            bottom = max(sizes[0], top // 2 + 1)
            sample[name] = bottom + round(share * (top - bottom))
        if any(evaluate(size, sample) < 1 for size in related):
            # An image of those sizes would be smaller than its kernel.
            sample = {name: sizes[-1] for name, sizes in ranges.items()}
        samples.append(sample)
    return samples


def class_mean(estimates: Sequence[float]) -> float:
    """Of an estimate for each sample. The last is a power of two, and by far the most common."""
    return (statistics.fmean(estimates) + 2 * estimates[-1]) / 3


class Preparation(NamedTuple):
    """The steps that depend on constant weights alone, which run once and not in each call."""

    steps: tuple[Step, ...] = ()
    # What they make: scratch that outlives them, and that the kernel takes in place of the weights.
    result: Buffer | None = None


class OrderUnavailable(Exception):
    """No plan for these very sizes adds terms in the order that their size class does."""


class Schedule:
    """Collects the steps of one kernel, with the run-time sizes and the tables that they read.

    `outputs` names the buffers that the kernel writes for its caller, and `frozen` the weights that
    are the same in every call, if any are.

    For a general kernel, `ranges` has the values that each symbol may take, and `related` the sizes
    that follow from those. Its steps must be right for all of them. A specialised kernel has no
    symbols, and `kept_order` is what `settle` recorded for its class.
    """

    def __init__(
        self,
        target: Target,
        choose: Choices,
        outputs: Collection[str] = (),
        ranges: Mapping[str, range] | None = None,
        related: Collection[Index] = (),
        kept_order: Mapping[str, Any] | None = None,
        frozen: str | None = None,
    ) -> None:
        self.target, self.choose, self.outputs = target, choose, outputs
        self.ranges, self.kept_order = ranges or {}, kept_order or {}
        self.steps: list[Step] = []
        self.preparation, self._frozen = Preparation(), frozen
        self.constants: dict[str, int] = {}
        self.definitions: dict[str, Index] = {}
        self.order: dict[str, Any] = {}
        self.tables: dict[str, NDArray[Any]] = {}
        # A rough idea of the time that the steps take on one core.
        self.cycles = 0.0
        self._largest = {name: sizes[-1] for name, sizes in self.ranges.items()}
        self._samples = _samples(self.ranges, related)

    # Values that reach the kernel at launch, so that its code does not depend on them.

    def run_time_constant(self, name: str, value: int) -> Index:
        """A number that differs from one size class to the next, which may then share a kernel."""
        if not self.ranges:
            return value
        self.constants[name] = self._largest[name] = value
        return symbol(name)

    def define(self, name: str, index: Index) -> Index:
        """A symbol for an index, which the kernel then works out once for all its tasks."""
        if isinstance(index, int):
            return index
        assert name not in self.definitions, f"{name} names two sizes"
        self.definitions[name], self._largest[name] = index, self.value(index)
        return symbol(name)

    def table(self, name: str, values: ArrayLike, dtype: data_type, axes: Sequence[str]) -> View:
        """Numbers that the kernel owns. The view broadcasts along their axes of size 1."""
        assert name not in self.tables, f"{name} names two tables"
        with np.errstate(over="ignore"):
            array = self.tables[name] = np.array(values, dtype.numpy_dtype, order="C")
        layout = zip(axes, array.shape, array.strides, strict=True)
        varying = {axis: Axis(n, stride // dtype.itemsize) for axis, n, stride in layout if n != 1}
        return View(Buffer(name, dtype), varying)

    def value(self, index: Index) -> int:
        """What an index comes to in this problem, or in the largest of its class."""
        return evaluate(index, self._largest)

    def typical(self, index: Index) -> int:
        """As `value`, but in the middle of a range that spans more than an octave."""
        return evaluate(index, self._completed(self._samples[-1]))

    def least(self, index: Index) -> int:
        """What an index comes to in the smallest problem of the class."""
        return evaluate(index, {name: sizes[0] for name, sizes in self.ranges.items()})

    def samples(self) -> list[Sizes]:
        """The symbols' values in a few problems up to the typical one, to average estimates on."""
        return list(map(self._completed, self._samples))

    def _completed(self, given: dict[str, int]) -> Sizes:
        return Sizes(given | self.constants, self.definitions.items())

    def elements(self, view: View) -> int:
        return self.value(product(view.sizes.values()))

    def overflows_l2(self, *views: View, times: int = 1) -> bool:
        size = self.typical(sum(product(v.sizes.values()) * v.dtype.itemsize for v in views))
        return size > times * self.target.l2_bytes

    # Decisions, each of which a person or the tuner may overrule.

    def trial(self) -> Schedule:
        """A copy on which to work out a plan that may not be chosen."""
        trial = copy.copy(self)
        for name in _GROWING:
            setattr(trial, name, copy.copy(getattr(self, name)))
        trial.choose = self.choose.copy()
        return trial

    def adopt(self, trial: Schedule) -> None:
        order = self.order | trial.order
        for name in _GROWING:
            setattr(self, name, getattr(trial, name))
        self.order = order
        self.choose.made |= trial.choose.made

    def settle(self, name: str, proposed: T) -> T:
        """For each decision that affects rounding. A specialised kernel takes that of its class."""
        self.order[name] = self.kept_order.get(name, proposed)
        return cast(T, self.order[name])

    def cheapest(
        self,
        field: str,
        options: Mapping[str, Priced],
        constraint: str,
        order_of: Callable[[str], object] | None = None,
    ) -> Priced:
        """The option with the lowest estimate, unless the plan names another.

        If options round differently, `order_of` takes a name and is equal for those that do not.
        """
        names = sorted(options, key=lambda name: options[name].cycles)
        if order_of:
            order = self.settle(field, order_of(names[0]))
            names.sort(key=lambda name: order_of(name) != order)
            if order_of(names[0]) != order:
                raise OrderUnavailable(field)
        return options[self.choose.among(field, names, constraint)]

    def block_room(self, dtype: data_type, share: float) -> int:
        """How many elements a cache block may have: by default, this share of the L2 cache."""
        proposed = int(self.target.l2_bytes * share) >> 10
        kilobytes = self.choose.number("room", proposed, range(1, 1 << 16), "it counts kilobytes")
        return (kilobytes << 10) // dtype.itemsize

    def depth(self, proposed: int) -> int:
        """The length of a K block: the most terms that a register tile sums before it stores."""
        return self.choose.number("depth", proposed, range(16, 1 << 14, 16), "vectors stay whole")

    def prefetches(self, proposed: bool) -> bool:
        """Whether a task asks for its next block while it works on the present one."""
        ways = ["next_block", "none"] if proposed else ["none", "next_block"]
        return self.choose.among("prefetch", ways, "nothing else is fetched ahead") != "none"

    def streamed_if_large(self, output: View, is_costly: bool = False) -> View:
        """For an output that is written once, in order. Costly values hide a store's wait."""
        size = self.elements(output) * output.dtype.itemsize
        if output.buffer.length is not None or size < self.target.l2_bytes:
            return output
        repays = size >= _STREAMED_BYTES and not is_costly
        ways = ["streamed", "cached"] if repays else ["cached", "streamed"]
        is_streamed = self.choose.among("stores", ways, "those are the kinds of store") != "cached"
        return replace(output, buffer=replace(output.buffer, is_streamed=is_streamed))

    # Work on frozen weights.

    def is_frozen(self, view: View) -> bool:
        """Whether it views frozen weights, in the latest form that the preparation gives them."""
        result = self.preparation.result
        return view.buffer.name == (result.name if result else self._frozen)

    @contextmanager
    def preparing(self, source: View, space: View) -> Iterator[None]:
        """For steps that fill scratch from `source` alone. If that is frozen, they run only once.

        Later steps must then read `space`, since the kernel no longer gets the source.
        """
        first, cycles = len(self.steps), self.cycles
        yield
        if self.is_frozen(source):
            steps = *self.preparation.steps, *self.steps[first:]
            self.preparation, self.cycles = Preparation(steps, space.buffer), cycles
            del self.steps[first:]

    def packs_once(self, view: View) -> bool:
        """Whether `pack` is free. A lasting copy of large weights is not worth its memory."""
        return self.is_frozen(view) and not self.overflows_l2(view)

    def pack(self, source: View, space: View, padding: View | None = None) -> None:
        """Appends a copy of the whole of a factor to scratch, after clearing any `padding`."""
        with self.preparing(source, space) if self.packs_once(source) else nullcontext():
            if padding:
                self.copy(None, padding, "the padding of ")
            self.copy(source, space)

    # Steps.

    def add(self, step: Step, cycles: float) -> None:
        self.steps.append(step)
        self.cycles += cycles

    def copy(self, source: View | None, destination: View, portion: str = "") -> None:
        """Appends a copy, or with no source a fill with zeros."""
        if elements := self.elements(destination):
            cycles = costs.copy_cycles(self.target, elements * destination.dtype.itemsize)
            self.add(Copy(source, destination, portion), cycles)

    def sum(self, terms: View, total: View | None, runs: Mapping[str, int] | None = None) -> None:
        """Appends a sum over the axes that `total` lacks, if that is wanted.

        For more tasks than few totals give, boxes with the lengths in `runs` are summed first.
        """
        if total is None:
            return
        if not (elements := self.elements(terms)):
            self.copy(None, total)
        elif runs:
            parts = {name: tiles(terms[name].size, 1).in_runs(run) for name, run in runs.items()}
            sizes = {"part": points(parts), **total.sizes}
            sums = scratch(f"parts_{total.buffer.name}", data_type.f64, sizes)
            self.add(Sum(terms, sums, parts=parts), costs.sum_cycles(self.target, elements))
            self.sum(sums, total)
        else:
            self.add(Sum(terms, total), costs.sum_cycles(self.target, elements))

    def map(
        self,
        function: Callable[..., Any],
        destination: View,
        *sources: View,
        then: Epilogue | None = None,
        dtype: data_type | None = None,
    ) -> None:
        """Appends a step that sets each element to a traced function of the sources' elements."""
        last, count = then.formula if then else None, len(sources)

        def whole(*values: Any) -> Any:
            result = function(*values[:count])
            return last(result, *values[count:]) if last else result

        if elements := self.elements(destination):
            sources += then.operands if then else ()
            formula = Formula.of(whole, len(sources))
            destination = self.streamed_if_large(destination, is_long(formula))
            self.add(
                Map(formula, sources or (destination,), destination, dtype),
                costs.formula_cycles(self.target, elements, len(formula.steps)),
            )

    def fill(self, destination: View, then: Epilogue) -> None:
        """Appends a step that gives each element what an empty sum would."""
        if then:
            self.map(lambda: 0.0, destination, then=then)
        else:
            self.copy(None, destination)

    @contextmanager
    def staged(self, view: View, space: View | None) -> Iterator[View]:
        """Lets steps use `space` in place of a view, copying an input in or an output out."""
        is_output = view.buffer.name in self.outputs
        if space and not is_output:
            self.pack(view, space)
        yield space or view
        if space and is_output:
            self.copy(space, view)

    @contextmanager
    def repeated(self, name: str, count: int) -> Iterator[Index]:
        """Makes a loop of the steps added meanwhile, and gives its counter."""
        first, cycles = len(self.steps), self.cycles
        yield symbol(name) if count > 1 else 0
        if count > 1:
            self.steps[first:] = [Repeat(name, count, tuple(self.steps[first:]))]
            self.cycles += (self.cycles - cycles) * (count - 1)

    @contextmanager
    def retargeted(self, target: Target) -> Iterator[None]:
        """Plans the steps added meanwhile, and their preparation, for other vectors."""
        usual, first, prepared = self.target, len(self.steps), len(self.preparation.steps)
        self.target = target
        yield
        self.target = usual
        self.steps[first:] = [Retargeted(target, tuple(self.steps[first:]))]
        steps, result = self.preparation
        if steps[prepared:]:
            steps = *steps[:prepared], Retargeted(target, steps[prepared:])
            self.preparation = Preparation(steps, result)

    @contextmanager
    def when(self, condition: Index) -> Iterator[None]:
        """Makes the steps added meanwhile depend on a condition."""
        first = len(self.steps)
        yield
        if not isinstance(condition, int):
            self.steps[first:] = [When(condition, tuple(self.steps[first:]))]
        elif not condition:
            del self.steps[first:]
