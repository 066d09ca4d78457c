"""`lstm`, `gru` and `rnn`: a chain of single layers, since PyTorch joins directions after each."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.data_types import wide_type
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.recurrent import RESULTS, SOURCES, in_layer
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import Array, checked_out, refusal
from jitdnn.ops._gradients import differentiable
from jitdnn.ops._recurrent_arguments import Stack, checked_stack
from jitdnn.ops._tape import Tracked, concatenate, plain, split

Weights = Mapping[str, ArrayLike]


@differentiable("input", "*weights", "*hx")
def lstm(
    input: ArrayLike,
    weights: Weights,
    hx: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    *,
    out: tuple[Array | None, tuple[Array | None, Array | None] | None] | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """`y, (h, c)`, as `torch.nn.LSTM` gives them, for input (steps, batch, features).

    `weights` maps PyTorch's parameter names (`weight_ih_l0`...) to arrays, and so implies the
    layers, the directions and the bias. States are (layers x directions, batch, hidden), and
    start at zero without `hx`. `lengths` has each sequence's number of steps, in any order: past
    that, the input affects nothing and `y` is zero. `out` is nested like the result.

    With `weight_hr_l0` and the like, each step's h is projected, so `y` and `h` have `proj_size`.
    """
    return _run(checked_stack("lstm", input, weights, hx, lengths, batch_first), out)


@differentiable("input", "*weights", "hx")
def gru(
    input: ArrayLike,
    weights: Weights,
    hx: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    *,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """`y, h`, as `torch.nn.GRU` gives them. The arguments are those of `lstm`."""
    return _run(checked_stack("gru", input, weights, hx, lengths, batch_first), out)


@differentiable("input", "*weights", "hx")
def rnn(
    input: ArrayLike,
    weights: Weights,
    hx: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    nonlinearity: str = "tanh",
    *,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """`y, h`, as `torch.nn.RNN` gives them with "tanh" or "relu". The rest is as for `lstm`."""
    if not isinstance(nonlinearity, str) or nonlinearity not in ("tanh", "relu"):
        raise refusal("rnn", f"nonlinearity is {nonlinearity!r}, but must be 'tanh' or 'relu'")
    return _run(checked_stack(f"rnn_{nonlinearity}", input, weights, hx, lengths, batch_first), out)


def _run(stack: Stack, out: object) -> tuple[Any, Any]:
    operator, x, layers = stack.operator, stack.x, stack.layers
    op, finals_of_layer = operator.cell.partition("_")[0], RESULTS[1 : 1 + len(stack.states)]
    initial = [[None] * layers if each is None else split(each, layers) for each in stack.states]
    finals = []
    for layer in range(layers):
        tensors = dict(zip(SOURCES, [x, *(each[layer] for each in initial)], strict=False))
        tensors |= {name: stack.weights.get(in_layer(name, layer)) for name in operator.parameters}
        tensors["seq_lengths"] = stack.lengths
        # What passes between layers is not rounded.
        dtype = wide_type(stack.x.dtype) if layer < layers - 1 else None
        x, *states = apply(op, operator, tensors, others=finals_of_layer, dtype=dtype)
        finals.append(states)
    y, *states = x, *map(concatenate, zip(*finals, strict=True))
    if not stack.is_batched:
        y, *states = (each.reshape(each.shape[::2]) for each in (y, *states))
    result = y, tuple(states) if op == "lstm" else states[0]
    return result if out is None else _delivered(op, result, out)


def _delivered(op: str, result: Any, out: object) -> tuple[Array, Any]:
    """The result with copies in the arrays that `out` has, none written unless all will do."""
    if type(result[0]) is Tracer:
        raise unsupported(f"{op} with out", "use its result instead")
    pairs = list(_destinations(op, result, out))
    if any(np.shares_memory(a, b) for (_, a), (_, b) in combinations(pairs, 2)):
        raise refusal(op, "the arrays of out overlap")
    for source, destination in pairs:
        np.copyto(destination, plain(source))
    y, states = _preferring(out, result)
    return y, states


def _destinations(op: str, result: Any, out: object) -> Iterator[tuple[Array, Array]]:
    if out is None:
        return
    if not isinstance(result, tuple):
        yield result, checked_out(op, out, result.shape, result.dtype)
    elif isinstance(out, tuple | list) and len(out) == len(result):
        for part, destination in zip(result, out, strict=True):
            yield from _destinations(op, part, destination)
    else:
        nesting = "(y, (h, c))" if op == "lstm" else "(y, h)"
        raise refusal(op, f"out must be nested like the result, {nesting}, with None for any part")


def _preferring(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if isinstance(result, tuple):
        return tuple(map(_preferring, out, result))
    return result.derived(out, lambda dy: dy) if type(result) is Tracked else out
