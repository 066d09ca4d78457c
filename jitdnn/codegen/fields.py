"""The machine code that compares fields of native objects with a record of them.

    same(record: bytes, objects: tuple) -> bool

The record has a 64-bit word for each field of each object. It stops at the first that differs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.target import Target
from jitdnn.codegen.value import I64, POINTER, Type, Value


class Field(NamedTuple):
    """An unsigned integer, which is 0 if a pointer on the way to it is null."""

    # Byte offsets from the object on, each into what the one before points to.
    path: tuple[int, ...]
    bits: int = 64


def same_ir(target: Target, fields: Sequence[Field], length: int, items: int) -> str:
    """`length` and `items` are byte offsets into a tuple."""
    k = Builder(target)

    def load(address: Value, bits: int = 64) -> Value:
        word = k.define(Type(f"i{bits}"), f"load i{bits}, {address.cast('inttoptr', 'ptr')}")
        return word.cast("zext", "i64")

    def read(start: Value, field: Field) -> Value:
        value = k.variable(start)
        for depth, offset in enumerate(field.path, 1):
            with k.when(value.get().equals(0).equals(0)):
                value.set(
                    load(value.get() + offset, field.bits if depth == len(field.path) else 64)
                )
        return value.get()

    with k.function("same", {"record": POINTER, "objects": POINTER}, exported=True) as function:
        record, objects = (each.cast("ptrtoint", "i64") for each in function.parameters.values())
        count, done = load(objects + length), k.variable(k.constant(I64, 0))
        with k.forever("object") as leave_if:
            number = done.get()
            leave_if(number >= count)
            start, words = load(objects + number * 8 + items), record + number * (8 * len(fields))
            for place, field in enumerate(fields):
                leave_if(read(start, field).equals(load(words + 8 * place)).equals(0))
            done.set(number + 1)
        function.result = done.get().equals(count).cast("zext", "i64")
    return k.module()
