"""A function for each entry of `core/activations.py`."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jitdnn.core.activations import ACTIVATIONS
from jitdnn.core.errors import checked_number, speaking_of
from jitdnn.core.tracing import Traced
from jitdnn.operators.elementwise import Elementwise
from jitdnn.ops._arguments import Array, floats, refusal
from jitdnn.ops._elementwise import apply_elementwise, inplace_or_out
from jitdnn.ops._gradients import bound, differentiable
from jitdnn.ops._tape import Tracked


def defaults_of(name: str) -> dict[str, Any]:
    """An activation's parameters after its input."""
    _, *parameters = inspect.signature(ACTIVATIONS[name].function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


def function_for(name: str) -> Callable[..., Array]:
    activation, defaults = ACTIVATIONS[name], defaults_of(name)
    usual = Elementwise(name, tuple(defaults.values()))

    def op(*args: Any, **kwargs: Any) -> Any:
        operator, out, inplace = usual, None, None
        if len(args) == 1 and not kwargs:
            (input,) = args
        else:
            given = bound(op, args, kwargs)
            input, out, inplace = given["input"], given["out"], given.get("inplace")
            values = (_checked(name, each, given[each], defaults[each]) for each in defaults)
            operator = _operator(name, *values)
        if isinstance(input, Traced):  # It is part of an epilogue, a post-op or an eltwise.
            return operator.formula(input)
        if inplace and type(input) is Tracked:
            raise refusal(name, "inplace would overwrite input, which vjp needs for the gradient")
        (x,) = floats(name, input=input)
        return apply_elementwise(name, operator, x, out=inplace_or_out(name, input, inplace, out))

    Parameter = inspect.Parameter
    optional = defaults | ({"inplace": False} if activation.inplace else {})
    parameters = [
        Parameter("input", Parameter.POSITIONAL_OR_KEYWORD),
        *(Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=v) for n, v in optional.items()),
        Parameter("out", Parameter.KEYWORD_ONLY, default=None),
    ]
    vars(op)["__signature__"] = inspect.Signature(parameters)
    op.__name__, op.__qualname__, op.__doc__ = name, name, activation.function.__doc__
    return differentiable("input")(op)


def _checked(op: str, name: str, value: object, default: object) -> float | str:
    if not isinstance(default, str):
        return checked_number(f"{op}: {name}", value)
    if not isinstance(value, str):
        raise refusal(op, f"{name} is {value!r}, but must be a word such as {default!r}")
    return value


@lru_cache(maxsize=256)
def _operator(name: str, *parameters: float | str) -> Elementwise:
    operator = Elementwise(name, parameters)
    with speaking_of(name):
        operator.formula  # noqa: B018 (tracing it checks the parameters)
    return operator


FUNCTIONS = {name: function_for(name) for name in ACTIVATIONS}
globals().update(FUNCTIONS)  # Pickles find a function by its name here.
