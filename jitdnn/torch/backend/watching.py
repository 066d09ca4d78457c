"""The backend with a clock on each kernel and each fallback, for `explain`."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor, fx

from jitdnn.graph.graph import Equation
from jitdnn.graph.program import Program, stopwatch
from jitdnn.torch.backend import compile_with
from jitdnn.torch.backend.obstacles import obstacle
from jitdnn.torch.backend.options import Options
from jitdnn.torch.backend.part import Part, Role
from jitdnn.torch.backend.partition import fallbacks, with_parts
from jitdnn.torch.explanation import Work

_MOST_TENSORS = 3


class WatchedBackend:
    # Converted layers look for this name.
    __name__ = "jitdnn"

    def __init__(self, options: Options, on_inputs: Callable[[Sequence[Any]], None]) -> None:
        """`on_inputs` gets the arguments of each graph, before that first runs."""
        self._options, self._on_inputs = options, on_inputs
        self._kernels: list[Work] = []
        self._fallbacks: list[Work] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._on_inputs(inputs)
        return compile_with(module, inputs, self._options, self._with_timed_parts)

    @contextmanager
    def timing(self) -> Iterator[tuple[list[Work], list[Work]]]:
        """Two lists, which get an entry for each kernel and each fallback that runs meanwhile."""
        self._kernels, self._fallbacks = [], []
        token = stopwatch.set([])
        try:
            yield self._kernels, self._fallbacks
        finally:
            stopwatch.reset(token)

    def _with_timed_parts(
        self, module: fx.GraphModule, options: Options, weights: Collection[int], role: Role
    ) -> fx.GraphModule:
        for node in fallbacks(module.graph):
            node.meta["jitdnn_fallback"] = f"{obstacle(node)}{_place(node)}"
        outer = with_parts(module, options, weights, role)
        for node in outer.graph.nodes:
            if isinstance(part := getattr(node.target, "__self__", None), Part):
                node.target = self._timed_part(part, role)
            elif reason := node.meta.get("jitdnn_fallback"):
                work = Work(role, (str(node.target),), reason, 1, 0)
                node.target = self._timed_fallback(node.target, work)
        outer.recompile()
        return outer

    def _timed_part(self, part: Part, role: Role) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Sequence[Tensor]:
            if (laps := stopwatch.get()) is None:
                return part.run(*arguments)
            laps.clear()
            part.fallback.reason, started = None, perf_counter()
            results = part.run(*arguments)
            seconds = perf_counter() - started
            if reason := part.fallback.reason:
                reason = f"found at run time: {reason}"
                self._fallbacks.append(Work(role, _operators(part.graph), reason, 1, seconds))
            for program, times in laps:
                self._kernels += _kernels(program, times, role)
            return results

        return timed

    def _timed_fallback(self, operator: Any, work: Work) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            started = perf_counter()
            results = operator(*arguments, **keywords)
            if stopwatch.get() is not None:
                self._fallbacks.append(work._replace(seconds=perf_counter() - started))
            return results

        return timed


def _kernels(program: Program, times: Sequence[float], role: Role) -> Iterator[Work]:
    for (equation, _), seconds in zip(program.steps, times, strict=True):
        yield Work(role, tuple(dict.fromkeys(equation.names)), _tensors(equation), 1, seconds)


def _tensors(equation: Equation) -> str:
    """Such as `f32[8,64], f32[10,64] -> f32[8,10]`. An epilogue's operands are left out."""
    own = equation.operator.inputs
    read = [value.type for name, value in equation.inputs.items() if name in own]
    shown = read[:_MOST_TENSORS] + ["..."] * (len(read) > _MOST_TENSORS)
    return f"{', '.join(shown)} -> {equation.result.type}"


def _operators(graph: fx.Graph) -> tuple[str, ...]:
    names = (str(node.target) for node in graph.nodes if hasattr(node.target, "overloadpacket"))
    return tuple(dict.fromkeys(names))


def _place(node: fx.Node) -> str:
    """The innermost line of Python that led to it, if PyTorch noted one."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return f" ({Path(frames[-1][0]).name}:{frames[-1][1]})" if frames else ""
