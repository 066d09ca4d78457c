"""The arguments of `lstm`, `gru` and `rnn`, checked and laid out with time first."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitdnn.ops._arguments import Array, as_array, floats, refusal
from jitdnn.ops._recurrent_layer import CELLS, PARAMETERS

_NAME = re.compile(rf"(?:{'|'.join(PARAMETERS)})_l(0|[1-9][0-9]{{0,8}})(_reverse)?")


@dataclass(frozen=True)
class Stack:
    """A whole call. The input is (steps, samples, features), whatever the caller's order."""

    cell: str
    x: Array
    weights: Mapping[str, Array]
    # h and c, each (layers x directions, samples, units).
    states: tuple[Array | None, Array | None]
    lengths: Array | None
    layers: int
    directions: int
    is_batched: bool
    batch_first: bool

    @property
    def units(self) -> int:
        return int(self.weights["weight_hh_l0"].shape[1])

    def parameters(self, layer: int) -> list[Array | None]:
        return [self.weights.get(name) for name in parameter_names(layer)]

    def inside(self, sequence: Array) -> Array:
        """A view of one of the caller's sequences, with the axes of `x`."""
        return _time_first(sequence, self.batch_first)

    def outside(self, sequence: Array) -> Array:
        if not self.is_batched:
            return sequence[:, 0]
        return sequence.swapaxes(0, 1) if self.batch_first else sequence


def parameter_names(layer: int) -> list[str]:
    return [f"{name}_l{layer}{suffix}" for suffix in ("", "_reverse") for name in PARAMETERS]


def checked_stack(
    cell: str, input: object, weights: Any, hx: Any, lengths: object, batch_first: object
) -> Stack:
    op = cell.partition("_")[0]
    layers, directions = _structure(op, weights)
    if not isinstance(batch_first, bool | np.bool_):
        raise refusal(op, f"batch_first is {batch_first!r}, but must be True or False")
    given = _named_states(op, hx)
    x, *arrays = floats(op, given, input=input, **weights, **given)
    named = dict(zip([*weights, *given], arrays, strict=True))
    if x.ndim not in (2, 3):
        axes = "batch, steps" if batch_first else "steps, batch"
        raise refusal(
            op, f"input has shape {x.shape}, but must be ({axes}, features) or (steps, features)"
        )
    is_batched, states = x.ndim == 3, [named.pop(name) for name in given]
    _check_weights(op, named, x.shape, CELLS[cell].equations.gates, directions)
    x = _time_first(x, bool(batch_first))
    shape = layers * directions, *x.shape[1 : 1 + is_batched], named["weight_hh_l0"].shape[1]
    for name, state in zip(given, states, strict=True):
        if state is not None and state.shape != shape:
            axes = "layers x directions, " + "batch, " * is_batched + "hidden"
            raise refusal(op, f"{name} has shape {state.shape}, but must be ({axes}) = {shape}")
    h, c = (s if s is None or is_batched else s[:, None] for s in [*states, None][:2])
    counts = None if lengths is None else _lengths(op, lengths, *x.shape[:2], is_batched)
    return Stack(cell, x, named, (h, c), counts, layers, directions, is_batched, bool(batch_first))


def _time_first(sequence: Array, batch_first: bool) -> Array:
    if sequence.ndim == 2:
        return sequence[:, None]
    return sequence.swapaxes(0, 1) if batch_first else sequence


def _structure(op: str, weights: object) -> tuple[int, int]:
    """The numbers of layers and directions that the names imply, if none is missing."""
    if not isinstance(weights, Mapping):
        raise refusal(
            op,
            f"weights is of type {type(weights).__name__}, "
            "but must map PyTorch's parameter names, such as 'weight_ih_l0', to arrays",
        )
    layers, directions, kinds = 1, 1, 2
    for name in weights:
        if not (found := isinstance(name, str) and _NAME.fullmatch(name)):
            advice = "; projections (proj_size) are not supported" * ("weight_hr" in str(name))
            raise refusal(
                op,
                f"weights has {name!r}, but its names must be one of {PARAMETERS}, "
                f"then a layer such as '_l0', then perhaps '_reverse'{advice}",
            )
        layers, directions = max(layers, int(found[1]) + 1), 2 if found[2] else directions
        kinds = 4 if name.startswith("bias") else kinds
    for layer in range(layers):
        for number, name in enumerate(parameter_names(layer)[: 4 * directions]):
            if number % 4 < kinds and name not in weights:
                raise refusal(op, f"weights lacks {name!r}, which its other names imply")
    return layers, directions


def _named_states(op: str, hx: Any) -> dict[str, Any]:
    if op != "lstm":
        return {"hx": hx}
    if hx is not None and (not isinstance(hx, tuple | list) or len(hx) != 2):
        raise refusal(op, "hx must be a pair (h, c), or None")
    return dict(zip(("hx[0]", "hx[1]"), hx or (None, None), strict=True))


def _check_weights(
    op: str, weights: Mapping[str, Array], input: tuple[int, ...], gates: int, directions: int
) -> None:
    first = weights["weight_hh_l0"].shape
    if len(first) != 2 or first[0] != gates * first[1] or 0 in first:
        axes = f"{gates} x hidden, hidden" if gates > 1 else "hidden, hidden"
        raise refusal(op, f"weight_hh_l0 has shape {first}, but must be ({axes}), not empty")
    if not input[-1]:
        raise refusal(op, f"input has shape {input}, but needs at least one feature")
    rows, units = first
    for name, array in weights.items():
        cause = f"a hidden size of {units}"
        shape = first if name.startswith("weight") else (rows,)
        if name.startswith("weight_ih_l0"):
            shape, cause = (rows, input[-1]), f"input {input} with {cause}"
        elif name.startswith("weight_ih"):
            shape = rows, directions * units
        if array.shape != shape:
            raise refusal(op, f"{name} has shape {array.shape}, but {cause} needs {shape}")


def _lengths(op: str, lengths: object, steps: int, batch: int, is_batched: bool) -> Array:
    counts = as_array(op, "lengths", lengths)
    if counts.size and counts.dtype.kind not in "iu":
        raise refusal(op, f"lengths has type {counts.dtype}, but must hold integers")
    if counts.shape != (batch,) and (is_batched or counts.ndim):
        raise refusal(op, f"lengths has shape {counts.shape}, but input has {batch} sequences")
    counts = counts.reshape(batch)
    for sample in np.flatnonzero((counts < 0) | (counts > steps))[:1]:
        raise refusal(op, f"lengths[{sample}] is {counts[sample]}, but must be from 0 to {steps}")
    return counts.astype(np.int32)
