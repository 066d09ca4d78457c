"""Turns a Python function of elements into a formula: plain data, with a derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from jitdnn.core.data_types import data_type
from jitdnn.core.errors import InvalidArgumentsError

Number: TypeAlias = "Traced | float"
MOST_OPERATIONS = 2000

# These give conditions, and the last three take conditions too.
_LOGIC = ("and", "or", "not")
CONDITIONS = ("less", "at_most", "equal", *_LOGIC)
LEAVES = ("input", "constant")


class Cast(NamedTuple):
    """The operation that rounds to a type, as storing and loading again would."""

    dtype: data_type


class Reduce(NamedTuple):
    """An operation on all the elements along some named axes. See `traced_reductions.py`."""

    kind: str
    axes: frozenset[str]

    def __repr__(self) -> str:
        # A kernel's repr is its cache key, and a set's order differs between processes.
        return f"{self.kind}({', '.join(sorted(self.axes))})"


Operation: TypeAlias = str | Cast | Reduce


class Traced:
    """An element of a tensor, inside a function that jitdnn compiles.

    It takes arithmetic, comparisons and the functions of `jitdnn.math`. A comparison gives a
    condition, for `jitdnn.math.where` and the operators `&`, `|` and `~`; as a number it is 0 or 1.
    """

    __slots__ = ("_operands", "_operation")
    # Makes a NumPy scalar on the left defer to the operators here.
    __array_priority__ = 1000

    def __init__(self, operation: Operation, *operands: Any) -> None:
        self._operation, self._operands = operation, operands

    def __add__(self, other: Number) -> Traced:
        return apply("add", self, other)

    def __sub__(self, other: Number) -> Traced:
        return apply("subtract", self, other)

    def __rsub__(self, other: Number) -> Traced:
        return apply("subtract", other, self)

    def __mul__(self, other: Number) -> Traced:
        return apply("multiply", self, other)

    def __truediv__(self, other: Number) -> Traced:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Number) -> Traced:
        return apply("divide", other, self)

    def __pow__(self, exponent: Number) -> Traced:
        """A constant whole exponent takes any base. Any other needs one that is not negative."""
        if isinstance(exponent, Traced) or _constant(exponent) * 4 % 1 != 0:
            return apply("exp", apply("log", self) * exponent)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent % 1:
            return apply("sqrt", self) ** (2 * exponent)
        if exponent == 0:
            return apply("add", 0, 1)
        power = self
        for bit in f"{int(exponent):b}"[1:]:
            power = power * power * self if bit == "1" else power * power
        return power

    def __rpow__(self, base: float) -> Traced:
        return apply("exp", self * apply("log", base))

    def __neg__(self) -> Traced:
        return apply("negate", self)

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return apply("abs", self)

    def __lt__(self, other: Number) -> Traced:
        return apply("less", self, other)

    def __gt__(self, other: Number) -> Traced:
        return apply("less", other, self)

    def __le__(self, other: Number) -> Traced:
        return apply("at_most", self, other)

    def __ge__(self, other: Number) -> Traced:
        return apply("at_most", other, self)

    def __eq__(self, other: Number) -> Traced:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Number) -> Traced:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Traced) -> Traced:
        return apply("and", self, other)

    def __or__(self, other: Traced) -> Traced:
        return apply("or", self, other)

    def __invert__(self) -> Traced:
        return apply("not", self)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> NoReturn:
        raise InvalidArgumentsError(
            "a traced value cannot steer Python's if, while, and, or, min or max, since it stands "
            "for every element; use jitdnn.math.where(condition, a, b)"
        )

    def __float__(self) -> NoReturn:
        raise InvalidArgumentsError(
            "a traced value has no single number; use the functions of jitdnn.math, "
            "not those of math or NumPy"
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        self.__float__()


def apply(operation: Operation, *operands: Number) -> Traced:
    """Conditions and numbers are converted to each other as the operation needs."""
    if operation in _LOGIC:
        return Traced(operation, *map(_as_condition, operands))
    if operation == "where":
        return Traced(operation, _as_condition(operands[0]), *map(_as_number, operands[1:]))
    if isinstance(operation, Reduce):
        return Traced(operation, *map(_as_number, operands[:1]), *map(_as_condition, operands[1:]))
    return Traced(operation, *map(_as_number, operands))


@dataclass(frozen=True)
class Formula:
    """Each step is an operation with the numbers of earlier steps.

    An input has its position instead, and a constant its value in hex, so that NaN equals NaN.
    `results` has the number of each result's step. If it is empty, the last step is the result.
    """

    steps: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...] = ()

    @staticmethod
    def of(function: Callable[..., Number], arity: int) -> Formula:
        """Calls the function once, on `arity` traced values."""
        return Formula(Formula.of_several(lambda *inputs: [function(*inputs)], arity).steps)

    @staticmethod
    def of_several(function: Callable[..., Sequence[Number]], arity: int) -> Formula:
        """The same for a function that gives a list of results."""
        inputs = [Traced("input", position) for position in range(arity)]
        results = [_as_number(result) for result in function(*inputs)]
        steps: dict[tuple[Any, ...], int] = {}
        numbers: dict[int, int] = {}
        pending = results[::-1]
        while pending:
            node = pending[-1]
            parts = [part for part in node._operands if isinstance(part, Traced)]
            if unseen := [part for part in parts if id(part) not in numbers]:
                pending.append(unseen[0])
                continue
            if node._operation == "input" and not any(node is own for own in inputs):
                raise InvalidArgumentsError("the function uses a traced value from another call")
            operands = [numbers[id(part)] for part in parts] or node._operands
            numbers[id(pending.pop())] = steps.setdefault((node._operation, *operands), len(steps))
        return Formula(tuple(steps), tuple(numbers[id(result)] for result in results))

    def __call__(self, *inputs: Number) -> Traced:
        """Traces it again, as part of a larger function."""
        return self._replay(inputs)[-1]

    def derivative(self, *inputs: Traced) -> Number:
        """With respect to the first input, at these inputs."""
        values = self._replay(inputs)
        slopes: list[Number | None] = []
        for (operation, *operands), result in zip(self.steps, values, strict=True):
            if operation in (*LEAVES, *CONDITIONS):
                slopes.append(1.0 if (operation, *operands) == ("input", 0) else None)
            elif all(slopes[number] is None for number in operands):
                slopes.append(None)
            else:
                arguments, changes = ([each[n] for n in operands] for each in (values, slopes))
                slopes.append(_chain_rule(operation, result, arguments, changes))
        return 0.0 if slopes[-1] is None else slopes[-1]

    def _replay(self, inputs: Sequence[Number]) -> list[Traced]:
        values: list[Traced] = []
        for operation, *operands in self.steps:
            if operation == "input":
                values.append(_as_number(inputs[operands[0]]))
            elif operation == "constant":
                values.append(Traced(operation, *operands))
            else:
                values.append(Traced(operation, *(values[number] for number in operands)))
        return values


def trace_users(subject: str, function: object, arity: int) -> Formula:
    """The formula of a function that a user gave, with errors in the user's terms."""
    if not callable(function):
        raise InvalidArgumentsError(f"{subject}: expected a function, but got {function!r}")
    try:
        formula = Formula.of(function, arity)
    except (TypeError, AttributeError, InvalidArgumentsError) as failure:
        values = "1 value" if arity == 1 else f"{arity} values"
        raise InvalidArgumentsError(
            f"{subject}: cannot trace the function on {values}: {failure}"
        ) from failure
    if len(formula.steps) > MOST_OPERATIONS:
        raise InvalidArgumentsError(
            f"{subject}: the function has {len(formula.steps)} operations, "
            f"but the limit is {MOST_OPERATIONS}"
        )
    return formula


# For each operand, the slope of the result `y`, given the operands.
_PARTIALS: dict[str, Callable[..., Sequence[Number]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "subtract": lambda y, a, b: (1.0, -1.0),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y / b),
    "negate": lambda y, x: (-1.0,),
    "abs": lambda y, x: ((x > 0) - (x < 0),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (apply("exp", x),),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "tanh": lambda y, x: (1 - y * y,),
    "logistic": lambda y, x: (y * (1 - y),),
    "softplus": lambda y, x: (apply("logistic", x),),
    "erf": lambda y, x: (1.1283791670955126 * apply("exp", -x * x),),
    "erfc": lambda y, x: (-1.1283791670955126 * apply("exp", -x * x),),
}


def _chain_rule(operation: Any, result: Traced, operands: list[Any], slopes: list[Any]) -> Any:
    if isinstance(operation, Cast):
        return slopes[0]
    if operation == "where":
        # Choosing, and not multiplying by 0, keeps a NaN in the other branch out.
        return apply("where", operands[0], *(0 if slope is None else slope for slope in slopes[1:]))
    pairs = zip(_PARTIALS[operation](result, *operands), slopes, strict=True)
    first, *rest = [_times(partial, slope) for partial, slope in pairs if slope is not None]
    return sum(rest, first)


def _times(a: Number, b: Number) -> Number:
    if isinstance(a, Traced) and isinstance(b, Traced):
        # A factor of 0 ends the chain, even if the other is infinite, as for sqrt(relu(x)).
        return apply("where", (a == 0) | (b == 0), 0, a * b)
    if isinstance(a, float) and a == 1:
        return b
    if isinstance(b, float) and b == 1:
        return a
    return a * b


def _constant(value: object) -> float:
    if not isinstance(value, Real | np.bool_):
        raise InvalidArgumentsError(
            f"expected a traced value or a number, but got {type(value).__name__}; "
            "a tensor must be passed as an operand"
        )
    try:
        return float(value)
    except OverflowError:
        raise InvalidArgumentsError("a constant is too large for a floating-point number") from None


def _as_number(value: Number) -> Traced:
    if not isinstance(value, Traced):
        return Traced("constant", _constant(value).hex())
    return apply("where", value, 1, 0) if value._operation in CONDITIONS else value


def _as_condition(value: Number) -> Traced:
    is_condition = isinstance(value, Traced) and value._operation in CONDITIONS
    return value if is_condition else _as_number(value) != 0  # type: ignore[return-value]
