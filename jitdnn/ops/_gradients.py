"""`vjp`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from jitdnn.graph.tracer import active
from jitdnn.ops._arguments import Array, floats, refusal
from jitdnn.ops._function_vjp import function_vjp
from jitdnn.ops._tape import Tape, Tracked, plain
from jitdnn.ops._trees import flatten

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

    `op` is a function of this module, or any function that `jit` could take.
    `pullback` takes gradients nested like the result, where None is zero. It returns an entry for
    each of `args`, nested alike, with None for what is absent, is not differentiable, or is not
    among the positions in `wrt`. It can be called again. It holds the arguments and the result by
    reference, so they must not change before its last call.
    """
    if not callable(op):
        raise refusal("vjp", f"expected a function, but got {op!r}")
    is_op = isinstance(op, FunctionType) and op in _differentiable
    if not is_op or active.get() is not None:
        positions = sorted(range(len(args)) if wrt is None else _positions(wrt, len(args)))
        if is_op:
            names, parameters = _binding(op, len(args), *kwargs)[0], _differentiable[op]
            positions = [
                n for n in positions if {names[n], f"*{names[n]}"}.intersection(parameters)
            ]
        return function_vjp(op, args, kwargs, positions)
    if kwargs.get("out") is not None:
        _check_keeps_inputs(op.__name__, bound(op, args, kwargs))
    names, parameters = _binding(op, len(args), *kwargs)[0], _differentiable[op]
    tape, given = Tape(), list(args)
    sources: list[Any] = [None] * len(args)
    for position in range(len(args)) if wrt is None else _positions(wrt, len(args)):
        value = args[position]
        if value is None:
            continue
        if names[position] in parameters:
            given[position] = sources[position] = tape.track(value)
        elif f"*{names[position]}" in parameters and isinstance(value, Mapping | tuple | list):
            given[position] = sources[position] = _tracked_parts(tape, value)
    output = op(*given, **kwargs)

    def pullback(gradient: Any) -> tuple[Any, ...]:
        found: dict[int, Array | None] = {}
        if type(output) is Tracked and _suits(gradient, output.value):
            found[output.number] = gradient
        else:
            _note_gradients(found, op, "gradient", gradient, output)
        tape.pull_back(found)
        return tuple([_gradient_of(each, found) for each in sources])

    return _untracked(output), pullback


def bound(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Every parameter's value, by name."""
    names, defaults = _binding(op, len(args), *kwargs)
    return {**defaults, **dict(zip(names, args, strict=True)), **kwargs}


def _tracked_parts(tape: Tape, parts: Any) -> Any:
    def tracked(value: Any) -> Any:
        return None if value is None else tape.track(value)

    if isinstance(parts, Mapping):
        return {key: tracked(each) for key, each in parts.items()}
    return tuple(map(tracked, parts))


def _untracked(output: Any) -> Any:
    return tuple(map(_untracked, output)) if type(output) is tuple else plain(output)


def _gradient_of(source: Any, found: Mapping[int, Array | None]) -> Any:
    if type(source) is Tracked:
        return found[source.number]
    if type(source) is dict:
        return {key: _gradient_of(each, found) for key, each in source.items()}
    return None if source is None else tuple([_gradient_of(each, found) for each in source])


@lru_cache(maxsize=256)
def _binding(op: Any, count: int, *keywords: str) -> tuple[list[str], dict[str, Any]]:
    """The names of `count` positional arguments, and every parameter's default."""
    try:
        binding = inspect.signature(op).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError as failure:
        raise TypeError(f"{op.__name__}: {failure}") from None
    binding.apply_defaults()
    return list(binding.arguments)[:count], binding.arguments


def _positions(wrt: Sequence[int], count: int) -> set[int]:
    if not isinstance(wrt, tuple | list | range) or not all(
        isinstance(position, int | np.integer) and 0 <= position < count for position in wrt
    ):
        raise refusal(
            "vjp", f"wrt is {wrt!r}, but must be a tuple of positions from 0 to {count - 1}"
        )
    return set(wrt)


def _check_keeps_inputs(op: str, arguments: Mapping[str, Any]) -> None:
    for out in _arrays_in(arguments["out"]):
        for name, value in arguments.items():
            if name != "out" and any(np.shares_memory(out, each) for each in _arrays_in(value)):
                raise refusal(op, f"out overlaps {name}, which vjp needs for the gradient")


def _arrays_in(value: object) -> list[Array]:
    leaves: list[Any] = []
    flatten(value, leaves)
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]


def _suits(gradient: object, result: Array) -> bool:
    """Whether a gradient can be used as it is, as nearly all can."""
    return (
        type(gradient) is np.ndarray
        and gradient.shape == result.shape
        and gradient.dtype is result.dtype
        and gradient.dtype.isnative
        and gradient.flags.aligned
    )


def _note_gradients(
    found: dict[int, Array | None], op: Callable[..., Any], name: str, gradient: Any, output: Any
) -> None:
    """Puts each tracked result's gradient in `found`, with its shape and type. None gives zeros."""
    subject = f"{op.__name__}'s pullback"
    if isinstance(output, tuple):
        parts = [None] * len(output) if gradient is None else gradient
        if not isinstance(parts, tuple | list) or len(parts) != len(output):
            raise refusal(subject, f"{name} must be a tuple of {len(output)}, as the result is")
        for number, (part, each) in enumerate(zip(parts, output, strict=True)):
            _note_gradients(found, op, f"{name}[{number}]", part, each)
        return
    result = plain(output)
    if gradient is None:
        gradient = np.zeros_like(result, result.dtype.newbyteorder("="), subok=False)
    else:
        _, gradient = floats(subject, **{"the result": result, name: gradient})
    if gradient.shape != result.shape:
        raise refusal(
            subject, f"{name} has shape {gradient.shape}, but the result has {result.shape}"
        )
    if type(output) is Tracked:
        found[output.number] = gradient
