"""The arguments of `lstm`, `gru` and `rnn`, checked."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.recurrent import CELLS, PARAMETERS, PROJECTIONS, RecurrentLayer, in_layer
from jitdnn.ops._arguments import Array, as_array, floats, refusal

_NAME = re.compile(r"(\w+)_l(0|[1-9][0-9]{0,8})(_reverse)?")


class Stack(NamedTuple):
    """A whole call. The input and the states always have an axis of samples."""

    operator: RecurrentLayer
    layers: int
    x: Any
    weights: Mapping[str, Any]
    # h, and for an LSTM c. Each is None or (layers x directions, samples, units).
    states: list[Any]
    lengths: Array | None
    is_batched: bool


def checked_stack(
    cell: str, input: object, weights: Any, hx: Any, lengths: object, batch_first: object
) -> Stack:
    op = cell.partition("_")[0]
    cell, layers, directions = _structure(cell, weights)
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
    batch_first = is_batched and bool(batch_first)
    x = x if is_batched else x.reshape(x.shape[0], 1, x.shape[1])
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    # h has the size that weight_hh reads, and c the size that a projection reads.
    last = "weight_hr_l0" if CELLS[cell].has_projection else "weight_hh_l0"
    sizes = named["weight_hh_l0"].shape[1], named[last].shape[1]
    for number, (name, state) in enumerate(zip(given, states, strict=True)):
        if state is None:
            continue
        dims = layers * directions, batch, sizes[number]
        shape = dims if is_batched else dims[::2]
        if state.shape != shape:
            units = "projected" if CELLS[cell].has_projection and not number else "hidden"
            axes = f"layers x directions, {'batch, ' if is_batched else ''}{units}"
            raise refusal(op, f"{name} has shape {state.shape}, but must be ({axes}) = {shape}")
        states[number] = state if is_batched else state.reshape(dims)
    counts = None if lengths is None else _lengths(op, lengths, steps, batch, is_batched)
    return Stack(RecurrentLayer.of(cell, batch_first), layers, x, named, states, counts, is_batched)


def _structure(cell: str, weights: object) -> tuple[str, int, int]:
    """The cell, layers and directions that the names imply, if none of them is missing."""
    op = cell.partition("_")[0]
    kinds = PARAMETERS[:4] + PROJECTIONS[:1] if op == "lstm" else PARAMETERS[:4]
    if not isinstance(weights, Mapping):
        raise refusal(
            op,
            f"weights is of type {type(weights).__name__}, "
            "but must map PyTorch's parameter names, such as 'weight_ih_l0', to arrays",
        )
    layers, directions, has_bias = 1, 1, False
    for name in weights:
        if not (found := isinstance(name, str) and _NAME.fullmatch(name)) or found[1] not in kinds:
            raise refusal(
                op,
                f"weights has {name!r}, but its names must be one of {kinds}, "
                f"then a layer such as '_l0', then perhaps '_reverse'",
            )
        layers, directions = max(layers, int(found[2]) + 1), 2 if found[3] else directions
        has_bias = has_bias or name.startswith("bias")
        cell = "lstm_projected" if found[1] in PROJECTIONS else cell
    needed = RecurrentLayer.of(cell).present(directions == 2, has_bias)
    for layer in range(layers):
        for name in needed:
            if in_layer(name, layer) not in weights:
                raise refusal(
                    op, f"weights lacks {in_layer(name, layer)!r}, which its other names imply"
                )
    return cell, layers, directions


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
    if "weight_hr_l0" in weights:
        projection = weights["weight_hr_l0"].shape
        if len(projection) != 2 or 0 in projection:
            needs = "must be (proj_size, hidden), not empty"
            raise refusal(op, f"weight_hr_l0 has shape {projection}, but {needs}")
        outputs, units = projection
        sizes = f"a hidden size of {units} projected to {outputs}"
    elif len(first) != 2 or first[0] != gates * first[1] or 0 in first:
        axes = f"{gates} x hidden, hidden" if gates > 1 else "hidden, hidden"
        raise refusal(op, f"weight_hh_l0 has shape {first}, but must be ({axes}), not empty")
    else:
        outputs = units = first[1]
        sizes = f"a hidden size of {units}"
    if not input[-1]:
        raise refusal(op, f"input has shape {input}, but needs at least one feature")
    rows = gates * units
    for name, array in weights.items():
        cause = sizes
        shape = (rows, outputs) if name.startswith("weight") else (rows,)
        if name.startswith("weight_ih_l0"):
            shape, cause = (rows, input[-1]), f"input {input} with {cause}"
        elif name.startswith("weight_ih"):
            shape = rows, directions * outputs
        elif name.startswith("weight_hr"):
            shape = outputs, units
        if array.shape != shape:
            raise refusal(op, f"{name} has shape {array.shape}, but {cause} needs {shape}")


def _lengths(op: str, lengths: object, steps: int, batch: int, is_batched: bool) -> Array:
    counts = as_array(op, "lengths", lengths)
    if counts.size and counts.dtype.kind not in "iu":
        raise refusal(op, f"lengths has type {counts.dtype}, but must hold integers")
    if counts.shape != (batch,) and (is_batched or counts.ndim):
        raise refusal(op, f"lengths has shape {counts.shape}, but input has {batch} sequences")
    counts = counts.reshape(batch)
    if type(lengths) is Tracer:
        message = f"{op}: lengths has the value {{index}}, but must be from 0 to {{length}}"
        check_range(cast(Tracer, counts), 0, steps, steps, InvalidArgumentsError, message)
        return np.clip(counts.astype(np.int64), 0, steps).astype(np.int32)
    if (is_wrong := (counts < 0) | (counts > steps)).any():
        sample = is_wrong.argmax()
        raise refusal(op, f"lengths[{sample}] is {counts[sample]}, but must be from 0 to {steps}")
    return counts.astype(np.int32)
