"""LSTM, GRU and the plain RNN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.onnx.table.lookups import reverse_sequence
from jitdnn.onnx.translation import choice, translates
from jitdnn.operators.recurrent import RESULTS, SOURCES, RecurrentLayer


def _reordered(stacked: Any, gates: Sequence[int]) -> Any:
    """With the gates in PyTorch's order. `gates` has ONNX's place for each."""
    parts = np.split(stacked, len(gates))
    return np.concatenate([parts[place] for place in gates])


def _layer(
    cell: str,
    gates: Sequence[int],
    x: Any,
    parameters: Sequence[Any],
    lengths: Any,
    states: Sequence[Any],
    direction: str,
    layout: int,
    peepholes: Any = None,
) -> list[Any]:
    suffixes = choice(
        "direction",
        direction,
        {"forward": [""], "reverse": [""], "bidirectional": ["", "_reverse"]},
    )
    inputs, recurrent, bias = parameters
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


@translates("LSTM")
def lstm(
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    cell: Any = None,
    peepholes: Any = None,
    *,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    _check_activations(activations, ["sigmoid", "tanh", "tanh"])
    choice("input_forget", input_forget, {0: 0})
    kind, states = "lstm" if peepholes is None else "lstm_peephole", (hidden, cell)
    return _layer(
        kind, (0, 2, 3, 1), x, (w, r, bias), lengths, states, direction, layout, peepholes
    )


@translates("GRU")
def gru(
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    *,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    _check_activations(activations, ["sigmoid", "tanh"])
    cell, gates = ("gru", (1, 0, 2)) if linear_before_reset else ("gru_plain", (0, 1, 2))
    return _layer(cell, gates, x, (w, r, bias), lengths, [hidden], direction, layout)


@translates("RNN")
def rnn(
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    *,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Any:
    nonlinearity = "relu" if activations and activations[0].lower() == "relu" else "tanh"
    _check_activations(activations, [nonlinearity])
    return _layer(
        f"rnn_{nonlinearity}", (0,), x, (w, r, bias), lengths, [hidden], direction, layout
    )
