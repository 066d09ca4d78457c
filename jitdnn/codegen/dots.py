"""Instructions that multiply several narrow terms in each lane and add them up."""

from __future__ import annotations

from dataclasses import dataclass

from jitdnn.codegen.elements import Word
from jitdnn.codegen.value import Value


@dataclass(frozen=True)
class Dot:
    left: Word
    right: Word
    # With none, it is spelled out in ordinary operations.
    intrinsic: str | None = None
    # Whether the intrinsic takes the running total, or gives only the products' sum.
    accumulates: bool = True

    def __call__(self, total: Value, a: Value, b: Value) -> Value:
        if self.intrinsic is None:
            for number in range(self.left.count):
                total += _part(a, self.left, number) * _part(b, self.right, number)
            return total
        part = "bfloat" if self.left.part == "bf16" else f"i{32 // self.left.count}"
        operands = [value.regrouped(part, value.type.lanes * self.left.count) for value in (a, b)]
        if self.accumulates:
            return total.k.call(self.intrinsic, total, *operands, returns=total.type)
        return total + total.k.call(self.intrinsic, *operands, returns=total.type)


def _part(words: Value, word: Word, number: int) -> Value:
    """One part of each word, in 32 bits."""
    lanes = words.type.lanes * word.count
    parts = words.regrouped(f"i{32 // word.count}", lanes).shuffle(range(number, lanes, word.count))
    if word.part == "bf16":
        return (parts.cast("zext", "i32") << 16).cast("bitcast", "float")
    return parts.cast("zext" if word.part == "u8" else "sext", "i32")
