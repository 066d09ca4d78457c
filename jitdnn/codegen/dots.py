"""Dot-product instructions, such as VNNI's: each lane sums several products of narrow numbers."""

from dataclasses import dataclass

from jitdnn.codegen.elements import Word
from jitdnn.codegen.value import Value


@dataclass(frozen=True)
class Dot:
    left: Word
    right: Word
    # Without an intrinsic, ordinary multiplies and adds take its place.
    intrinsic: str | None = None
    # Whether the intrinsic takes the running total, or gives only the products' sum.
    accumulates: bool = True

    def __call__(self, total: Value, a: Value, b: Value) -> Value:
        if self.intrinsic is None:
            for number in range(self.left.count):
                total += _part(a, self.left, number) * _part(b, self.right, number)
            return total
        part = "bfloat" if self.left.part == "bf16" else f"i{32 // self.left.count}"
        operands = [value.bitcast(part, value.type.lanes * self.left.count) for value in (a, b)]
        if self.accumulates:
            return total.k.call(self.intrinsic, total, *operands, returns=total.type)
        return total + total.k.call(self.intrinsic, *operands, returns=total.type)


@dataclass(frozen=True)
class NibbleDot(Dot):
    """For a left factor below 16. A lane keeps two sums of 16 bits, which can take 8 steps."""

    # The instruction that adds those two.
    pairs: Dot | None = None

    def __call__(self, total: Value, a: Value, b: Value) -> Value:
        assert self.intrinsic
        lanes = total.type.lanes
        halves = total.bitcast("i16", 2 * lanes)
        operands = (value.bitcast("i8", 4 * lanes) for value in (a, b))
        halves += total.k.call(self.intrinsic, *operands, returns=halves.type)
        return halves.bitcast("i32", lanes)

    def widened(self, total: Value) -> Value:
        assert self.pairs
        return self.pairs(total.like(0), total, total.like(0x10001))


def _part(words: Value, word: Word, number: int) -> Value:
    """Part `number` of each word, widened to 32 bits."""
    lanes = words.type.lanes * word.count
    parts = words.bitcast(f"i{32 // word.count}", lanes).shuffle(range(number, lanes, word.count))
    if word.part == "bf16":
        return (parts.cast("zext", "i32") << 16).cast("bitcast", "float")
    return parts.cast("zext" if word.part == "u8" else "sext", "i32")
