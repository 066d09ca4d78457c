"""Traces a function on arguments, and keeps a program for each of the layouts that they have."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitdnn.core.data_types import data_type_of
from jitdnn.core.errors import speaking_of
from jitdnn.core.layout import Ints
from jitdnn.graph import arrays as _arrays  # noqa: F401 (it registers NumPy's functions)
from jitdnn.graph.passes import optimized
from jitdnn.graph.program import Program, Programs
from jitdnn.graph.refusals import escape_error
from jitdnn.graph.tracer import Trace, Tracer
from jitdnn.operators.eager import Array
from jitdnn.operators.views import Strided
from jitdnn.ops._arguments import as_array, refusal
from jitdnn.ops._trees import NUMBERS, Structure, flatten, paths, unflatten
from jitdnn.runtime import cache, plan_revision

# Each holds a few kilobytes for every kernel, and no tensor.
_MOST_PROGRAMS = 256


def as_arrays(subject: str, structure: Structure, leaves: Sequence[Any]) -> list[Array]:
    """The leaves as arrays that kernels can read. `structure` has that of args and of kwargs."""
    found, names = [], [*paths(structure[0], "args"), *paths(structure[1], "kwargs")]
    for leaf, path in zip(leaves, names, strict=True):
        if type(leaf) is Tracer:
            raise escape_error()
        found.append(as_array(subject, path, leaf))
        with speaking_of(f"{subject}: {path}"):
            data_type_of(found[-1].dtype)
    return found


def layouts_of(arrays: Sequence[Array]) -> Hashable:
    return tuple([(array.shape, array.strides, array.dtype) for array in arrays])


def traced_inputs(
    trace: Trace, leaves: Sequence[Any], arrays: Sequence[Array], shapes: Sequence[Ints]
) -> Iterator[Tracer]:
    for leaf, array, shape in zip(leaves, arrays, shapes, strict=True):
        tracer = trace.input(shape, array.dtype, Strided.of(array).order)
        tracer.is_weak = type(leaf) in NUMBERS
        yield tracer


class Compiled:
    """What a trace came to, after the passes."""

    def __init__(self, trace: Trace, result: Any) -> None:
        leaves: list[Any] = []
        self.structure = flatten(result, leaves)
        outputs = [trace.lifted(leaf).value for leaf in leaves]
        self.graph = optimized(trace.graph([*outputs, *trace.updates.values()]))
        self.hidden = list(trace.hidden.values())
        # The number of each input that a call updates. Their new values are the last outputs.
        self.updated = trace.updated_inputs()
        self._maker, self._programs = Programs(self.graph), cache.LruCache(_MOST_PROGRAMS)

    def program(self, sizes: Mapping[str, int], arrays: Sequence[Array]) -> Program:
        key = layouts_of(arrays), plan_revision.current
        create = partial(self._new_program, sizes, arrays)
        return self._programs.find(key) or self._programs.get_or_create(key, create)

    def _new_program(self, sizes: Mapping[str, int], arrays: Sequence[Array]) -> Program:
        return self._maker.at(sizes, [*map(Strided.of, arrays)])

    def run(self, program: Program, arrays: Sequence[Array], leaves: Sequence[Any]) -> Any:
        """`arrays` has all the inputs, and `leaves` those that the caller passed, as they came."""
        targets = [(leaves if n < len(leaves) else arrays)[n] for n in self.updated]
        if not all(isinstance(each, np.ndarray) and each.flags.writeable for each in targets):
            raise refusal("jit", "an array that is updated in place must be a writable NumPy array")
        outputs = program(arrays)
        for target, new in zip(reversed(targets), reversed(outputs), strict=False):
            target[...] = new
        return unflatten(self.structure, iter(outputs))


def run_once(function: Callable[[], Any]) -> Any:
    """Traces a function that may have changed since its last call, and runs it as one program."""
    trace = Trace(copies_arrays=False)
    with trace.running():
        result = function()
        return run_trace(trace, result)


def run_trace(trace: Trace, result: Any) -> Any:
    """For a trace with only hidden inputs. Equal traces share their program."""
    leaves: list[Any] = []
    structure = flatten(result, leaves)
    outputs = [trace.lifted(leaf) for leaf in leaves]
    graph = trace.graph([*(each.value for each in outputs), *trace.updates.values()])
    key = graph.fingerprint(), *trace.updated_inputs()
    compiled: Compiled = cache.primitives.get_or_create(key, lambda: Compiled(trace, outputs))
    compiled.hidden = []  # The cache must not keep this call's arrays alive.
    inputs = [trace.hidden[value]() for value in trace.inputs]
    return unflatten(structure, iter(compiled.run(compiled.program({}, inputs), inputs, ())))
