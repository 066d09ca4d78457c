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
from jitdnn.torch.library import TorchOperator, fill, fill_gradients
from jitdnn.torch.tensors import as_arrays, wide_type

# Sequences are (steps, samples, features) and states (directions, samples, units).
_PARAMETERS = ", ".join(
    f"Tensor {name}" if name in PARAMETERS[:2] else f"Tensor? {name}" for name in PARAMETERS
)
_TENSORS = f"Tensor input, Tensor? h, Tensor? c, {_PARAMETERS}, Tensor? lengths"


def _shapes(cell: str, *tensors: Any) -> Shapes:
    named = zip(RecurrentLayer.inputs, tensors, strict=True)
    given = {name: each.shape for name, each in named if each is not None}
    return {**given, **RecurrentLayer(cell).shapes(given)}


def _allocate(cell: str, is_training: bool, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """The output, the final h and c, and the workspace. What does not apply is empty."""
    shapes = _shapes(cell, x, *tensors)
    y, h = x.new_empty(shapes["dst_layer"]), x.new_empty(shapes["dst_iter"])
    c = x.new_empty(shapes["dst_iter_c"] if cell == "lstm" else 0)
    return y, h, c, x.new_empty(shapes["workspace"] if is_training else 0, dtype=wide_type(x.dtype))


def _compute(results: Sequence[Tensor], cell: str, is_training: bool, *tensors: Any) -> None:
    names = *RESULTS, "workspace", *RecurrentLayer.inputs
    fill(RecurrentLayer.of(cell), as_arrays(names, (*results, *tensors)))


def _allocate_gradients(
    cell: str, needed: Sequence[bool], workspace: Tensor, *tensors: Any
) -> tuple[Tensor, ...]:
    """Those of the input, h, c, both kinds of weight and the biases; empty where not needed."""
    x, bias_ih, shapes, learns = tensors[3], tensors[8], _shapes(cell, *tensors[3:]), needed[3]
    wanted = zip(
        SOURCES + WEIGHTS,
        (*needed[:3], learns, learns, learns and bias_ih is not None),
        strict=True,
    )
    return tuple(x.new_empty(shapes[name] if is_wanted else 0) for name, is_wanted in wanted)


def _compute_gradients(
    results: Sequence[Tensor], cell: str, needed: Sequence[bool], *tensors: Any
) -> None:
    names = *gradients_of(SOURCES + WEIGHTS), "workspace", *gradients_of(RESULTS)
    arrays = as_arrays(names + RecurrentLayer.inputs, (*results, *tensors))
    fill_gradients(RecurrentLayer.of(cell), arrays)


_backward = TorchOperator(
    "recurrent_layer_backward(str cell, bool[] needed, Tensor workspace, Tensor? d_output, "
    f"Tensor? d_h, Tensor? d_c, {_TENSORS}) -> ({', '.join(['Tensor'] * 6)})",
    _allocate_gradients,
    _compute_gradients,
)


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


recurrent_layer = TorchOperator(
    f"recurrent_layer(str cell, bool is_training, {_TENSORS}) -> ({', '.join(['Tensor'] * 4)})",
    _allocate,
    _compute,
)
# Two settings come before the tensors, and each gradient reads all of those.
_READS = [range(2, 2 + len(RecurrentLayer.inputs))] * (2 + len(RecurrentLayer.inputs))
recurrent_layer.differentiate(_READS, _gradients, _stock_layer, outputs=3)
