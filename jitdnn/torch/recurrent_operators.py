"""One recurrent layer as a differentiable PyTorch operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitdnn.operators.operator import Shapes
from jitdnn.operators.recurrent import (
    PARAMETERS,
    RESULTS,
    SOURCES,
    WEIGHTS,
    RecurrentLayer,
    gradients_of,
    unstacked,
)
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import wide_type

# Sequences are (steps, samples, features) and states (directions, samples, units).
_PARAMETERS = ", ".join(
    f"Tensor {name}" if name in PARAMETERS[:2] else f"Tensor? {name}" for name in PARAMETERS
)
_TENSORS = f"Tensor input, Tensor? h, Tensor? c, {_PARAMETERS}, Tensor? lengths"


def _named(names: Sequence[str], tensors: Sequence[Any]) -> dict[str, Any]:
    return {name: each for name, each in zip(names, tensors, strict=True) if each is not None}


def _shapes(cell: str, *tensors: Any) -> Shapes:
    given = {name: each.shape for name, each in _named(RecurrentLayer.inputs, tensors).items()}
    return {**given, **RecurrentLayer.of(cell).shapes(given)}


@torch_operator(
    f"recurrent_layer(str cell, bool is_training, {_TENSORS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def recurrent_layer(fill: Fill, cell: str, is_training: bool, *tensors: Any) -> Any:
    """The output, the final h and c, and the workspace. What does not apply is empty."""
    x, shapes = tensors[0], _shapes(cell, *tensors)
    y, h = x.new_empty(shapes["dst_layer"]), x.new_empty(shapes["dst_iter"])
    c = x.new_empty(shapes["dst_iter_c"] if cell == "lstm" else 0)
    workspace = x.new_empty(shapes["workspace"] if is_training else 0, dtype=wide_type(x.dtype))
    named = _named(RecurrentLayer.inputs + RESULTS, (*tensors, y, h, c))
    fill(RecurrentLayer(cell), workspace=workspace, **named)
    return y, h, c, workspace


@torch_operator(
    "recurrent_layer_backward(str cell, bool[] needed, Tensor workspace, Tensor? d_output, "
    f"Tensor? d_h, Tensor? d_c, {_TENSORS}) -> ({', '.join(['Tensor'] * 6)})"
)
def _backward(fill: Fill, cell: str, needed: Sequence[bool], *tensors: Any) -> Gradients:
    """Those of the input, h, c, both kinds of weight and the biases; empty where not needed."""
    named = _named(("workspace", *gradients_of(RESULTS), *RecurrentLayer.inputs), tensors)
    x, shapes, learns = named["src_layer"], _shapes(cell, *tensors[4:]), needed[3]
    wanted = *needed[:3], learns, learns, learns and "bias_ih" in named
    found = {
        f"diff_{name}": x.new_empty(shapes[name] if is_wanted else 0)
        for name, is_wanted in zip(SOURCES + WEIGHTS, wanted, strict=True)
    }
    fill(RecurrentLayer(cell), **named, **found)
    return tuple(found.values())


def _gradients(needed: Sequence[bool], dy: Any, dh: Any, dc: Any, *saved: Any) -> Gradients:
    workspace, cell, is_training, *tensors = saved
    if not is_training:
        workspace = recurrent_layer(cell, True, *tensors)[3]
    of_sources, of_parameters = needed[2:5], needed[5:-1]
    dx, dh, dc, *stacked = _backward(
        cell, [*of_sources, any(of_parameters)], workspace, dy, dh, dc, *tensors
    )
    pairs = zip(PARAMETERS, of_parameters, strict=True)
    learnt = [unstacked(stacked, name) if need else None for name, need in pairs]
    return None, None, dx, dh, dc, *learnt, None


def _stock_layer(cell: str, is_training: bool, x: Tensor, *tensors: Any) -> list[Tensor]:
    """The output and the final states, step by step in PyTorch's own cells."""
    h, c, *parameters, lengths = tensors
    (steps, batch, _), (directions, _, units) = x.shape, _shapes(cell, x, *tensors)["dst_iter"]
    step, is_lstm = getattr(torch, f"{cell}_cell"), cell == "lstm"
    is_live = torch.arange(steps)[:, None, None] < (steps if lengths is None else lengths[:, None])
    inputs, zeros = x.where(is_live, 0).unbind(), x.new_zeros(batch, units)
    initial, results = (h, c) if is_lstm else (h,), []
    for direction in range(directions):
        own, outputs = parameters[4 * direction : 4 * direction + 4], [zeros] * steps
        states = [zeros if each is None else each[direction] for each in initial]
        for t in sorted(range(steps), reverse=direction == 1):
            after = step(inputs[t], states, *own) if is_lstm else [step(inputs[t], *states, *own)]
            states = [new.where(is_live[t], old) for new, old in zip(after, states, strict=True)]
            outputs[t] = states[0].where(is_live[t], 0)
        results.append([torch.stack(outputs), *states])
    sequences, *finals = zip(*results, strict=True)
    return [torch.cat(sequences, dim=2), *map(torch.stack, finals)]


# Two settings come before the tensors, and each gradient reads all of those.
_READS = [range(2, 2 + len(RecurrentLayer.inputs))] * (2 + len(RecurrentLayer.inputs))
recurrent_layer.differentiate(_READS, _gradients, _stock_layer, outputs=3)
