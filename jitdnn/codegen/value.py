"""Values in registers, with Python's operators."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple, Protocol, TypeAlias

Operand: TypeAlias = "Value | float"
_FLOAT_BITS = {"float": 32, "double": 64}


class Type(NamedTuple):
    """An LLVM type: a vector of `lanes` elements, or a scalar if `lanes` is 0."""

    element: str
    lanes: int = 0

    @cache  # noqa: B019 (there are few types, and every instruction names some)
    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    @cache  # noqa: B019
    def suffix(self) -> str:
        """The type as it appears in an intrinsic's name, such as `v8f32`."""
        element = f"f{self.bits}" if self.is_float else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)

    def literal(self, number: float) -> str:
        text = _float_literal(number, self.bits) if self.is_float else str(int(number))
        return f"splat ({self.element} {text})" if self.lanes else text


VOID, POINTER = Type("void"), Type("ptr")
I1, I32, I64 = Type("i1"), Type("i32"), Type("i64")


@lru_cache(maxsize=1024)
def _lanes_text(lanes: tuple[int, ...]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _float_literal(number: float, bits: int) -> str:
    if bits == 32:
        number = ctypes.c_float(number).value
    return "0x" + struct.pack(">d", number).hex().upper()


class Emitter(Protocol):
    """What arithmetic on values needs from the `Builder` that made them."""

    has_fma: bool
    converts_f16: bool
    has_halves: bool

    def emit(self, instruction: str) -> None: ...
    def define(self, type: Type, instruction: str) -> Value: ...
    def constant(self, type: Type, number: float) -> Value: ...
    def call(self, callee: str, *arguments: Value, returns: Type = VOID) -> Value: ...
    def variable(self, initial: Value) -> Variable: ...
    def when(self, condition: Value) -> AbstractContextManager[object]: ...
    def outlined(self, key: Hashable, body: Callable[..., Value], *arguments: Value) -> Value: ...


# It is never changed, but a frozen class would take three times as long to make.
@dataclass(eq=False, slots=True)
class Value:
    """A scalar or vector. Integers compare as signed and shift as unsigned. Floats follow IEEE."""

    k: Emitter
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time; use where or Builder.when")

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.k.constant(self.type, other)

    def __add__(self, other: Operand) -> Value:
        return self._binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("fsub" if self.type.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("fmul" if self.type.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("fdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.k.define(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.type.is_float else self.where(self > 0, -self)

    def intrinsic(self, name: str, *others: Value) -> Value:
        return self.k.call(f"llvm.{name}.{self.type.suffix}", self, *others, returns=self.type)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("lshr", other)

    def signed_shift(self, bits: Operand) -> Value:
        return self._binary("ashr", bits)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("fcmp olt", "icmp slt", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("fcmp ogt", "icmp sgt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("fcmp ole", "icmp sle", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("fcmp oge", "icmp sge", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("fcmp oeq", "icmp eq", other)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """This value where the condition holds, and the other elsewhere."""
        return self.k.define(self.type, f"select {condition}, {self}, {self.like(otherwise)}")

    def add_product(self, a: Value, b: Operand) -> Value:
        if not (self.k.has_fma and self.type.is_float):
            return self + a * b
        return a.intrinsic("fma", a.like(b), self)

    def cast(self, instruction: str, element: str) -> Value:
        if element == self.type.element:
            return self
        type = self.type.of(element)
        return self.k.define(type, f"{instruction} {self} to {type}")

    def bitcast(self, element: str, lanes: int) -> Value:
        """The same bits, read as `lanes` elements of another type."""
        return self.k.define(Type(element, lanes), f"bitcast {self} to {Type(element, lanes)}")

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Picks lanes by number. The lanes of `other` are numbered after this vector's."""
        second = f"{self.type} poison" if other is None else other
        return self.k.define(
            Type(self.type.element, len(lanes)),
            f"shufflevector {self}, {second}, {_lanes_text(tuple(lanes))}",
        )

    def folded(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """A horizontal reduction: combines the vector's two halves until `lanes` lanes remain."""
        value = self
        while (width := value.type.lanes) > lanes:
            low, high = value.shuffle(range(width // 2)), value.shuffle(range(width // 2, width))
            value = combine(low, high)
        return value

    def any(self) -> Value:
        """Whether a condition holds in some lane."""
        name = f"llvm.vector.reduce.or.{self.type.suffix}"
        return self.k.call(name, self, returns=Type("i1"))

    def lane(self, lane: int) -> Value:
        return self.k.define(Type(self.type.element), f"extractelement {self}, i32 {lane}")

    def with_lane(self, lane: int, scalar: Value) -> Value:
        return self.k.define(self.type, f"insertelement {self}, {scalar}, i32 {lane}")

    def broadcast(self, lanes: int) -> Value:
        vector = Value(self.k, Type(self.type.element, lanes), "poison")
        return vector.with_lane(0, self).shuffle([0] * lanes)

    def _binary(self, instruction: str, other: Operand) -> Value:
        return self.k.define(self.type, f"{instruction} {self}, {self.like(other).name}")

    def _compare(self, for_floats: str, for_integers: str, other: Operand) -> Value:
        instruction = for_floats if self.type.is_float else for_integers
        return self.k.define(self.type.of("i1"), f"{instruction} {self}, {self.like(other).name}")


@dataclass(frozen=True)
class Variable:
    """A value that loops and branches can change. LLVM moves it from the stack to a register."""

    address: Value
    type: Type

    def get(self) -> Value:
        return self.address.k.define(self.type, f"load {self.type}, {self.address}")

    def set(self, value: Value) -> None:
        self.address.k.emit(f"store {value}, {self.address}")
