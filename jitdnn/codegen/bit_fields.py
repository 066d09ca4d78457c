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

    def number(self, words: Value, field: int) -> Value:
        """One of each word's integers, plus the offset, as a float."""
        raised = self._with_offset(words) << (32 - self._bits * (field + 1))
        return raised.signed_shift(32 - self._bits).cast("sitofp", "float")

    def operand(self, words: Value, field: int) -> Value:
        bits, width, lanes = self._bits, 32 // self.terms, words.type.lanes
        words = self._with_offset(words)
        if self.dot is None:
            return _at_the_top(words, bits, field).cast("sitofp", "float")
        if self.count == 1:
            return words
        if not self._has_sign:
            return (words >> bits * field) & _repeated((1 << bits) - 1, width)
        parts = words.bitcast(f"i{width}", lanes * self.terms) << (width - bits * (field + 1))
        return parts.signed_shift(width - bits).bitcast("i32", lanes)

    def _with_offset(self, words: Value) -> Value:
        return words ^ _repeated(1 << (self._bits - 1), self._bits) if self.offset else words

    def operands(self, vectors: Iterable[Value], field: int) -> Iterator[Value]:
        """A vector that comes again, for another row, is taken apart only once."""
        found: dict[Value, Value] = {}
        for words in vectors:
            if words not in found:
                found[words] = self.operand(words, field)
            yield found[words]

    def add_term(self, total: Value, other: Value, operand: Value) -> Value:
        if self.dot is None:
            return total.add_product(other, operand)
        # Without a fence LLVM would add the products to each other first, and run out of registers.
        as_floats = self.dot(total, operand, other).cast("bitcast", "float")
        return as_floats.intrinsic("arithmetic.fence").cast("bitcast", "i32")

    def as_float(self, total: Value) -> Value:
        """The sum of the terms that `add_term` has added."""
        if self.dot is None:
            return total * 2.0 ** (self._bits - 32)
        if isinstance(self.dot, NibbleDot):
            total = self.dot.widened(total)
        return total.cast("sitofp", "float")


def _at_the_top(words: Value, bits: int, field: int) -> Value:
    """A field as its word's highest bits. That takes one shuffle, and the lowest two shifts."""
    byte, unused = divmod(bits * field, 8)
    if bits < 8:  # LLVM shares this among the word's bytes.
        words = (words << (8 - bits - unused)) & _repeated(0x100 - (1 << (8 - bits)), 8)
    count = 4 * words.type.lanes
    parts = words.bitcast("i8", count)
    lanes = [lane - 3 + byte if lane % 4 == 3 else count + lane for lane in range(count)]
    return parts.shuffle(lanes, parts.like(0)).bitcast("i32", words.type.lanes)


def _repeated(pattern: int, period: int) -> int:
    """32 bits with the pattern in every `period` of them, as LLVM's signed literal."""
    bits = sum(pattern << start for start in range(0, 32, period))
    return bits - (bits >> 31 << 32)
