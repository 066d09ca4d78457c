"""`vjp`."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from jitdnn.ops._arguments import Array, floats, refusal
from jitdnn.ops._tape import Tape, Tracked, plain

Op = TypeVar("Op", bound=Callable[..., Any])

_differentiable: dict[object, tuple[str, ...]] = {}


def differentiable(*parameters: str) -> Callable[[Op], Op]:
    """Lets `vjp` track these parameters of an op. Its operator knows their gradients.

    A name that starts with a star holds several arrays, in a mapping or a tuple.
    """

    def register(op: Op) -> Op:
        _differentiable[op] = parameters
        return op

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
    if not isinstance(op, Hashable) or op not in _differentiable:
        raise refusal("vjp", f"expected a differentiable function of jitdnn.ops, but got {op!r}")
    name, tape = op.__name__, Tape()
    if kwargs.get("out") is not None:
        _check_keeps_inputs(name, bound(op, args, kwargs))
    names = _binding(op, len(args), *kwargs)[0]
    tracked: list[Any] = [None] * len(args)
    for position in set(_positions(wrt, len(args))):
        if names[position] in _differentiable[op]:
            tracked[position] = _tracked(tape, args[position])
        elif f"*{names[position]}" in _differentiable[op]:
            parts = args[position]
            if isinstance(parts, Mapping):
                tracked[position] = {key: _tracked(tape, each) for key, each in parts.items()}
            elif isinstance(parts, tuple | list):
                tracked[position] = tuple(_tracked(tape, each) for each in parts)
    output = op(
        *[arg if own is None else own for own, arg in zip(tracked, args, strict=True)], **kwargs
    )
    sources = tuple(tracked)

    def pullback(gradient: Any) -> tuple[Any, ...]:
        given = _paired(f"{name}'s pullback", "gradient", gradient, output)
        found = tape.gradients({value.number: dy for value, dy in given if type(value) is Tracked})
        return cast(
            tuple[Any, ...],
            _mapped(lambda value: None if value is None else found[value.number], sources),
        )

    return _mapped(plain, output), pullback


def bound(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Every parameter's value, by name."""
    names, defaults = _binding(op, len(args), *kwargs)
    return {**defaults, **dict(zip(names, args, strict=True)), **kwargs}


def _tracked(tape: Tape, value: Any) -> Any:
    return None if value is None else tape.track(value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_mapped(function, each) for each in value])
    if type(value) is dict:
        return {key: function(each) for key, each in value.items()}
    return function(value)


@lru_cache(maxsize=256)
def _binding(op: Any, count: int, *keywords: str) -> tuple[list[str], dict[str, Any]]:
    """The names of `count` positional arguments, and every parameter's default."""
    try:
        binding = inspect.signature(op).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError as failure:
        raise TypeError(f"{op.__name__}: {failure}") from None
    binding.apply_defaults()
    return list(binding.arguments)[:count], binding.arguments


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


def _paired(op: str, name: str, gradient: Any, output: Any) -> Iterator[tuple[Any, Array]]:
    """Each result with its gradient, which has its shape and type. None gives zeros."""
    if isinstance(output, tuple):
        parts = [None] * len(output) if gradient is None else gradient
        if not isinstance(parts, tuple | list) or len(parts) != len(output):
            raise refusal(op, f"{name} must be a tuple of {len(output)}, as the result is")
        for number, (part, each) in enumerate(zip(parts, output, strict=True)):
            yield from _paired(op, f"{name}[{number}]", part, each)
        return
    result = plain(output)
    if gradient is None:
        yield output, np.zeros_like(result, result.dtype.newbyteorder("="), subok=False)
        return
    _, array = floats(op, **{"the result": result, name: gradient})
    if array.shape != result.shape:
        raise refusal(op, f"{name} has shape {array.shape}, but the result has {result.shape}")
    yield output, array
