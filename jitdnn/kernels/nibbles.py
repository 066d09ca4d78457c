"""Packs small integers into bytes and words, and unpacks them. The first is in the lowest bits."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jitdnn.codegen.elements import Word
from jitdnn.codegen.index import Index, ceil_div
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.data_types import NIBBLES, data_type
from jitdnn.kernels import costs
from jitdnn.kernels.schedule import Schedule


class Unpacked:
    """Scratch that has a byte for each element of a 4-bit tensor, in the same order."""

    def __init__(self, name: str, dtype: data_type, elements: Index) -> None:
        pairs = ceil_div(elements, 2)
        self._packed = View(Buffer(name, data_type.u8), {"pair": Axis(pairs, 1)})
        self._bytes = scratch(f"unpacked_{name}", NIBBLES[dtype], {"pair": pairs, "half": 2})
        self.buffer = self._bytes.buffer

    def unpack(self, schedule: Schedule) -> None:
        pairs = replace(self._packed, buffer=replace(self.buffer, read_as=Word.u8x2))
        if elements := schedule.elements(pairs):
            step = _SplitBytes(self._packed, pairs)
            schedule.add(step, costs.formula_cycles(schedule.target, elements, operations=6))

    def clear_last_pair(self, schedule: Schedule) -> None:
        """After an odd number of elements, half a byte is zero."""
        if schedule.elements(self._packed):
            last = self._bytes.at(pair=self._bytes["pair"].size - 1)
            schedule.copy(None, last, "the end of ")

    def pack(self, schedule: Schedule) -> None:
        """Values that 4 bits cannot hold saturate."""
        halves = [self._bytes.at(half=half) for half in range(2)]
        join(schedule, halves, self._packed, saturates=True)


def join(schedule: Schedule, fields: Sequence[View], whole: View, saturates: bool = False) -> None:
    """Appends a step that shares the bits of each element of `whole` among the fields."""
    if elements := schedule.elements(whole):
        cycles = costs.formula_cycles(schedule.target, elements, operations=3 * len(fields))
        schedule.add(_Join(tuple(fields), whole, saturates), cycles)


@dataclass(frozen=True)
class _SplitBytes:
    packed: View
    pairs: View

    def emit(self, k: KernelBuilder) -> None:
        sweep(k, self.pairs, self.packed, function=self._split, phase="unpack", dtype=data_type.s32)

    def _split(self, byte: Value) -> Value:
        pair = (byte | byte << 4) & 0x0F0F
        if self.pairs.buffer.dtype is data_type.u8:
            return pair
        # Each sign bit fills the upper half of its byte.
        return pair | (pair & 0x0808) * 0x1E

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Widen the 4-bit integers of {self.packed.buffer.name} to bytes."


@dataclass(frozen=True)
class _Join:
    fields: tuple[View, ...]
    whole: View
    saturates: bool

    def emit(self, k: KernelBuilder) -> None:
        sweep(k, self.whole, *self.fields, function=self._join, phase="pack", dtype=data_type.s32)

    def _join(self, *values: Value) -> Value:
        bits = 8 * self.whole.dtype.itemsize // len(values)
        mask, parts = (1 << bits) - 1, []
        low = -(1 << (bits - 1)) if self.fields[0].dtype is data_type.s8 else 0
        for number, value in enumerate(values):
            if self.saturates:
                value = value.where(value > low, low).where(value < low + mask, low + mask)
            parts.append((value & mask) << (number * bits))
        return functools.reduce(operator.or_, parts)

    def describe(self, sizes: Mapping[str, int]) -> str:
        source, result = self.fields[0].buffer.name, self.whole.buffer.name
        return f"Pack {source} into {result}, {len(self.fields)} integers to an element."
