"""Ops that are written for traced arrays. In a traced function they fuse with their neighbours.

Anywhere else each is a small compiled function of its own, and so is its pullback.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, active
from jitdnn.ops._arguments import Array, checked_out
from jitdnn.ops._gradients import vjp
from jitdnn.ops._jit import jit
from jitdnn.ops._tape import Tracked, plain


class Composed:
    """The function takes its settings, and then arrays, any of which may be None."""

    def __init__(self, op: str, function: Callable[..., Any]) -> None:
        self._op, self._function = op, function
        self._forward = jit(function, static_argnums=0)
        self._backward = jit(self._gradients, static_argnums=(0, 1))

    def __call__(self, settings: Hashable, *tensors: Any, out: object) -> Array:
        if trace := active.get():
            if out is not None:
                raise unsupported(f"{self._op} with out", "use its result instead")
            tracers = (None if each is None else trace.lifted(each) for each in tensors)
            traced: Array = self._function(settings, *tracers)
            return traced
        arrays = [None if each is None else np.asarray(plain(each)) for each in tensors]
        y: Any = self._forward(settings, *arrays)
        if out is not None:
            y, result = checked_out(self._op, out, y.shape, y.dtype), y
            np.copyto(y, result)
        if wanted := tuple(n for n, each in enumerate(tensors) if type(each) is Tracked):
            pullback = partial(self._backward, settings, wanted, arrays)
            (y,) = tensors[wanted[0]].tape.record([tensors[n] for n in wanted], [y], pullback)
        found: Array = y
        return found

    def _gradients(
        self, settings: Hashable, wanted: Sequence[int], arrays: Sequence[Any], dy: Tracer
    ) -> list[Tracer]:
        gradients = vjp(partial(self._function, settings), *arrays, wrt=wanted)[1](dy)
        return [gradients[position] for position in wanted]
