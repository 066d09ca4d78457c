"""Turns a Python function of elements into a formula: plain data, with a derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np

from jitdnn.core.data_types import data_type
from jitdnn.core.errors import InvalidArgumentsError

Number: TypeAlias = "Traced | float"
MOST_OPERATIONS = 2000

# These give conditions, and the last three take conditions too.
_LOGIC = ("and", "or", "not")
CONDITIONS = ("less", "at_most", "equal", *_LOGIC)
LEAVES = ("input", "constant")
# No change in an operand moves these, but for jumps.
_FLAT = (*LEAVES, *CONDITIONS, "rint", "floor", "floor_divide")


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
    if isinstance(operation, Cast):
        return _simplified(operation, _as_number(operands[0]))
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
        pending, own_inputs = results[::-1], set(map(id, inputs))
        while pending:
            node = pending[-1]
            step: list[Any] = [node._operation]
            for part in node._operands:
                if not isinstance(part, Traced):
                    step.append(part)
                elif (number := numbers.get(id(part))) is not None:
                    step.append(number)
                else:
                    pending.append(part)
                    break
            else:
                if node._operation == "input" and id(node) not in own_inputs:
                    raise InvalidArgumentsError(
                        "the function uses a traced value from another call"
                    )
                numbers[id(pending.pop())] = steps.setdefault(tuple(step), len(steps))
        return Formula(tuple(steps), tuple(numbers[id(result)] for result in results))

    def __call__(self, *inputs: Number) -> Traced:
        """Traces it again, as part of a larger function."""
        return self.replay(inputs)[-1]

    def several(self, *inputs: Number) -> list[Traced]:
        """The same, for any number of results."""
        values = self.replay(inputs)
        return [values[number] for number in self.results or [-1]]

    def replay(self, inputs: Sequence[Number]) -> list[Traced]:
        """The value of every step, at these inputs."""
        values: list[Traced] = []
        for operation, *operands in self.steps:
            if operation == "input":
                values.append(_as_number(inputs[operands[0]]))
            elif operation == "constant":
                values.append(Traced(operation, *operands))
            else:
                values.append(_simplified(operation, *(values[number] for number in operands)))
        return values

    def derivative(self, *inputs: Traced) -> Number:
        """With respect to the first input, at these inputs."""
        slope = self.changes(self.replay(inputs), ("input", 0), 1.0, guarded=True)[-1]
        return 0.0 if slope is None else slope

    def changes(
        self, values: Sequence[Traced], step: tuple[Any, ...], change: Number, guarded: bool = False
    ) -> list[Number | None]:
        """How far each value moves with a change in that of one step; None if it stays.

        Nothing passes through a reduction. If it is `guarded`, a factor of 0 ends the chain even
        where the other is infinite, as in sqrt(relu(x)).
        """
        changes: list[Number | None] = []
        for own, result in zip(self.steps, values, strict=True):
            operation, *operands = own
            if own == step:
                changes.append(change)
            elif isinstance(operation, Reduce) or operation in _FLAT:
                changes.append(None)
            else:
                arguments, moves = ([each[n] for n in operands] for each in (values, changes))
                changes.append(_chain_rule(operation, result, arguments, moves, guarded))
        return changes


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
    "exp_of_nonpositive": lambda y, x: (y,),
    "log2": lambda y, x: (1.4426950408889634 / x,),
    "logaddexp": lambda y, a, b: (apply("logistic", a - b), apply("logistic", b - a)),
    "power": lambda y, a, b: _power_partials(y, a, b),
    "sin": lambda y, x: (apply("cos", x),),
    "cos": lambda y, x: (-apply("sin", x),),
    "arctan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "maximum": lambda y, a, b: (_share(a > b, a == b), _share(b > a, a == b)),
    "minimum": lambda y, a, b: (_share(a < b, a == b), _share(b < a, a == b)),
    "copysign": lambda y, a, b: (apply("copysign", 1, a) * apply("copysign", 1, b), 0.0),
    "remainder": lambda y, a, b: (1.0, -apply("floor_divide", a, b)),
    "fmod": lambda y, a, b: (1.0, -apply("rint", (a - y) / b)),
}


def _share(is_sole: Traced, is_tied: Traced) -> Traced:
    return apply("where", is_sole, 1, apply("where", is_tied, 0.5, 0))


def _power_partials(y: Traced, base: Traced, exponent: Traced) -> Sequence[Number]:
    by_base = apply("where", exponent == 0, 0, exponent * apply("power", base, exponent - 1))
    return by_base, apply("where", base == 0, 0, y * apply("log", base))


def _chain_rule(
    operation: Any, result: Traced, operands: list[Any], slopes: list[Any], guarded: bool
) -> Any:
    if all(slope is None for slope in slopes):
        return None
    if isinstance(operation, Cast):
        return slopes[0]
    if operation == "where":
        # Choosing, and not multiplying by 0, keeps a NaN in the other branch out.
        return apply("where", operands[0], *(0 if slope is None else slope for slope in slopes[1:]))
    pairs = zip(_PARTIALS[operation](result, *operands), slopes, strict=True)
    first, *rest = [_times(own, slope, guarded) for own, slope in pairs if slope is not None]
    return sum(rest, first)


def _times(a: Number, b: Number, guarded: bool) -> Number:
    if guarded and isinstance(a, Traced) and isinstance(b, Traced):
        return apply("where", (a == 0) | (b == 0), 0, a * b)
    if isinstance(a, float) and a == 1:
        return b
    if isinstance(b, float) and b == 1:
        return a
    return a * b


def _simplified(operation: Operation, *operands: Traced) -> Traced:
    """Where formulas are joined, a condition may become a number only to be tested again.

    A number may also be rounded to a type that holds it already.
    """
    if isinstance(operation, Cast) and _is_rounded(operands[0], operation):
        return operands[0]
    if operation == "not" and operands[0]._operation == "not":
        return cast(Traced, operands[0]._operands[0])
    if operation == "equal" and operands[0]._operation == "where":
        condition, *choices = operands[0]._operands
        if [*map(_literal, (*choices, operands[1]))] == [1, 0, 0]:
            return _simplified("not", condition)
    return Traced(operation, *operands)


def _is_rounded(value: Traced, rounding: Cast) -> bool:
    """It looks through one choice, such as a ReLU's."""
    choices = value._operands[1:] if value._operation == "where" else [value]
    return all(each._operation == rounding or _is_plus_zero(each) for each in choices)


def _is_plus_zero(value: Traced) -> bool:
    return value._operation == "constant" and value._operands[0] == (0.0).hex()


def _literal(value: Traced) -> float | None:
    return float.fromhex(value._operands[0]) if value._operation == "constant" else None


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
