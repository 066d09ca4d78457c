"""`grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.graph.gradient import pull_back
from jitdnn.graph.graph import Equation, Value
from jitdnn.graph.recognition import recognise
from jitdnn.graph.tracer import Trace, Tracer, active
from jitdnn.operators.views import Alias
from jitdnn.ops._arguments import as_array, refusal
from jitdnn.ops._compiling import run_once
from jitdnn.ops._packing import snapshot
from jitdnn.ops._results import checked_result
from jitdnn.ops._trees import NUMBERS, Structure, flatten, paths, unflatten

Function = Callable[..., Any]

# Whether this thread is inside a function whose gradient is to be taken.
_is_differentiated = ContextVar("is_differentiated", default=False)


def grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `f`, whose result must be one number.

    The gradient is nested as the argument at `argnums` is, or is a tuple for a tuple of positions.
    With `has_aux`, `f` returns `(number, anything)` and this function `(gradient, anything)`.
    """
    both = _with_gradient("grad", f, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return _usable_without_jit(f, gradient)


def value_and_grad(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """As `grad`, but the function gives `(what f returns, gradient)`."""
    return _usable_without_jit(f, _with_gradient("value_and_grad", f, argnums, has_aux))


def _usable_without_jit(f: Function, traced: Function) -> Function:
    @functools.wraps(f, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            return traced(*args, **kwargs)
        return run_once(lambda: checked_result(traced(*args, **kwargs)))

    return function


def _with_gradient(subject: str, f: Function, argnums: Any, has_aux: bool) -> Function:
    if not callable(f):
        raise refusal(subject, f"expected a function, but got {f!r}")
    numbers = [*argnums] if isinstance(argnums, tuple | list | range) else [argnums]
    if not all(isinstance(number, int | np.integer) for number in numbers):
        raise refusal(subject, f"argnums is {argnums!r}, but must be a position or a tuple of them")

    def both(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise refusal(
                subject, f"argnums is {argnums}, but the call has {len(args)} positional arguments"
            )
        positions = [number % len(args) for number in numbers]
        forward = Forward.of(f, args, kwargs, positions, subject, needs_floats=True)
        value = forward.result
        if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise refusal(subject, f"with has_aux, the function must return a pair, not {value!r}")
        number = _one_number(subject, forward.trace, value[0] if has_aux else value)
        found = forward.gradients([(number, forward.trace.lifted(number.dtype.type(1)))])
        wanted = tuple(found[position] for position in positions)
        return value, wanted if isinstance(argnums, tuple | list | range) else wanted[0]

    return both


def _one_number(subject: str, trace: Trace, value: Any) -> Tracer:
    if isinstance(value, Tracer | np.ndarray | np.generic | float):
        number = trace.lifted(value)
        if not number.shape and is_float(number.dtype):
            return number
        value = number
    advice = "; for further results, set has_aux" if isinstance(value, tuple) else ""
    raise refusal(
        subject, f"the function must return one floating-point number, not {value!r}{advice}"
    )


class Forward(NamedTuple):
    """A function's part of the active trace."""

    trace: Trace
    equations: Sequence[Equation]
    result: Any
    # For each position that is differentiated: its structure, and a value for each float in it.
    sources: dict[int, tuple[Structure, list[Value | None]]]

    @staticmethod
    def of(
        f: Function,
        args: Sequence[Any],
        kwargs: Any,
        positions: Sequence[int],
        subject: str,
        needs_floats: bool,
    ) -> "Forward":
        trace, given, sources = active.get(), list(args), {}
        assert trace is not None
        for position in dict.fromkeys(positions):
            leaves: list[Any] = []
            structure = flatten(snapshot(args[position]), leaves)
            values: list[Value | None] = []
            for number, path in enumerate(paths(structure, f"argument {position}")):
                leaf = _as_traceable(subject, path, leaves[number])
                if is_float(np.result_type(getattr(leaf, "dtype", leaf))):
                    leaves[number] = _marked(trace, leaf)
                    values.append(leaves[number].value)
                elif needs_floats:
                    raise refusal(subject, f"{path} must have a floating-point type; use astype")
                else:
                    values.append(None)
            if needs_floats and not leaves and type(structure) is not tuple:
                raise refusal(subject, f"argument {position} is {args[position]!r}, and no array")
            given[position], sources[position] = (
                unflatten(structure, iter(leaves)),
                (structure, values),
            )
        start, token = len(trace.equations), _is_differentiated.set(True)
        try:
            with trace.nested():
                result = f(*given, **kwargs)
        finally:
            _is_differentiated.reset(token)
        # Formulas have second derivatives, and the operators that they spell out have none.
        if _is_differentiated.get():
            return Forward(trace, trace.equations[start:], result, sources)
        flatten(result, leaves := [])
        results = [leaf.value for leaf in leaves if type(leaf) is Tracer]
        return Forward(trace, recognise(trace, start, results), result, sources)

    def gradients(self, seeds: Sequence[tuple[Tracer, Tracer]]) -> dict[int, Any]:
        """For each position, from some results and their gradients."""
        wanted = [value for _, values in self.sources.values() for value in values if value]
        pairs = [(result.value, gradient) for result, gradient in seeds]
        found = iter(pull_back(self.trace, self.equations, wanted, pairs))
        return {
            position: unflatten(structure, iter([value and next(found) for value in values]))
            for position, (structure, values) in self.sources.items()
        }


def _as_traceable(subject: str, path: str, leaf: Any) -> Any:
    return leaf if type(leaf) is Tracer or type(leaf) in NUMBERS else as_array(subject, path, leaf)


def _marked(trace: Trace, leaf: Any) -> Tracer:
    """A value of its own, so that a use of the same array by another name adds no gradient."""
    source = trace.lifted(np.array(leaf) if type(leaf) is float else leaf)
    own = trace.apply(Alias(), {"src": source})["dst"]
    own.is_weak, own.aliased = source.is_weak or type(leaf) is float, source
    return own
