"""Runs a program in stages, with each large buffer alive only from its first use to its last.

A backward pass then writes its gradients where the saved tensors that it is done with were.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import addressof
from dataclasses import dataclass, field
from typing import Any

from jitdnn.core import heap
from jitdnn.core.buffers import address_of, allocate
from jitdnn.graph.graph import Value
from jitdnn.graph.passes.arena import plan_arena
from jitdnn.graph.program import Program
from jitdnn.runtime.sequence import Address, KernelSequence

# A stage ends once it has written so many new bytes, which takes far longer than starting the next.
_STAGE_BYTES = 2 << 20
# Smaller intermediate values share an arena.
_LARGE = 1 << 20

# What keeps some memory alive, and its address.
Held = tuple[Any, int]


@dataclass
class _Stage:
    """Buffers go by their numbers: the inputs, the results, the large values and the arena."""

    calls: range
    # The buffers that its kernels use, those of them that it makes, and those that then go.
    used: dict[int, int] = field(default_factory=dict)
    born: list[int] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)


class Stages:
    def __init__(self, program: Program) -> None:
        blueprint, room = program.blueprint, program.arena.room
        self._program, self._inputs = program, len(blueprint.graph.inputs)
        self._outputs = range(self._inputs, self._inputs + len(program.outputs))
        large = [buffer for buffer, size in room.items() if size >= _LARGE]
        self._numbers = {buffer: n for n, buffer in enumerate([*blueprint.positions, *large])}
        small = {buffer: size for buffer, size in room.items() if size < _LARGE}
        self._arena = plan_arena(
            [[b for b in each if b in small] for each in blueprint.uses], small
        )
        sizes = [*program.result_bytes, *(room[buffer] for buffer in large), self._arena.size]
        self._sizes = dict(enumerate(sizes, self._inputs))

        uses = [
            [self._numbers[buffer] for buffer, _ in call.operands if buffer in self._numbers]
            for call in blueprint.calls
        ]
        self._stages = [_Stage(calls) for calls in _cuts(uses, self._sizes)]
        self._sequences = [self._sequence(stage) for stage in self._stages]
        self._add_lives(results=range(self._inputs, len(blueprint.positions)))

    @staticmethod
    def suit(program: Program) -> bool:
        """Whether it writes enough for several stages."""
        return sum(program.result_bytes) + program.arena.size > _STAGE_BYTES

    def run(self, inputs: list[Held], new_output: Callable[[int], Held]) -> list[Any]:
        """It empties `inputs`, and asks for each output, by its number, when that is due."""
        held = dict(enumerate(inputs))
        inputs.clear()
        offenders = self._program.new_offenders()
        for number, each in enumerate(offenders, self._outputs.stop):
            held[number] = each, address_of(each)
        for stage, sequence in zip(self._stages, self._sequences, strict=True):
            for number in stage.born:
                if number in self._outputs:
                    held[number] = new_output(number - self._inputs)
                elif number not in held:
                    held[number] = self._new_buffer(number)
            sequence([held[number][1] for number in stage.used])
            for number in stage.dead:
                del held[number]
        self._program.check(offenders)
        return [held[number][0] for number in self._outputs]

    def _new_buffer(self, number: int) -> Held:
        size, is_arena = self._sizes[number], number == len(self._numbers)
        block = self._program.share.take(max(size, heap.SMALLEST), lasts=is_arena)
        if block is not None:
            return block, addressof(block)
        array = allocate(size)
        return array, address_of(array)

    def _sequence(self, stage: _Stage) -> KernelSequence:
        def address(buffer: Value, offset: int) -> Address:
            if buffer in self._arena.offsets:
                number, offset = len(self._numbers), offset + self._arena.offsets[buffer]
            else:
                number = self._numbers[buffer]
            return Address.in_array(stage.used.setdefault(number, len(stage.used)), offset)

        calls = self._program.blueprint.calls
        launches = [self._program.launch(calls[number], address) for number in stage.calls]
        return KernelSequence(launches, len(stage.used), 0)

    def _add_lives(self, results: range) -> None:
        first = {n: stage for stage in reversed(self._stages) for n in stage.used}
        last = {n: stage for stage in self._stages for n in stage.used}
        for number in sorted({*first, *results}, key=lambda n: -self._sizes.get(n, 0)):
            if number >= self._inputs:
                first.get(number, self._stages[0]).born.append(number)
            if number not in results:
                last[number].dead.append(number)


def _cuts(uses: Sequence[Sequence[int]], sizes: Mapping[int, int]) -> Iterator[range]:
    """The calls of each stage. A call that writes much has one of its own."""
    unborn, start, written = dict(sizes), 0, 0
    for number, buffers in enumerate(uses):
        new = sum(unborn.pop(buffer, 0) for buffer in buffers)
        if new and written and written + new > _STAGE_BYTES:
            yield range(start, number)
            start, written = number, 0
        written += new
    yield range(start, len(uses))
