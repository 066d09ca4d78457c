"""LSTM, GRU and the plain RNN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.onnx.table.lookups import reverse_sequence
from jitdnn.onnx.translation import choice, translates
from jitdnn.operators.recurrent import RESULTS, SOURCES, RecurrentLayer

# The attributes that `_layer` takes.
_SHARED = "direction hidden_size layout"


def _reordered(stacked: Any, gates: Sequence[int]) -> Any:
    """With the gates in PyTorch's order. `gates` has ONNX's place for each."""
    parts = np.split(stacked, len(gates))
    return np.concatenate([parts[place] for place in gates])


def _layer(
    cell: str,
    gates: Sequence[int],
    x: Any,
    inputs: Any,
    recurrent: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden_state: Any = None,
    cell_state: Any = None,
    peepholes: Any = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Any]:
    """From x on, these are ONNX's inputs and attributes."""
    suffixes = choice(
        "direction",
        direction,
        {"forward": [""], "reverse": [""], "bidirectional": ["", "_reverse"]},
    )
    units = hidden_size or recurrent.shape[-1]
    if recurrent.shape != (shape := (len(suffixes), len(gates) * units, units)):
        raise InvalidArgumentsError(f"its input R has shape {recurrent.shape}, but must be {shape}")
    states = [hidden_state, cell_state] if cell.startswith("lstm") else [hidden_state]
    weights: dict[str, Any] = {}
    for number, suffix in enumerate(suffixes):
        own = {"weight_ih": inputs[number], "weight_hh": recurrent[number]}
        if bias is not None:
            own["bias_ih"], own["bias_hh"] = np.split(bias[number], 2)
        weights |= {name + suffix: _reordered(each, gates) for name, each in own.items()}
    if peepholes is not None:
        rows = _reordered(peepholes.T, (0, 2, 1)).T
        weights["weights_peephole"] = rows.reshape(rows.shape[0], 3, -1)

    def in_order(sequence: Any) -> Any:
        if direction != "reverse":
            return sequence
        return sequence[::-1] if lengths is None else reverse_sequence(sequence, lengths)

    if layout:
        x, *states = (None if each is None else each.swapaxes(0, 1) for each in (x, *states))
    if lengths is not None:
        message = "a sequence has the length {index}, but there are {length} steps"
        check_range(lengths, 0, x.shape[0], x.shape[0], InvalidArgumentsError, message)
        lengths = weights["seq_lengths"] = np.clip(lengths, 0, x.shape[0]).astype(np.int32)
    tensors = dict(zip(SOURCES, [in_order(x), *states], strict=False)) | weights
    y, *finals = x.trace.apply(RecurrentLayer(cell), tensors, RESULTS[: 1 + len(states)]).values()
    if lengths is not None:  # As in ONNX Runtime, a sequence of no steps ends in zeros.
        finals = [np.where(lengths[:, None] > 0, each, np.zeros((), y.dtype)) for each in finals]
    y = in_order(y).reshape(*y.shape[:2], len(suffixes), y.shape[2] // len(suffixes))
    if layout:
        return [y.swapaxes(0, 1), *(each.swapaxes(0, 1) for each in finals)]
    return [y.swapaxes(1, 2), *finals]


def _check_activations(given: Sequence[str] | None, usual: list[str]) -> None:
    if given and [name.lower() for name in given] not in (usual, usual * 2):
        raise UnimplementedError(f"jitdnn lacks activations={list(given)}")


@translates("LSTM", attributes=_SHARED)
def lstm(*inputs: Any, activations: Any = None, input_forget: int = 0, **shared: Any) -> Any:
    _check_activations(activations, ["sigmoid", "tanh", "tanh"])
    choice("input_forget", input_forget, {0: 0})
    has_peepholes = len(inputs) > 7 and inputs[7] is not None
    return _layer("lstm_peephole" if has_peepholes else "lstm", (0, 2, 3, 1), *inputs, **shared)


@translates("GRU", attributes=_SHARED)
def gru(*inputs: Any, activations: Any = None, linear_before_reset: int = 0, **shared: Any) -> Any:
    _check_activations(activations, ["sigmoid", "tanh"])
    cell, gates = ("gru", (1, 0, 2)) if linear_before_reset else ("gru_plain", (0, 1, 2))
    return _layer(cell, gates, *inputs, **shared)


@translates("RNN", attributes=_SHARED)
def rnn(*inputs: Any, activations: Any = None, **shared: Any) -> Any:
    nonlinearity = "relu" if activations and activations[0].lower() == "relu" else "tanh"
    _check_activations(activations, [nonlinearity])
    return _layer(f"rnn_{nonlinearity}", (0,), *inputs, **shared)
