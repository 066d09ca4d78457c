"""A program: a graph at known sizes, as a list of kernels and one arena."""

from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple

from jitdnn.core.attributes import Attributes
from jitdnn.core.buffers import address_of
from jitdnn.core.data_types import data_type_of
from jitdnn.core.descriptor import MemoryDesc, dense, described
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.arena import plan_arena
from jitdnn.graph.passes.layouts import choose_layouts, is_packed
from jitdnn.operators import eager
from jitdnn.operators.eager import Array
from jitdnn.operators.lowering import Problem
from jitdnn.operators.views import Strided, Viewing
from jitdnn.runtime import code, host, settings, verbose
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.lowered import Lowered, Wish
from jitdnn.runtime.sequence import Address, KernelSequence, Launch
from jitdnn.runtime.shortcut import ArrayShortcut

# While it is set, `run_at` adds its program to this list, with the seconds that each kernel took.
stopwatch: ContextVar[list[tuple["Program", list[float]]] | None] = ContextVar(
    "stopwatch", default=None
)


class Step(NamedTuple):
    equation: Equation
    lowered: Lowered


class Program:
    """Several threads may call it at once. Each call gives new arrays."""

    def __init__(
        self, symbolic: Graph, sizes: Mapping[str, int], inputs: Sequence[Strided]
    ) -> None:
        """`sizes` has the value of each symbol, and `inputs` the layouts that arguments have."""
        graph, varying = symbolic.at_sizes(sizes)
        self.graph, self._places, self._arrays = choose_layouts(graph, inputs)
        self._known: dict[Hashable, Lowered] = {}
        self.steps = [
            Step(equation, self._lowered(equation, varying))
            for equation in self.graph.equations
            if _runs(equation)
        ]
        results = [self._places[value].buffer for value in self.graph.needed]
        self._numbers = {value: n for n, value in enumerate([*graph.inputs, *results])}
        self.arena = plan_arena([self._intermediates(step.equation) for step in self.steps])

        # It compiles the kernels side by side, and holds them until the executables do.
        codes = code.kernel_codes(own for each in self._known.values() for own in each.kernels)
        executables = {lowered: _executable(lowered) for lowered in self._known.values()}
        self._prepared: list[Constant] = []
        self.launches: list[Launch] = [
            (executables[step.lowered], self._addresses(step)) for step in self.steps
        ]
        del codes
        self._sequence = KernelSequence(self.launches, len(self._numbers), self.arena.size)
        layouts = [(value.dtype, *self._places[value].layout[:2]) for value in graph.inputs]
        orders = [*graph.output_orders, *(check.offender.order for check in graph.checks)]
        for value, order in zip(self.graph.needed, orders, strict=True):
            dense_layout = Strided.dense(value.shape, order or self._places[value].layout.order)
            layouts.append((value.dtype, *dense_layout[:2]))
        # The type, the shape and the strides of each output.
        self.outputs = layouts[len(graph.inputs) :][: len(graph.outputs)]
        self._allocators = [eager.allocator(*each) for each in layouts[len(graph.inputs) :]]
        self._shortcut = ArrayShortcut(layouts, self._sequence)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The outputs. It trusts that the arrays are aligned, and lie as its inputs do."""
        results = self.attempt(arrays) if eager.watcher.get() is None else None
        if results is None:
            results = [allocate() for allocate in self._allocators[: len(self.outputs)]]
            self.run_at([address_of(each) for each in (*arrays, *results)])
        return results

    def run_at(self, addresses: Sequence[int]) -> None:
        """The same on memory that the caller owns: the inputs' addresses, and then the outputs'."""
        offenders = [allocate() for allocate in self._allocators[len(self.outputs) :]]
        addresses = [*addresses, *map(address_of, offenders)]
        if (laps := stopwatch.get()) is not None:
            laps.append((self, self._sequence.timed(addresses)))
        elif settings.verbose_level():
            for step, seconds in zip(self.steps, self._sequence.timed(addresses), strict=True):
                verbose.report("exec", step.lowered, seconds)
        else:
            self._sequence(addresses)
        if (watched := eager.watcher.get()) is not None:
            watched.extend(step.lowered for step in self.steps)
        self._check(offenders)

    def attempt(self, values: Sequence[Any]) -> list[Array] | None:
        """The quick way: the outputs if generated code finds the values to suit, and else None."""
        results = [allocate() for allocate in self._allocators]
        if settings.verbose_level() or not self._shortcut.run((*values, *results)):
            return None
        if self.graph.checks:
            self._check(results[len(self.outputs) :])
            del results[len(self.outputs) :]
        return results

    def timed(self, arrays: Sequence[Array]) -> list[float]:
        """Runs it, and gives the seconds that each kernel took."""
        results = [allocate() for allocate in self._allocators]
        return self._sequence.timed([address_of(each) for each in (*arrays, *results)])

    def _check(self, offenders: Sequence[Array]) -> None:
        """Raises any fault that the kernels found."""
        for check, offender in zip(self.graph.checks, offenders, strict=True):
            if offender:
                raise check.error(check.message.format(index=int(offender), length=check.length))

    def _lowered(self, equation: Equation, varying: set[Value]) -> Lowered:
        """Equal layers are lowered once."""
        operator, then = equation.operator, equation.then
        descs = {name: self._desc(equation, name) for name in _tensors(equation)}
        key = operator.key, then, *descs.items()
        if key not in self._known:
            operands = [descs.pop(name) for name in then.inputs[1:]] if then else []
            attributes = then.as_post_op(operands) if then else Attributes()
            wish: Wish = "general" if self._varies(equation, varying) else "fixed"
            frozen = next((name for name in equation.inputs if is_packed(equation, name)), None)
            problem = Problem(operator, descs, attributes, host.host_target(), frozen)
            self._known[key] = problem.lower(wish=wish)
        return self._known[key]

    def _varies(self, equation: Equation, varying: set[Value]) -> bool:
        """Part of a larger tensor may keep its shape while its strides change."""
        values = [value for value in _tensors(equation).values() if not value.constant]
        wholes = [self._places[value].buffer for value in values]
        is_part = any(prod(a.shape) < prod(b.shape) for a, b in zip(values, wholes, strict=True))
        return bool(varying) and (is_part or not varying.isdisjoint(values))

    def _desc(self, equation: Equation, name: str) -> MemoryDesc:
        value = _tensors(equation)[name]
        dtype = data_type_of(value.dtype)
        if is_packed(equation, name):
            return described(value.shape, dtype, "any")
        shape, strides, _ = self._places[value].layout
        # The strides of empty tensors and of axes of 1 mean nothing, and must not sway a planner.
        if prod(shape) <= 1:
            return dense(shape or (1,), dtype, None)
        usual = Strided.dense(shape, self._places[value].layout.order).strides
        axes = zip(shape, strides, usual, strict=True)
        return described(shape, dtype, tuple(own if n > 1 else other for n, own, other in axes))

    def _intermediates(self, equation: Equation) -> list[Value]:
        values = [value for value in _tensors(equation).values() if not value.constant]
        buffers = [self._places[value].buffer for value in values]
        return [each for each in buffers if not each.constant and each not in self._numbers]

    def _addresses(self, step: Step) -> list[Address]:
        addresses, tensors = [], _tensors(step.equation).items()
        for (name, value), parameter in zip(tensors, step.lowered.parameters, strict=True):
            if value.constant and is_packed(step.equation, name):
                if preparation := step.lowered.preparation:
                    self._prepared.append(value.constant.made_by(preparation))
                    weights = self._prepared[-1].array
                else:
                    weights = value.constant.packed(parameter.desc).get_data_handle()
                addresses.append(Address.fixed(address_of(weights)))
                continue
            buffer, layout = self._places[value]
            offset = layout.offset * value.dtype.itemsize
            if buffer.constant:
                addresses.append(Address.fixed(address_of(self._arrays[buffer]) + offset))
            elif buffer in self._numbers:
                addresses.append(Address.in_array(self._numbers[buffer], offset))
            else:
                addresses.append(Address.in_arena(self.arena.offsets[buffer] + offset))
        return addresses


def _runs(equation: Equation) -> bool:
    has_results = any(prod(value.shape) for value in equation.results.values())
    return has_results and not isinstance(equation.operator, Viewing)


def _tensors(equation: Equation) -> dict[str, Value]:
    """In the order of a kernel's parameters: inputs, results, and the operands of an epilogue."""
    own = {n: value for n, value in equation.inputs.items() if n in equation.operator.inputs}
    return {**own, **equation.results, **equation.inputs}


def _executable(lowered: Lowered) -> Executable:
    if settings.verbose_level() > 1:
        verbose.report("create:program", lowered, 0)
    code.dump(lowered.kernel)
    return Executable(lowered.kernel, lowered.sizes, lowered.most_workers, lowered.tables)
