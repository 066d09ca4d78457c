"""The element types that only kernels know, and the types in which factors are multiplied."""

from enum import Enum
from typing import TypeAlias

from jitdnn.core.data_types import data_type


class Word(Enum):
    """`count` narrow numbers, neighbours along a summed axis, packed as one element for a `Dot`.

    All other code loads and copies it like any element. `s16` is a single 16-bit integer.
    """

    s16 = "s16", 1
    s8x2 = "s8", 2
    u8x2 = "u8", 2
    s16x2 = "s16", 2
    bf16x2 = "bf16", 2
    s8x4 = "s8", 4
    u8x4 = "u8", 4
    s4x8 = "s4", 8
    u4x8 = "u4", 8

    def __init__(self, part: str, count: int) -> None:
        self.part, self.count = part, count
        self.itemsize = count * int(part.lstrip("subf")) // 8

    def __repr__(self) -> str:
        return self.name


Element: TypeAlias = data_type | Word
# The largest magnitude in each integer type. An s16 holds an 8-bit value minus its zero point.
INTEGERS: dict[Element, int] = {
    data_type.s8: 128,
    data_type.u8: 255,
    data_type.s16: 510,
    Word.s16: 510,
}


def is_word(element: Element) -> bool:
    return isinstance(element, Word) and element.count > 1


def word_of(part: Element, count: int) -> Word | None:
    return next((word for word in Word if word.value == (part.name, count)), None)


def sum_type(factor: Element) -> data_type:
    """The type of the accumulator for products of such elements."""
    if is_word(factor):
        return data_type.f32 if factor is Word.bf16x2 else data_type.s32
    return data_type.f64 if factor is data_type.f64 else data_type.f32


def operand_type(factor: Element) -> Element:
    """The type that a factor has in registers, and so in any packed copy."""
    if not is_word(factor):
        return sum_type(factor)
    return factor if factor.itemsize == 4 else Word.s16x2
