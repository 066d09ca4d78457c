"""The arguments of `lstm`, `gru` and `rnn`, checked."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.lookups import check_range
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.recurrent import CELLS, PARAMETERS, RecurrentLayer, in_layer
from jitdnn.ops._arguments import Array, as_array, floats, refusal

_KINDS = PARAMETERS[:4]
_NAME = re.compile(rf"(?:{'|'.join(_KINDS)})_l(0|[1-9][0-9]{{0,8}})(_reverse)?")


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
    batch_first = is_batched and bool(batch_first)
    x = x if is_batched else x.reshape(x.shape[0], 1, x.shape[1])
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    dims = layers * directions, batch, named["weight_hh_l0"].shape[1]
    shape = dims if is_batched else dims[::2]
    axes = "layers x directions, batch, hidden" if is_batched else "layers x directions, hidden"
    for name, state in zip(given, states, strict=True):
        if state is not None and state.shape != shape:
            raise refusal(op, f"{name} has shape {state.shape}, but must be ({axes}) = {shape}")
    states = [each if each is None or is_batched else each.reshape(dims) for each in states]
    counts = None if lengths is None else _lengths(op, lengths, steps, batch, is_batched)
    return Stack(RecurrentLayer.of(cell, batch_first), layers, x, named, states, counts, is_batched)


def _structure(op: str, weights: object) -> tuple[int, int]:
    """The numbers of layers and directions that the names imply, if none is missing."""
    if not isinstance(weights, Mapping):
        raise refusal(
            op,
            f"weights is of type {type(weights).__name__}, "
            "but must map PyTorch's parameter names, such as 'weight_ih_l0', to arrays",
        )
    layers, directions, has_bias = 1, 1, False
    for name in weights:
        if not (found := isinstance(name, str) and _NAME.fullmatch(name)):
            advice = (
                "; projections (proj_size) are not supported" if "weight_hr" in str(name) else ""
            )
            raise refusal(
                op,
                f"weights has {name!r}, but its names must be one of {_KINDS}, "
                f"then a layer such as '_l0', then perhaps '_reverse'{advice}",
            )
        layers, directions = max(layers, int(found[1]) + 1), 2 if found[2] else directions
        has_bias = has_bias or name.startswith("bias")
    needed = [name for name in PARAMETERS[: 4 * directions] if has_bias or "weight" in name]
    for layer in range(layers):
        for name in needed:
            if in_layer(name, layer) not in weights:
                raise refusal(
                    op, f"weights lacks {in_layer(name, layer)!r}, which its other names imply"
                )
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
    if type(lengths) is Tracer:
        message = f"{op}: lengths has the value {{index}}, but must be from 0 to {{length}}"
        check_range(cast(Tracer, counts), 0, steps, steps, InvalidArgumentsError, message)
        return np.clip(counts.astype(np.int64), 0, steps).astype(np.int32)
    if (is_wrong := (counts < 0) | (counts > steps)).any():
        sample = is_wrong.argmax()
        raise refusal(op, f"lengths[{sample}] is {counts[sample]}, but must be from 0 to {steps}")
    return counts.astype(np.int32)
