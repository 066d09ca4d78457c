"""Computes a traced formula on vectors."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from jitdnn.codegen import division, functions, integers, powers, trigonometry
from jitdnn.codegen.conversion import element_type, round_trip
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import Value, Variable
from jitdnn.core.data_types import data_type
from jitdnn.core.tracing import CONDITIONS, LEAVES, Cast, Formula, Number, Operation

# LLVM's time grows faster than the length of a block, so a formula of more instructions than this
# is cut into pieces of so many steps. An elementary function has about 30 instructions.
_MOST_INLINE, _PIECE, _ELEMENTARY_SIZE = 200, 64, 30

# Emits the code that gives an input, in whichever function is being written.
Loader = Callable[[], Value]

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "multiply_add": lambda a, b, addend: addend.add_product(a, b),
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda condition: condition.equals(0),
    "where": lambda condition, a, b: a.where(condition, b),
    "maximum": functions.larger,
    "minimum": functions.smaller,
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "rint": functions.rint,
    "floor": functions.floor,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": integers.left_shift,
    "right_shift": integers.right_shift,
    "unsigned_right_shift": integers.unsigned_right_shift,
}
# These have the operations that take many instructions, by their names.
_ELEMENTARY = functions, division, integers, powers, trigonometry


@dataclass(frozen=True)
class Computation:
    """A formula as a function of vectors."""

    formula: Formula

    def __call__(self, first: Value, *others: Value | Loader) -> Value:
        return compute(self.formula, first, *others)

    def outlined(self, first: Value, *others: Value | Loader) -> Value:
        """The same by a call, so that it has all the registers to itself."""
        inputs = [each for each in others if isinstance(each, Value)]
        if len(inputs) < len(others):
            return self(first, *others)
        return first.k.outlined(self, self, first, *inputs)


def traced(function: Callable[..., Number], arity: int) -> Callable[..., Value]:
    """A function of traced values, which have more operations, as one of vectors."""
    return Computation(Formula.of(function, arity))


def is_long(formula: Formula) -> bool:
    """Whether it has an elementary function, and so a long chain of dependent instructions."""
    return any(is_elementary(step[0]) for step in formula.steps)


def compute(formula: Formula, first: Value, *others: Value | Loader) -> Value:
    inputs = [each for each in (first, *others) if isinstance(each, Value)]
    if len(inputs) <= len(others):
        return _compute_in_pieces(formula, first, *others)
    size = sum(_ELEMENTARY_SIZE if is_elementary(step[0]) else 1 for step in formula.steps)
    # Passing an input to a function takes as much code as a few steps do.
    if size > _MOST_INLINE + 3 * len(inputs):
        return first.k.outlined(formula, partial(_compute_in_pieces, formula), *inputs)
    values: list[Value] = []
    for operation, *operands in formula.steps:
        if operation == "input":
            values.append(inputs[operands[0]])
        elif operation == "constant":
            values.append(first.like(float.fromhex(operands[0])))
        else:
            values.append(function_of(operation)(*(values[number] for number in operands)))
    return values[-1]


def _compute_in_pieces(formula: Formula, first: Value, *others: Value | Loader) -> Value:
    """Each piece is a function, and leaves on the stack the values that later ones use."""
    k, type, steps = cast(KernelBuilder, first.k), first.type, formula.steps
    computed = [number for number, step in enumerate(steps) if step[0] not in LEAVES]
    pieces = [computed[start : start + _PIECE] for start in range(0, len(computed), _PIECE)]
    last_use = {operand: number for number in computed for operand in steps[number][1:]}
    last_use[len(steps) - 1] = len(steps)

    def shared(value: Value) -> Loader:
        """As a symbol, a value becomes a parameter of each piece that asks for it."""
        k.bind(name := k.fresh("shared"), value)
        return partial(k.lookup, name, value.type)

    inputs = [shared(each) if isinstance(each, Value) else each for each in (first, *others)]
    slots: dict[int, Loader] = {}

    def fetch(number: int) -> Value:
        operation, operand, *_ = steps[number]
        if operation == "input":
            return inputs[int(operand)]()
        if operation == "constant":
            return first.like(float.fromhex(operand))
        value = Variable(slots[number](), type).get()
        return value > 0 if operation in CONDITIONS else value

    for piece in pieces:
        outgoing = [number for number in piece if last_use[number] > piece[-1]]
        slots |= {number: shared(k.stack(str(type), "slot")) for number in outgoing}
        with k.routine("formula"):
            values: dict[int, Value] = {}
            for number in piece:
                operation, *operands = steps[number]
                values |= {each: fetch(each) for each in operands if each not in values}
                function = function_of(operation)
                if is_elementary(operation):
                    function = partial(k.outlined, operation, function)
                values[number] = value = function(*(values[each] for each in operands))
                if number in slots:
                    value = first.like(1).where(value, 0) if operation in CONDITIONS else value
                    Variable(slots[number](), type).set(value)
    return fetch(len(steps) - 1)


def is_elementary(operation: Operation) -> bool:
    """Whether it takes many instructions, as an exponential does."""
    return isinstance(operation, str) and operation not in _OPERATIONS and operation not in LEAVES


def function_of(operation: str | Cast) -> Callable[..., Value]:
    """What emits the instructions of one step."""
    if isinstance(operation, Cast):
        return partial(_rounded, operation.dtype)
    found = (getattr(module, operation) for module in _ELEMENTARY if hasattr(module, operation))
    return _OPERATIONS.get(operation) or next(found)


def _rounded(dtype: data_type, value: Value) -> Value:
    types = data_type.f32, data_type.f64, data_type.s32, data_type.s64
    own = next(each for each in types if element_type(each) == value.type.element)
    return round_trip(value, dtype, own)
