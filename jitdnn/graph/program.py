"""A program: a graph at known sizes, as a list of kernels and one arena."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core import heap
from jitdnn.core.buffers import address_of
from jitdnn.graph.blueprint import Blueprint, Call, pick
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.arena import Arena, plan_arena
from jitdnn.operators import eager
from jitdnn.operators.eager import Array
from jitdnn.operators.views import Strided
from jitdnn.runtime import code, plan_revision, settings, verbose
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.lowered import Lowered
from jitdnn.runtime.sequence import Address, KernelSequence, Launch, Launchable
from jitdnn.runtime.shortcut import ArrayShortcut

# While it is set, `run_at` adds its program to this list, with the seconds that each kernel took.
stopwatch: ContextVar[list[tuple["Program", list[float]]] | None] = ContextVar(
    "stopwatch", default=None
)
_MOST_BLUEPRINTS = 16
# Sizes often grow a little with each call, so a buffer that outgrows its place gets this much more.
_HEADROOM = 1.25


class Step(NamedTuple):
    equation: Equation
    lowered: Lowered


class _Kernel(NamedTuple):
    lowered: Lowered
    launchable: Launchable


class NamedProgram(NamedTuple):
    """A program, with what its user calls it and each of its inputs and outputs."""

    program: "Program"
    title: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Programs:
    """Makes the programs of one graph. Each starts from an earlier one, if it can."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # The revision of the tuning records, and the latest program of each blueprint under it.
        self._latest: tuple[int, list[Program]] = plan_revision.current, []

    def at(self, sizes: Mapping[str, int], inputs: Sequence[Strided]) -> "Program":
        """`sizes` has the value of each symbol, and `inputs` the layouts that arguments have."""
        revision = plan_revision.current
        latest = self._latest[1] if self._latest[0] == revision else []
        for earlier in latest:
            if found := earlier.blueprint.numbers_for(sizes, inputs):
                program = Program(earlier.blueprint, *found, inputs, earlier)
                break
        else:
            blueprint = Blueprint(self.graph, sizes, inputs)
            found = blueprint.numbers_for(sizes, inputs)
            assert found, "a blueprint must serve its own example"
            program = Program(blueprint, *found, inputs)
        others = [each for each in latest if each.blueprint is not program.blueprint]
        self._latest = revision, [program, *others][:_MOST_BLUEPRINTS]
        return program


class Program:
    """Several threads may call it at once. Each call gives new arrays."""

    def __init__(
        self,
        blueprint: Blueprint,
        sizes: Mapping[str, int],
        numbers: Sequence[int],
        inputs: Sequence[Strided],
        earlier: "Program | None" = None,
    ) -> None:
        """It takes from an earlier program of the blueprint all that the sizes leave unchanged."""
        self.blueprint, self._sizes, self._numbers, self.inputs = blueprint, sizes, numbers, inputs
        self._kernels: list[_Kernel] = self._kernels_after(earlier)
        self.arena: Arena = self._arena_after(earlier)
        self._arrays = dict(blueprint.arrays)
        for value, slot in blueprint.scalars.items():
            self._arrays[value] = np.array(numbers[slot], value.dtype)
        # What the kernel of each equation takes in place of its weights.
        self._prepared: dict[int, Constant] = dict(earlier._prepared) if earlier else {}
        self.launches: list[Launch] = self._launches_after(earlier)
        self._sequence = KernelSequence(self.launches, len(blueprint.positions), self.arena.size)
        self.is_serial = self._sequence.most_workers == 1
        # A cache of keys and values has many results with one layout.
        layouts = {each: pick(numbers, each) for each in blueprint.result_slots}
        self.results = [
            (dtype, layouts[shape], layouts[strides]) for dtype, shape, strides in blueprint.results
        ]
        # The type, the shape and the strides of each output.
        self.outputs = self.results[: len(blueprint.graph.outputs)]

    @cached_property
    def result_bytes(self) -> list[int]:
        return [prod(shape) * dtype.itemsize for dtype, shape, _ in self.results]

    @cached_property
    def _allocators(self) -> list[Callable[[], Array]]:
        return [self._allocator(number) for number in range(len(self.results))]

    @cached_property
    def _offender_allocators(self) -> list[Callable[[], Array]]:
        return [eager.allocator(*layout) for layout in self.results[len(self.outputs) :]]

    @cached_property
    def graph(self) -> Graph:
        """At these sizes, with the copies that its layouts need."""
        return self.blueprint.graph.at_sizes(self._sizes)

    @cached_property
    def steps(self) -> list[Step]:
        calls, equations = self.blueprint.calls, self.graph.equations
        return [Step(equations[each.equation], self._kernels[each.layer].lowered) for each in calls]

    @cached_property
    def share(self) -> heap.Share:
        return heap.Share(sum(self.result_bytes) + self.arena.size)

    @property
    def is_watched(self) -> bool:
        """Whether something wants to know about each kernel that runs."""
        has_observer = stopwatch.get() is not None or eager.watcher.get() is not None
        return has_observer or settings.verbose_level() > 0

    @cached_property
    def _shortcut(self) -> ArrayShortcut:
        inputs = zip(self.blueprint.graph.inputs, self.inputs, strict=True)
        layouts = [(value.dtype, *layout[:2]) for value, layout in inputs]
        return ArrayShortcut([*layouts, *self.results], self._sequence)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The outputs. It trusts that the arrays are aligned, and lie as its inputs do."""
        results = self.attempt(arrays) if eager.watcher.get() is None else None
        if results is None:
            results = [allocate() for allocate in self._allocators[: len(self.outputs)]]
            self.run_at([address_of(each) for each in (*arrays, *results)])
        return results

    def run_at(self, addresses: Sequence[int]) -> None:
        """The same on memory that the caller owns: the inputs' addresses, and then the outputs'."""
        offenders = self.new_offenders() if self.blueprint.graph.checks else None
        if offenders:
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
        if offenders:
            self.check(offenders)

    def attempt(self, values: Sequence[Any]) -> list[Array] | None:
        """The quick way: the outputs if generated code finds the values to suit, and else None."""
        results = [allocate() for allocate in self._allocators]
        if settings.verbose_level() or not self._shortcut.run((*values, *results)):
            return None
        if len(results) > len(self.outputs):
            self.check(results[len(self.outputs) :])
            del results[len(self.outputs) :]
        return results

    def timed(self, arrays: Sequence[Array]) -> list[float]:
        """Runs it, and gives the seconds that each kernel took."""
        results = [allocate() for allocate in self._allocators]
        return self._sequence.timed([address_of(each) for each in (*arrays, *results)])

    def new_offenders(self) -> list[Array]:
        """An array for each check, in which kernels leave the index that fails it."""
        return [allocate() for allocate in self._offender_allocators]

    def check(self, offenders: Sequence[Array]) -> None:
        """Raises any fault that the kernels found."""
        for number, offender in enumerate(offenders):
            if offender:
                check = self.graph.checks[number]
                raise check.error(check.message.format(index=int(offender), length=check.length))

    def _allocator(self, number: int) -> Callable[[], Array]:
        """A large result comes from the heap, if that has room."""
        (dtype, shape, steps), size = self.results[number], self.result_bytes[number]
        usual = eager.allocator(dtype, shape, steps)
        if size < heap.SMALLEST:
            return usual
        share, strides = self.share, tuple([step * dtype.itemsize for step in steps])

        def allocate() -> Array:
            block = share.take(size)
            return usual() if block is None else np.ndarray(shape, dtype, block, 0, strides)

        return allocate

    def _kernels_after(self, earlier: "Program | None") -> list[_Kernel]:
        """One for each of the blueprint's layers."""
        new = {
            number: layer.lowered(self._sizes, self._numbers)
            for number, layer in enumerate(self.blueprint.layers)
            if layer.varies or not earlier
        }
        # It compiles the kernels side by side, and holds them until the executables do.
        codes = code.kernel_codes(own for each in new.values() for own in each.kernels)
        kernels = dict(enumerate(earlier._kernels)) if earlier else {}
        kernels |= {
            number: _Kernel(each, Launchable(_executable(each))) for number, each in new.items()
        }
        del codes
        return list(kernels.values())

    def _arena_after(self, earlier: "Program | None") -> Arena:
        needs = {buffer: self._numbers[slot] for buffer, slot in self.blueprint.bytes.items()}
        if earlier is None:
            return plan_arena(self.blueprint.uses, needs)
        room = earlier.arena.room
        more = {buffer: int(n * _HEADROOM) for buffer, n in needs.items() if n > room[buffer]}
        return plan_arena(self.blueprint.uses, {**room, **more}) if more else earlier.arena

    def _launches_after(self, earlier: "Program | None") -> list[Launch]:
        calls = self.blueprint.calls
        if earlier is None or earlier.arena is not self.arena:
            return [self.launch(call, self._address) for call in calls]
        launches = list(earlier.launches)
        for number in self.blueprint.varying_calls:
            call, addresses = calls[number], list(launches[number].addresses)
            for position in call.moving:
                addresses[position] = self._operand_address(call, position, self._address)
            launches[number] = Launch(self._kernels[call.layer].launchable, addresses)
        return launches

    def launch(self, call: Call, address: Callable[[Value, int], Address]) -> Launch:
        """`address` finds a place in any buffer but a constant's."""
        addresses = [self._operand_address(call, n, address) for n in range(len(call.operands))]
        return Launch(self._kernels[call.layer].launchable, addresses)

    def _operand_address(
        self, call: Call, position: int, address: Callable[[Value, int], Address]
    ) -> Address:
        buffer, offset = self.operand(call, position)
        if isinstance(buffer, Value):
            return address(buffer, offset)
        return Address.fixed(address_of(buffer) + offset)

    def operand(self, call: Call, position: int) -> tuple[Value | Array, int]:
        """A parameter of a call's kernel: a buffer or a constant's array, and an offset in it."""
        buffer, offset = call.operands[position]
        if offset is not None:
            return self._arrays.get(buffer, buffer), self._numbers[offset]
        assert buffer.constant
        lowered = self._kernels[call.layer].lowered
        if lowered.preparation:
            self._prepared[call.equation] = buffer.constant.made_by(lowered.preparation)
            return self._prepared[call.equation].array, 0
        return buffer.constant.packed(lowered.parameters[position].desc).get_data_handle(), 0

    def _address(self, buffer: Value, offset: int) -> Address:
        if buffer in self.arena.offsets:
            return Address.in_arena(self.arena.offsets[buffer] + offset)
        return Address.in_array(self.blueprint.positions[buffer], offset)


def _executable(lowered: Lowered) -> Executable:
    if settings.verbose_level() > 1:
        verbose.report("create:program", lowered, 0)
    code.dump(lowered.kernel)
    return Executable(lowered.kernel, lowered.sizes, lowered.most_workers, lowered.tables)
