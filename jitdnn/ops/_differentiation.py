"""`grad` and `value_and_grad`, and `vjp` for whole functions."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.graph.gradient import pull_back
from jitdnn.graph.graph import Equation, Value
from jitdnn.graph.passes.dead_code import remove_dead_code
from jitdnn.graph.recognition import recognise
from jitdnn.graph.tracer import Trace, Tracer, active
from jitdnn.operators.eager import Array
from jitdnn.operators.views import Alias, Viewing
from jitdnn.ops._arguments import as_array, refusal
from jitdnn.ops._compiling import run_once, run_trace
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
        forward = _Forward.of(f, args, kwargs, positions, subject, needs_floats=True)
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


class _Forward(NamedTuple):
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
    ) -> "_Forward":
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
            result = f(*given, **kwargs)
        finally:
            _is_differentiated.reset(token)
        # Formulas have second derivatives, and the operators that they spell out have none.
        if _is_differentiated.get():
            return _Forward(trace, trace.equations[start:], result, sources)
        flatten(result, leaves := [])
        results = [leaf.value for leaf in leaves if type(leaf) is Tracer]
        return _Forward(trace, recognise(trace, start, results), result, sources)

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


def function_vjp(
    f: Function, args: Sequence[Any], kwargs: Any, positions: Sequence[int]
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`vjp` by tracing. Outside `jit`, the two passes are a program each."""

    def traced() -> tuple[_Forward, Structure, list[Tracer]]:
        forward, leaves = _Forward.of(f, args, kwargs, positions, "vjp", False), list[Any]()
        structure = flatten(forward.result, leaves)
        return forward, structure, [*map(forward.trace.lifted, leaves)]

    def pulled_back(seeds: Sequence[Any]) -> tuple[Any, ...]:
        pairs = [(y, dy) for y, dy in zip(results, seeds, strict=True) if dy is not None]
        found = forward.gradients([(y, forward.trace.lifted(dy)) for y, dy in pairs])
        return tuple(map(found.get, range(len(args))))

    if active.get() is not None:
        forward, structure, results = traced()
        return forward.result, lambda dy: pulled_back(_seeds(structure, results, dy))

    trace = Trace(copies_arrays=False)
    with trace.running():
        forward, structure, results = traced()
        cut, inputs = len(trace.equations), len(trace.inputs)
        seeds = [trace.input(y.shape, y.dtype) if is_float(y.dtype) else None for y in results]
        backward = _Backward(trace, cut, seeds, pulled_back(seeds))
        del trace.equations[cut:], trace.inputs[inputs:]
        kept = [Tracer(trace, value) for value in backward.saved]
        arguments = trace.freeze_hidden()
        outputs, saved = run_trace(trace, (forward.result, kept))
    known = arguments | dict(zip(backward.saved, saved, strict=True))
    return outputs, lambda dy: backward.run(known, _seeds(structure, results, dy))


class _Backward:
    """The equations after a cut through a trace, with the views that they need from before it."""

    def __init__(self, trace: Trace, cut: int, seeds: Sequence[Tracer | None], result: Any) -> None:
        leaves: list[Tracer] = []
        self._structure, self._seeds = flatten(result, leaves), seeds
        views = [each for each in trace.equations[:cut] if isinstance(each.operator, Viewing)]
        whole = trace.graph([leaf.value for leaf in leaves])
        part = replace(whole, equations=(*views, *trace.equations[cut:]), checks=())
        self._graph = remove_dead_code(part)
        own = self._graph.producers()
        self._read = [value for value in self._graph.users() if value not in own]
        # What the forward pass must keep.
        self.saved = [value for value in self._read if value in trace.producers]

    def run(self, known: dict[Value, Array], gradients: Sequence[Any]) -> Any:
        arrays, trace = dict(known), Trace(copies_arrays=False)
        for seed, gradient in zip(self._seeds, gradients, strict=True):
            if seed is not None:
                arrays[seed.value] = (
                    np.zeros(seed.shape, seed.dtype) if gradient is None else gradient
                )
        trace.inputs = [value for value in self._read if value in arrays]
        trace.hidden = {
            value: functools.partial(arrays.__getitem__, value) for value in trace.inputs
        }
        trace.equations = [*self._graph.equations]
        outputs = (Tracer(trace, value) for value in self._graph.outputs)
        return run_trace(trace, unflatten(self._structure, outputs))


def _seeds(structure: Structure, results: Sequence[Tracer], gradient: Any) -> list[Any]:
    """A gradient or None for each result, from gradients that are nested as the results are."""
    subject, seeds = "vjp's pullback", list[Any]()
    names = paths(structure, "gradient")
    for result, name, given in zip(results, names, _matched(structure, gradient), strict=True):
        if given is None or not is_float(result.dtype):
            seeds.append(None)
            continue
        seed = given if type(given) is Tracer else as_array(subject, name, given)
        if seed.shape != result.shape:
            raise refusal(
                subject, f"{name} has shape {seed.shape}, but the result has {result.shape}"
            )
        if (
            seed.dtype != result.dtype
            and hasattr(given, "dtype")
            and not getattr(given, "is_weak", 0)
        ):
            raise refusal(
                subject, f"{name} has type {seed.dtype}, but the result has {result.dtype}"
            )
        seeds.append(seed.astype(result.dtype, copy=False))
    return seeds


def _matched(structure: Structure, gradient: Any) -> list[Any]:
    """What stands at each leaf of the structure. None stands for all the leaves below it."""
    if gradient is None or type(structure) is not tuple:
        return [gradient for _ in paths(structure, "")]
    _, keys, *parts = structure
    is_alike = isinstance(gradient, tuple | list if keys is None else dict)
    if not is_alike or len(gradient) != len(parts) or (keys and set(keys) != set(gradient)):
        nesting = f"a tuple of {len(parts)}" if keys is None else f"a dict with the keys {keys}"
        raise refusal("vjp's pullback", f"expected {nesting}, as in the result")
    pairs = zip(parts, keys or range(len(parts)), strict=True)
    return [leaf for part, key in pairs for leaf in _matched(part, gradient[key])]
