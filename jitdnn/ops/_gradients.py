"""`vjp`, and the table of the ops' gradients."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from jitdnn.ops._arguments import Array, floats, is_float, refusal

Pullback = Callable[[Any], Mapping[str, Any]]
"""From checked gradients, nested like the result, to gradients by the name of their parameter."""

Rule = TypeVar("Rule", bound=Callable[..., tuple[Any, Pullback]])

_rules: dict[object, Callable[..., tuple[Any, Pullback]]] = {}


def gradient_of(op: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Registers `rule(wanted, **arguments)`, which returns the op's result and a `Pullback`.

    It gets every parameter of the op by name, with the defaults filled in. `wanted` is the set of
    the names whose gradients will be used; the pullback may leave out the others.
    """

    def register(rule: Rule) -> Rule:
        _rules[op] = rule
        return rule

    return register


def vjp(
    op: Callable[..., Any], /, *args: Any, wrt: Sequence[int] | None = None, **kwargs: Any
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Run `op(*args, **kwargs)`, and return its result and a function that gives its gradients.

        y, pullback = vjp(conv, x, w, b, padding=1)
        dx, dw, db = pullback(dy)

    `pullback` takes gradients nested like the result, where None is zero. It returns an entry for
    each of `args`, nested alike, with None for what is absent, is not differentiable, or is not
    among the positions in `wrt`. It can be called again. It holds the arguments and the result by
    reference, so they must not change before its last call.
    """
    if not isinstance(op, Hashable) or op not in _rules:
        raise refusal("vjp", f"expected a differentiable function of jitdnn.ops, but got {op!r}")
    name = op.__name__
    names, defaults = _binding(op, len(args), *kwargs)
    arguments = defaults | dict(zip(names, args, strict=True)) | kwargs
    wanted = frozenset(names[i] for i in _positions(wrt, len(args)) if args[i] is not None)
    if arguments.get("out") is not None:
        _check_keeps_inputs(name, arguments)
    result, backward = _rules[op](wanted, **arguments)

    def pullback(gradient: Any) -> tuple[Any, ...]:
        checked = _like(f"{name}'s pullback", "gradient", gradient, result)
        found = backward(checked) if wanted else {}
        return tuple(found.get(each) if each in wanted else None for each in names)

    return result, pullback


@lru_cache(maxsize=256)
def _binding(op: Any, count: int, *keywords: str) -> tuple[list[str], dict[str, Any]]:
    """The names of `count` positional arguments, and every parameter's default."""
    try:
        bound = inspect.signature(op).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError as failure:
        raise TypeError(f"{op.__name__}: {failure}") from None
    bound.apply_defaults()
    return list(bound.arguments)[:count], bound.arguments


def _positions(wrt: Sequence[int] | None, count: int) -> Sequence[int]:
    if wrt is None:
        return range(count)
    if not isinstance(wrt, tuple | list | range) or not all(
        isinstance(position, int | np.integer) and 0 <= position < count for position in wrt
    ):
        raise refusal(
            "vjp", f"wrt is {wrt!r}, but must be a tuple of positions from 0 to {count - 1}"
        )
    return wrt


def _check_keeps_inputs(op: str, arguments: Mapping[str, Any]) -> None:
    for out in _arrays_in(arguments["out"]):
        for name, value in arguments.items():
            if name != "out" and any(np.shares_memory(out, each) for each in _arrays_in(value)):
                raise refusal(op, f"out overlaps {name}, which vjp needs for the gradient")


def _arrays_in(value: object) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays_in(each)


def _like(op: str, name: str, gradient: Any, result: Any) -> Any:
    """The gradient as arrays of the result's shapes and types, with zeros for None."""
    if isinstance(result, tuple):
        parts = [None] * len(result) if gradient is None else gradient
        if not isinstance(parts, tuple | list) or len(parts) != len(result):
            raise refusal(op, f"{name} must be a tuple of {len(result)}, as the result is")
        pairs = enumerate(zip(parts, result, strict=True))
        return tuple(_like(op, f"{name}[{i}]", part, each) for i, (part, each) in pairs)
    if result is None or not is_float(dtype := result.dtype.newbyteorder("=")):
        return None
    if gradient is None:
        return np.zeros_like(result, dtype, subok=False)
    _, array = floats(op, **{"the result": result, name: gradient})
    if array.shape != result.shape:
        raise refusal(op, f"{name} has shape {array.shape}, but the result has {result.shape}")
    return array
