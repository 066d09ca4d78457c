"""`lstm`, `gru` and `rnn`: a chain of single layers, since PyTorch joins directions after each."""

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import combinations
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.buffers import ALIGNMENT, address_of
from jitdnn.ops import _recurrent_layer as kernels
from jitdnn.ops._arguments import Array, DType, checked_out, refusal, wide_type
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._recurrent_arguments import Stack, checked_stack, parameter_names

Weights = Mapping[str, ArrayLike]
# Each layer's input and workspace.
_Trace = list[tuple[Array, Array]]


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
    """
    stack = checked_stack("lstm", input, weights, hx, lengths, batch_first)
    return _forward(stack, out)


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
    return _forward(checked_stack("gru", input, weights, hx, lengths, batch_first), out)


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
    cell = _plain_cell(nonlinearity)
    return _forward(checked_stack(cell, input, weights, hx, lengths, batch_first), out)


def _vjp(cell: str, wanted: Set[str], out: object, **arguments: Any) -> tuple[Any, Pullback]:
    stack = checked_stack(cell, **arguments)
    trace: _Trace = []
    return _forward(stack, out, trace), partial(_backward, stack, trace, wanted)


gradient_of(lstm)(partial(_vjp, "lstm"))
gradient_of(gru)(partial(_vjp, "gru"))


@gradient_of(rnn)
def _rnn_vjp(wanted: Set[str], nonlinearity: object, **arguments: Any) -> tuple[Any, Pullback]:
    return _vjp(_plain_cell(nonlinearity), wanted, **arguments)


def _plain_cell(nonlinearity: object) -> str:
    if not isinstance(nonlinearity, str) or nonlinearity not in ("tanh", "relu"):
        raise refusal("rnn", f"nonlinearity is {nonlinearity!r}, but must be 'tanh' or 'relu'")
    return f"rnn_{nonlinearity}"


def _forward(stack: Stack, out: object, trace: _Trace | None = None) -> tuple[Array, Any]:
    x, (steps, batch, _) = stack.x, stack.x.shape
    state, is_lstm = (stack.layers * stack.directions, batch, stack.units), stack.cell == "lstm"
    finals = [np.empty(state, x.dtype), np.empty(state, x.dtype) if is_lstm else None]
    records = kernels.workspace_shape(stack.cell, steps, stack.directions, batch, stack.units)
    wide = wide_type(x.dtype)
    for layer in range(stack.layers):
        is_inner = layer < stack.layers - 1
        y, workspace = _empty_sequence(stack, stack.directions * stack.units, is_inner), None
        if trace is not None:
            trace.append((x, workspace := _empty(records, wide)))
        first, last = (_of_layer(stack, each, layer) for each in (stack.states, finals))
        parameters = stack.parameters(layer)
        kernels.forward(stack.cell, x, first, parameters, stack.lengths, y, last, workspace)
        x = y
    result = stack.outside(x), _nested(stack, finals)
    return result if out is None else _delivered(stack.cell.partition("_")[0], result, out)


def _backward(stack: Stack, trace: _Trace, wanted: Set[str], gradient: Any) -> dict[str, Any]:
    dy: Array | None = stack.inside(gradient[0])
    d_finals = gradient[1] if stack.cell == "lstm" else (gradient[1], None)
    d_finals = [d if d is None or stack.is_batched else d[:, None] for d in d_finals]
    d_states = [
        None if state is None or "hx" not in wanted else np.empty(state.shape, state.dtype)
        for state in stack.states
    ]
    d_weights = {}
    for layer, (x, workspace) in reversed(list(enumerate(trace))):
        dx = _empty_sequence(stack, x.shape[2], layer > 0) if layer or "input" in wanted else None
        stacked: list[Array | None] = [None] * 3
        if "weights" in wanted:
            rows = len(stack.weights["weight_hh_l0"])
            shapes = kernels.stacked_shapes(stack.directions, rows, x.shape[2], stack.units)
            count = 2 + ("bias_ih_l0" in stack.weights)
            stacked[:count] = [_empty(shape, stack.x.dtype) for shape in shapes[:count]]
            for number, name in enumerate(parameter_names(layer)):
                if name in stack.weights:
                    d_weights[name] = kernels.unstacked(stacked, number)
        last, first = (_of_layer(stack, each, layer) for each in (d_finals, d_states))
        inputs = x, stack.parameters(layer), stack.lengths, workspace
        if any(each is not None for each in (dx, *first, *stacked)):
            kernels.backward(stack.cell, *inputs, dy, last, dx, first, stacked)
        dy = dx
    return {
        "input": None if dy is None else stack.outside(dy),
        "weights": {name: d_weights.get(name) for name in stack.weights},
        "hx": _nested(stack, d_states),
    }


def _of_layer(stack: Stack, states: Sequence[Array | None], layer: int) -> list[Array | None]:
    own = slice(layer * stack.directions, (layer + 1) * stack.directions)
    return [None if each is None else each[own] for each in states]


def _nested(stack: Stack, states: Sequence[Array | None]) -> Any:
    """h and c as the caller knows them."""
    h, c = (each if each is None or stack.is_batched else each[:, 0] for each in states)
    return (h, c) if stack.cell == "lstm" else h


def _empty_sequence(stack: Stack, features: int, is_inner: bool) -> Array:
    """In C order once it has the caller's axes. What passes between layers is not rounded."""
    dtype = wide_type(stack.x.dtype) if is_inner else stack.x.dtype
    return stack.inside(_empty((*stack.outside(stack.x).shape[:-1], features), dtype))


def _empty(shape: tuple[int, ...], dtype: DType) -> Array:
    raw = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT)


def _delivered(op: str, result: Any, out: object) -> tuple[Array, Any]:
    """The result with copies in the arrays that `out` has, none written unless all will do."""
    pairs = list(_destinations(op, result, out))
    if any(np.shares_memory(a, b) for (_, a), (_, b) in combinations(pairs, 2)):
        raise refusal(op, "the arrays of out overlap")
    for source, destination in pairs:
        np.copyto(destination, source)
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
    return tuple(map(_preferring, out, result)) if isinstance(result, tuple) else out
