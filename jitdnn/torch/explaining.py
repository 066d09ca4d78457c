"""`explain` compiles a copy of a model, and times its calls."""

import copy
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitdnn.torch import private
from jitdnn.torch.explanation import Explanation, Work

# It runs until it has both so many runs and so many seconds.
_LEAST_RUNS, _LEAST_SECONDS = 3, 0.2


def explain(model: Callable[..., Any], *inputs: Any, **options: Any) -> Explanation:
    """What `torch.compile(model, backend="jitdnn", options=options)` does with these inputs.

    The result prints as tables of the fused kernels and of what was left to PyTorch, with their
    times. If the call records gradients, a backward pass is included: for inference, call it
    under `torch.no_grad()`. The model, the inputs and the random generator stay as they were.
    """
    # These import Dynamo, which takes seconds that `convert` need not wait.
    from jitdnn.torch.backend.options import Options
    from jitdnn.torch.backend.watching import WatchedBackend

    if not callable(model):
        raise TypeError(f"explain: model is a {type(model).__name__}, which cannot be called")
    model = _copied(private.uncompiled(model))
    with ExitStack() as undo, torch.random.fork_rng(devices=[]):
        # A function's tensors cannot be copied with it, so they are put back afterwards.
        keep = _Keeper(undo).keep if not isinstance(model, nn.Module) else lambda tensors: None
        backend = WatchedBackend(Options.of(options), keep)
        earlier, refused = len(private.graph_breaks()), private.refusals()
        fast = torch.compile(model, backend=backend, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]
        _seconds(fast, inputs)
        totals, runs, started = list[float](), list[Any](), perf_counter()
        while len(runs) < _LEAST_RUNS or perf_counter() - started < _LEAST_SECONDS:
            totals.append(_seconds(fast, inputs))
            with backend.timing() as run:
                _seconds(fast, inputs)
            runs.append(run)
    kernels, fallbacks = (_merged(each) for each in zip(*runs, strict=True))
    breaks = [_spelled_break(*each) for each in private.graph_breaks()[earlier:]]
    # These have no line, but say more, and include the functions that Dynamo skipped whole.
    for cause in private.refusals() - refused:
        breaks.append(f"Dynamo's words: {cause.strip().splitlines()[0]}")
    return Explanation(statistics.median(totals), kernels, fallbacks, tuple(dict.fromkeys(breaks)))


def _seconds(model: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """Of one call and its backward pass, which adds to no `grad`."""
    own = _copied(inputs)
    started = perf_counter()
    results = private.tree_leaves(model(*own))
    seconds = perf_counter() - started
    results = [each for each in results if isinstance(each, Tensor) and each.grad_fn]
    if results and torch.is_grad_enabled():
        leaves, seeds = _leaves(results), [torch.ones_like(each) for each in results]
        started = perf_counter()
        torch.autograd.grad(results, leaves, seeds, allow_unused=True)
        seconds += perf_counter() - started
    return seconds


def _leaves(results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass would give a gradient."""
    nodes: list[Any] = list(dict.fromkeys(each.grad_fn for each in results))
    seen = {None, *nodes}
    for node in nodes:
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _merged(runs: Sequence[list[Work]]) -> tuple[Work, ...]:
    """Equal work as one row, with its median time.

    A kernel's time is a difference, so the least would be that of a disturbed run, and often 0.
    """
    times = defaultdict[Work, dict[int, float]](lambda: defaultdict(float))
    for number, run in enumerate(runs):
        for work in run:
            times[work._replace(seconds=0)][number] += work.seconds
    counts = Counter(work._replace(seconds=0) for work in runs[-1])
    rows = [
        w._replace(calls=n, seconds=statistics.median(times[w].values())) for w, n in counts.items()
    ]
    return tuple(sorted(rows, key=lambda work: -work.seconds))


def _spelled_break(reason: str, stack: Sequence[Any]) -> str:
    cause = reason.strip().splitlines()[0].replace("step_unsupported", "it cannot be traced")
    if not stack:
        return cause
    frame = stack[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}, in {frame.name}: {cause}"


def _copied(thing: Any) -> Any:
    with _Detaching():
        return copy.deepcopy(thing)


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take the results of operations too."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not arguments[0].is_leaf:
            with torch.enable_grad():
                return arguments[0].detach().requires_grad_().clone()
        return function(*arguments, **keywords or {})


class _Keeper:
    """Has the values of tensors put back, if they change."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo, self._seen = undo, set[Tensor]()

    def keep(self, values: Sequence[Any]) -> None:
        for tensor in {each for each in values if isinstance(each, Tensor)} - self._seen:
            self._seen.add(tensor)
            self._undo.callback(self._put_back, tensor, tensor.detach().clone())

    @staticmethod
    @torch.no_grad()
    def _put_back(tensor: Tensor, before: Tensor) -> None:
        if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
            tensor.copy_(before)
