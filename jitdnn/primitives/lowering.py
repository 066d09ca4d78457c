"""From memory descriptors to views, and from steps to a plan."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, evaluate, maximum, minimum, product, symbol
from jitdnn.codegen.kernel import WORKERS, Kernel, Step
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, Buffer, View
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, Masked
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.keys import SCRATCHPAD
from jitdnn.core.layout import factors
from jitdnn.core.tracing import Formula
from jitdnn.primitives.attributed import epilogue_of, masked_array
from jitdnn.primitives.choices import Choice, Choices, Setting
from jitdnn.primitives.steps import Copy, Map, Repeat, When
from jitdnn.runtime.launch import Plan

# Plans aim to have work for this many threads.
SERVER_CORES = 64
# Several tasks for each worker leave some to steal, when one core is slower than the rest.
WANTED_TASKS = maximum(1, minimum(WORKERS - 1, 1) * 4 * WORKERS)
# An output of this size would not stay in the last cache until it is read.
_STREAMED_BYTES = 16 << 20


class _HasCycles(Protocol):
    @property
    def cycles(self) -> float: ...


Priced = TypeVar("Priced", bound=_HasCycles)


@dataclass(frozen=True)
class Lowered:
    """A descriptor with its layouts chosen and its work planned."""

    parameters: tuple[Parameter, ...]
    plan: Plan
    choices: Mapping[str, Choice]

    def with_scratchpad(self) -> Lowered:
        """With its scratch, if it needs any, as a last argument that suits today's threads."""
        plan, size = self.plan.with_callers_scratch()
        scratchpad = Parameter(SCRATCHPAD, "scratchpad", MemoryDesc((size,), "u8"), is_output=True)
        return Lowered((*self.parameters, scratchpad), plan, self.choices) if size else self


class Lowering:
    """Collects the run-time sizes and the steps of one primitive."""

    def __init__(
        self,
        name: str,
        target: Target,
        parameters: Sequence[Parameter],
        attributes: Attributes,
        forced: Mapping[str, Setting],
    ) -> None:
        self.name, self.target, self.choose = name, target, Choices(name, forced)
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._attributes = attributes
        self._constants: dict[str, NDArray[Any]] = {}
        self._sizes: dict[str, int] = {}
        self._steps: list[Step] = []
        self._padding: list[View] = []
        self.cycles = 0.0

    def view(self, name: str, axes: Sequence[str], run_time: Sequence[str] = ()) -> View:
        """The parameter with its dims named `axes`.

        The sizes of the `run_time` axes become symbols of those names, and the strides that depend
        on them follow, which keeps their values out of the kernel. Size 0 or 1 stays a constant.
        """
        parameter = self._parameters[name]
        desc, found = parameter.desc, {}
        extent: Index = 1
        inside_out = sorted(enumerate(factors(desc)), key=lambda item: abs(item[1][0][1]))
        for dim, ((count, stride), *blocks) in inside_out:
            axis, step = axes[dim], cast(Index, stride)
            varies = axis in run_time and desc.dims[dim] > 1
            size = self.run_time_size(axis, desc.dims[dim]) if varies else desc.dims[dim]
            if varies or count > 1:
                if not isinstance(extent, int):
                    dense = stride == self.value(extent)
                    step = extent if dense else self.run_time_size(f"{name}.{axis}.stride", stride)
                extent = step * ceil_div(size, product(size for size, _ in blocks))
            found[axis] = Axis(size, step if varies or count > 1 else 0, tuple(blocks))
        view = View(Buffer(name, desc.data_type), {axis: found[axis] for axis in axes})
        if parameter.is_output and desc.inner_blocks and 0 not in desc.dims:
            self._note_padding(view, dict(zip(axes, desc.padded_dims, strict=True)))
        return view.with_axes(**{axis: found[axis].simplified() for axis in axes})

    def optional_view(
        self, name: str, axes: Sequence[str], run_time: Sequence[str] = ()
    ) -> View | None:
        return self.view(name, axes, run_time) if name in self._parameters else None

    def operand(self, name: str, axes: Sequence[str], run_time: Sequence[str] = ()) -> View:
        """An input that broadcasts along its dims of 1."""
        view = self.view(name, axes, run_time)
        return view.at(**{axis: 0 for axis, size in view.sizes.items() if size == 1})

    def constant(
        self,
        name: str,
        values: ArrayLike,
        dtype: data_type,
        axes: Sequence[str],
        run_time: Sequence[str] = (),
    ) -> View:
        """A tensor that the primitive owns. Its values are data, so other values share the code."""
        with np.errstate(over="ignore"):
            array = self._constants[name] = np.array(values, dtype.numpy_dtype, order="C")
        self._parameters[name] = Parameter(0, name, MemoryDesc(array.shape, dtype), False)
        return self.operand(name, axes, run_time)

    def epilogue(self, dst: View, run_time: Sequence[str] = ()) -> Epilogue:
        """The output scales, post-ops and zero points, for dst as `view` gave it."""
        attributes, key = self._attributes, self._parameters[dst.buffer.name].key
        common = [Masked(key, attributes.scale_mask, attributes.scales)] * attributes.has_scales
        return epilogue_of(
            attributes,
            dst,
            self._masked("output scales", common, dst, run_time),
            self.zero_points(dst, run_time),
            lambda name: self.operand(name, list(dst.axes), run_time),
        )

    def zero_points(self, tensor: View, run_time: Sequence[str] = ()) -> View | None:
        """Those that the attributes give a parameter, as `view` gave it."""
        return self._masked("zero points", self._attributes.zero_points, tensor, run_time)

    def scales(self, tensor: View, run_time: Sequence[str] = ()) -> View | None:
        return self._masked("scales", self._attributes.argument_scales, tensor, run_time)

    def value(self, index: Index) -> int:
        """What an index comes to in this problem."""
        return evaluate(index, self._sizes)

    def elements(self, view: View) -> int:
        return self.value(product(view.sizes.values()))

    def overflows_l2(self, *views: View, times: int = 1) -> bool:
        size = sum(self.elements(view) * view.dtype.itemsize for view in views)
        return size > times * self.target.l2_bytes

    def add(self, step: Step, cycles: float) -> None:
        """Appends a step, with a rough idea of its time on one core."""
        self._steps.append(step)
        self.cycles += cycles

    def trial(self) -> Lowering:
        """A copy on which to work out a plan that may not be chosen."""
        trial = copy.copy(self)
        trial._sizes, trial._steps = dict(self._sizes), list(self._steps)
        trial.choose = self.choose.copy()
        return trial

    def adopt(self, trial: Lowering) -> None:
        self._sizes, self._steps, self.cycles = trial._sizes, trial._steps, trial.cycles
        self.choose.made |= trial.choose.made

    def cheapest(self, field: str, options: Mapping[str, Priced], constraint: str) -> Priced:
        """The option with the lowest estimate, unless the plan names another."""
        names = sorted(options, key=lambda name: options[name].cycles)
        return options[self.choose.among(field, names, constraint)]

    def block_room(self, dtype: data_type, share: float) -> int:
        """How many elements a cache block may have: by default, this share of the L2 cache."""
        proposed = int(self.target.l2_bytes * share) >> 10
        kilobytes = self.choose.number("room", proposed, range(1, 1 << 16), "it counts kilobytes")
        return (kilobytes << 10) // dtype.itemsize

    def depth(self, proposed: int) -> int:
        """The most terms that a register tile sums before it stores."""
        return self.choose.number("depth", proposed, range(16, 1 << 14, 16), "vectors stay whole")

    def prefetches(self, proposed: bool) -> bool:
        """Whether a task asks for its next block while it works on the present one."""
        ways = ["next_block", "none"][:: 1 if proposed else -1]
        return self.choose.among("prefetch", ways, "nothing else is fetched ahead") != "none"

    def copy(self, source: View | None, destination: View, portion: str = "") -> None:
        """Appends a copy, or with no source a fill with zeros."""
        if elements := self.elements(destination):
            self.add(Copy(source, destination, portion), elements * destination.dtype.itemsize / 16)

    def streamed_if_large(self, output: View) -> View:
        """For an output that is written once, in order."""
        size = self.elements(output) * output.dtype.itemsize
        if output.buffer.length is not None or size < self.target.l2_bytes:
            return output
        ways = ["cached", "streamed"][:: -1 if size >= _STREAMED_BYTES else 1]
        is_streamed = self.choose.among("stores", ways, "those are the kinds of store") != "cached"
        return replace(output, buffer=replace(output.buffer, is_streamed=is_streamed))

    @contextmanager
    def staged(self, view: View, space: View | None) -> Iterator[View]:
        """Lets steps use `space` for a parameter, copying an input in or an output out."""
        is_output = view.buffer.length is None and self._parameters[view.buffer.name].is_output
        if space and not is_output:
            self.copy(view, space)
        yield space or view
        if space and is_output:
            self.copy(space, view)

    def apply(
        self,
        function: Callable[..., Any],
        destination: View,
        *sources: View,
        then: Epilogue | None = None,
    ) -> None:
        """Appends a step that sets each element to a traced function of the sources' elements."""
        last, count = then and then.formula, len(sources)

        def whole(*values: Any) -> Any:
            result = function(*values[:count])
            return last(result, *values[count:]) if last else result

        if elements := self.elements(destination):
            sources += then.operands if then else ()
            formula = Formula.of(whole, len(sources))
            destination = self.streamed_if_large(destination)
            self.add(
                Map(formula, sources or (destination,), destination),
                elements * len(formula.steps) / 8,
            )

    def fill(self, destination: View, then: Epilogue) -> None:
        """Appends a step that gives each element what an empty sum would."""
        if then:
            self.apply(lambda: 0.0, destination, then=then)
        else:
            self.copy(None, destination)

    @contextmanager
    def repeated(self, name: str, count: int) -> Iterator[Index]:
        """Makes a loop of the steps added meanwhile, and gives its counter."""
        first, cycles = len(self._steps), self.cycles
        yield symbol(name) if count > 1 else 0
        if count > 1:
            self._steps[first:] = [Repeat(name, count, tuple(self._steps[first:]))]
            self.cycles += (self.cycles - cycles) * (count - 1)

    @contextmanager
    def when(self, condition: Index) -> Iterator[None]:
        """Makes the steps added meanwhile depend on a condition."""
        first = len(self._steps)
        yield
        if not isinstance(condition, int):
            self._steps[first:] = [When(condition, tuple(self._steps[first:]))]
        elif not condition:
            del self._steps[first:]

    def finish(self, may_flush_subnormals: bool, works_in_place: bool) -> Lowered:
        self.choose.check_all_used()
        for padding in self._padding:
            self.copy(None, padding, "the padding of ")
        flush = may_flush_subnormals and self._attributes.flush_subnormals
        names, sizes = tuple(self._parameters), tuple(sorted(self._sizes))
        kernel = Kernel(
            self.name, self.target, flush, sizes, names, tuple(self._steps), works_in_place
        )
        plan = Plan(kernel, self._sizes, int(self.cycles), tuple(self._constants.values()))
        return Lowered(tuple(p for p in self._parameters.values() if p.key), plan, self.choose.made)

    def run_time_size(self, name: str, value: int) -> Index:
        """A number that the kernel gets at launch, so that its code does not depend on it."""
        self._sizes[name] = value
        return symbol(name)

    def _masked(
        self, kind: str, entries: Sequence[Masked], tensor: View, run_time: Sequence[str]
    ) -> View | None:
        parameter = self._parameters[tensor.buffer.name]
        for entry in entries:
            if entry.argument == parameter.key:
                values = masked_array(self.name, kind, entry, parameter)
                name = f"{parameter.name}_{kind.replace(' ', '_')}"
                return self.constant(
                    name, values, compute_type(tensor.dtype), list(tensor.axes), run_time
                )
        return None

    def _note_padding(self, view: View, padded_dims: Mapping[str, int]) -> None:
        """No step relies on padding, but an output's is set to zero in case it was dirty."""
        for name, axis in view.axes.items():
            if (padded := padded_dims[name]) > self.value(axis.size):
                whole = (
                    padded
                    if isinstance(axis.size, int)
                    else self.run_time_size(f"{view.buffer.name}.{name}.padded", padded)
                )
                self._padding.append(view.at(**{name: Span(axis.size, whole - axis.size)}))
                view = view.at(**{name: Span(0, whole)})
