"""`vjp` for whole functions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.graph.graph import Value
from jitdnn.graph.passes.dead_code import remove_dead_code
from jitdnn.graph.tracer import Trace, Tracer, active
from jitdnn.operators.eager import Array
from jitdnn.operators.views import Viewing
from jitdnn.ops._arguments import as_array, refusal
from jitdnn.ops._compiling import run_trace
from jitdnn.ops._differentiation import Forward, Function
from jitdnn.ops._trees import Structure, flatten, paths, unflatten


def function_vjp(
    f: Function, args: Sequence[Any], kwargs: Any, positions: Sequence[int]
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`vjp` by tracing. Outside `jit`, the two passes are a program each."""

    def traced() -> tuple[Forward, Structure, list[Tracer]]:
        forward, leaves = Forward.of(f, args, kwargs, positions, "vjp", False), list[Any]()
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
