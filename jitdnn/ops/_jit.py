"""`jit`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.layout import Ints
from jitdnn.graph.graph import Graph
from jitdnn.graph.profile import Profile, profile
from jitdnn.graph.program import NamedProgram, Program
from jitdnn.graph.tracer import Trace, active
from jitdnn.graph.traces import Traces
from jitdnn.operators.eager import Array, watcher
from jitdnn.operators.views import Strided
from jitdnn.ops._arguments import refusal
from jitdnn.ops._compiling import Compiled, as_arrays, layouts_of, traced_inputs
from jitdnn.ops._results import checked_result
from jitdnn.ops._trees import ARRAY, Static, Structure, flatten, paths, unflatten
from jitdnn.runtime import cache, plan_revision
from jitdnn.runtime.lowered import Lowered

# Kinds of argument differ in nesting, static values, types or layouts, and calls in sizes too.
_MOST_KINDS, _MOST_CALLS = 64, 256


def jit(
    f: Callable[..., Any],
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> "Jitted":
    """`f`, traced on its first call and compiled as a whole.

    Arrays and Python numbers among the arguments, which may nest in dicts, lists and tuples, are
    read at each call. `f` is traced again for each value of a static argument, and of any that is
    neither, such as a string. Arrays that it closes over are constants, copied when it is traced.
    """
    if not callable(f):
        raise refusal("jit", f"expected a function, but got {f!r}")
    return Jitted(f, static_argnums, static_argnames)


class _Recent(NamedTuple):
    structure: Structure
    revision: int
    attempt: Callable[[Sequence[Any]], list[Array] | None]
    result: Structure


class Jitted:
    """What `jit` returns. Its methods take the arguments of a call, and show what it would run."""

    def __init__(self, function: Callable[..., Any], numbers: Any, names: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, f"jit({getattr(function, '__name__', 'f')})"
        self._static = _static_parameters(function, numbers, names)
        self._traces = cache.LruCache(_MOST_KINDS)
        self._calls = cache.LruCache(_MOST_CALLS)
        self._recent: _Recent | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure = self._flatten(args, kwargs, leaves)
        if (trace := active.get()) is not None:  # It becomes part of the function that calls it.
            with trace.nested():
                return self._function(*args, **kwargs)
        recent = self._recent
        if recent is not None and watcher.get() is None:
            known, revision, attempt, result = recent
            if known == structure and revision == plan_revision.current:
                outputs = attempt(leaves)
                if outputs is not None:
                    return outputs[0] if result is ARRAY else unflatten(result, iter(outputs))
        compiled, program, arrays = self._prepare(structure, leaves)
        if not compiled.hidden and not compiled.updated:
            attempt = program.attempt
            if not all(type(leaf) is np.ndarray for leaf in leaves):
                attempt = functools.partial(_attempt_with_numbers, program)
            self._recent = _Recent(structure, plan_revision.current, attempt, compiled.structure)
        return compiled.run(program, arrays, leaves)

    def __again__(self, leaves: Sequence[Any]) -> list[Array] | None:
        """The outputs in a flat list, if the leaves are like those of the latest call."""
        recent = self._recent
        if recent is None or recent.revision != plan_revision.current:
            return None
        return recent.attempt(leaves) if watcher.get() is None else None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jitted":
        """A copied model's method must be traced anew, with the copy's weights."""
        copied = Jitted(deepcopy(self._function, memo), (), ())
        copied._static = self._static
        return copied

    def __reduce__(self) -> Any:
        raise TypeError(f"{self._name} cannot be pickled; pickle its function, and jit that again")

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph after fusion, which prints with a line for each equation."""
        return self._inspected(args, kwargs)[0].graph

    def kernels(self, /, *args: Any, **kwargs: Any) -> list[Lowered]:
        """Each kernel in turn, with its `plan`, `explain()`, `llvm_ir()` and `assembly()`."""
        return [step.lowered for step in self._inspected(args, kwargs)[1].steps]

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Runs it a few times, with a timer round each kernel. The result prints as a table."""
        return profile(*self._inspected(args, kwargs)[1:])

    def __exported__(self, example: object) -> NamedProgram:
        if not isinstance(example, tuple):
            raise InvalidArgumentsError("example must be a tuple of the function's arguments")
        leaves: list[Any] = []
        structure = self._flatten(example, {}, leaves)
        compiled, program, _ = self._prepare(structure, leaves)
        if compiled.hidden or compiled.updated:
            raise UnimplementedError(
                "it draws random numbers or updates an array in place, which C code would not do"
            )
        inputs, outputs = paths(structure[0], "args"), paths(compiled.structure, "result")
        return NamedProgram(program, self._name, [*inputs], [*outputs])

    def _inspected(self, args: Any, kwargs: Any) -> tuple[Compiled, Program, list[Array]]:
        leaves: list[Any] = []
        return self._prepare(self._flatten(args, kwargs, leaves), leaves)

    def _flatten(self, args: Any, kwargs: Mapping[str, Any], leaves: list[Any]) -> Structure:
        if static := self._static:
            args = [Static.of(x) if n in static else x for n, x in enumerate(args)]
            kwargs = {n: Static.of(x) if n in static else x for n, x in kwargs.items()}
        return flatten(args, leaves), flatten(kwargs, leaves) if kwargs else (dict, ())

    def _prepare(
        self, structure: Structure, leaves: Sequence[Any]
    ) -> tuple[Compiled, Program, list[Array]]:
        arrays = [*leaves]
        if not all(map(_is_readable, leaves)):
            arrays = as_arrays(self._name, structure, leaves)
        key = structure, layouts_of(arrays)
        try:
            found = self._calls.find(key)
        except TypeError as failure:
            raise refusal(
                self._name,
                f"an argument must be an array, a number, a dict, list or tuple of them, or else "
                f"hashable, since it decides what is traced: {failure}",
            ) from None
        compiled, sizes = found or self._calls.get_or_create(
            key, lambda: self._find_or_trace(structure, leaves, arrays)
        )
        arrays += [source() for source in compiled.hidden]
        return compiled, compiled.program(sizes, arrays), arrays

    def _find_or_trace(
        self, structure: Structure, leaves: Sequence[Any], arrays: Sequence[Array]
    ) -> tuple[Compiled, dict[str, int]]:
        as_arrays(self._name, structure, arrays)  # It checks their types.
        kinds = structure, *((array.dtype, Strided.of(array).order) for array in arrays)
        traces = self._traces.get_or_create(kinds, Traces[Compiled])
        trace = functools.partial(self._trace, structure, leaves, arrays)
        return traces.find([array.shape for array in arrays], trace)

    def _trace(
        self,
        structure: Structure,
        leaves: Sequence[Any],
        arrays: Sequence[Array],
        shapes: list[Ints],
    ) -> Compiled:
        trace = Trace()
        with trace.running(), trace.nested():
            tracers = traced_inputs(trace, leaves, arrays, shapes)
            args, kwargs = (unflatten(part, tracers) for part in structure)
            return Compiled(trace, checked_result(self._function(*args, **kwargs)))


def _is_readable(leaf: object) -> bool:
    return type(leaf) is np.ndarray and leaf.flags.aligned and leaf.dtype.isnative


def _attempt_with_numbers(program: Program, leaves: Sequence[Any]) -> list[Array] | None:
    is_number = float | int | np.generic
    return program.attempt([np.array(x) if isinstance(x, is_number) else x for x in leaves])


def _static_parameters(function: Callable[..., Any], numbers: Any, names: Any) -> set[int | str]:
    """Their positions and their names, since a caller may pass each in either way."""
    numbers = [*numbers] if isinstance(numbers, Iterable) else [numbers]
    names = [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise refusal("jit", f"static_argnums is {numbers}, but must be positions from 0 up")
    if not all(isinstance(name, str) for name in names):
        raise refusal("jit", f"static_argnames is {names}, but must be names")
    static: set[int | str] = {*numbers, *names}
    if not static:
        return static
    parameters = inspect.signature(function).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    for number, parameter in enumerate(parameters):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and static & {number, parameter.name}:
            static |= {number, parameter.name}
    unknown = set(names).difference(parameter.name for parameter in parameters)
    if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
        raise refusal("jit", f"static_argnames has {unknown.pop()!r}, which is no parameter")
    if (
        max(numbers, default=-1) >= len(parameters)
        and inspect.Parameter.VAR_POSITIONAL not in kinds
    ):
        raise refusal("jit", f"static_argnums has {max(numbers)}, which is no parameter's position")
    return static
