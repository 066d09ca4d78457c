"""Takes a word of 4- or 8-bit integers apart in registers, as the operands of a product."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jitdnn.codegen.dots import Dot, NibbleDot
from jitdnn.codegen.elements import Word
from jitdnn.codegen.value import Value
from jitdnn.core.data_types import data_type


@dataclass(frozen=True)
class BitFields:
    """An operand has one float in each lane or, for a `dot`, several of the word's integers.

    Those are not neighbours, since a shift and a mask take every `count`-th at once. The other
    factor must have its elements in the same `order`.
    """

    word: Word
    # The instruction that takes the operands on its left. Without one, they are floats.
    dot: Dot | None = None

    @property
    def terms(self) -> int:
        """How many integers an operand has in a lane."""
        return self.dot.left.count if self.dot else 1

    @property
    def count(self) -> int:
        """How many operands a word gives."""
        return self.word.count // self.terms

    @property
    def order(self) -> list[int]:
        """The word's integers, as its operands hold them."""
        return [n for field in range(self.count) for n in range(field, self.word.count, self.count)]

    @property
    def offset(self) -> int:
        """What an operand exceeds its integer by, if only one of the two has a sign."""
        is_stored_with_sign = self.word.part.startswith("s")
        return (is_stored_with_sign - self._has_sign) << (self._bits - 1)

    @property
    def sum_type(self) -> data_type:
        return data_type.s32 if self.dot else data_type.f32

    @property
    def _bits(self) -> int:
        return 32 // self.word.count

    @property
    def _has_sign(self) -> bool:
        return self.dot is None or self.dot.left is not Word.u8x4

    def operand(self, words: Value, field: int) -> Value:
        bits, width, lanes = self._bits, 32 // self.terms, words.type.lanes
        if self.offset:
            words ^= _repeated(1 << (bits - 1), bits)
        if self.count == 1:
            return words
        if not self._has_sign:
            return (words >> bits * field) & _repeated((1 << bits) - 1, width)
        parts = words.bitcast(f"i{width}", lanes * self.terms) << (width - bits * (field + 1))
        integers = parts.signed_shift(width - bits).bitcast("i32", lanes)
        return integers if self.dot else integers.cast("sitofp", "float")

    def operands(self, vectors: Iterable[Value], field: int) -> Iterator[Value]:
        """A vector that comes again, for another row, is taken apart only once."""
        found: dict[Value, Value] = {}
        for words in vectors:
            if words not in found:
                found[words] = self.operand(words, field)
            yield found[words]

    def add_term(self, total: Value, other: Value, operand: Value) -> Value:
        return self.dot(total, operand, other) if self.dot else total.add_product(other, operand)

    def as_float(self, total: Value) -> Value:
        """The sum of the terms that `add_term` has added."""
        if isinstance(self.dot, NibbleDot):
            total = self.dot.widened(total)
        return total.cast("sitofp", "float")


def _repeated(pattern: int, period: int) -> int:
    """32 bits with the pattern in every `period` of them, as LLVM's signed literal."""
    bits = sum(pattern << start for start in range(0, 32, period))
    return bits - (bits >> 31 << 32)
