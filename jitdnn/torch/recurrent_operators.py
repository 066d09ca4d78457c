"""One recurrent layer as a differentiable PyTorch operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.operators.operator import Shapes
from jitdnn.operators.recurrent import (
    PARAMETERS,
    RESULTS,
    SOURCES,
    RecurrentLayer,
    gradients_of,
    unstacked,
)
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.library import Fill, TorchOperator
from jitdnn.torch.tensors import wide_type

# Sequences are (steps, samples, features) and states (directions, samples, units).
_REQUIRED = *PARAMETERS[:2], "weight_hr"


def _named(names: Sequence[str], tensors: Sequence[Any]) -> dict[str, Any]:
    return {name: each for name, each in zip(names, tensors, strict=True) if each is not None}


def _shapes(cell: str, *tensors: Any) -> Shapes:
    operator = RecurrentLayer.of(cell)
    if len(tensors) != len(operator.inputs):
        raise InvalidArgumentsError(
            f"got the cell {cell!r}, but 'lstm_projected' and projected_lstm_layer go only together"
        )
    given = {name: each.shape for name, each in _named(operator.inputs, tensors).items()}
    return {**given, **operator.shapes(given)}


def _forward(fill: Fill, cell: str, is_training: bool, *tensors: Any) -> Any:
    """The output, the final h and c, and the workspace. What does not apply is empty."""
    x, shapes, operator = tensors[0], _shapes(cell, *tensors), RecurrentLayer.of(cell)
    y, h = x.new_empty(shapes["dst_layer"]), x.new_empty(shapes["dst_iter"])
    c = x.new_empty(shapes["dst_iter_c"] if cell.startswith("lstm") else 0)
    workspace = x.new_empty(shapes["workspace"] if is_training else 0, dtype=wide_type(x.dtype))
    fill(operator, workspace=workspace, **_named(operator.inputs + RESULTS, (*tensors, y, h, c)))
    return y, h, c, workspace


def _backward(fill: Fill, cell: str, needed: Sequence[bool], *tensors: Any) -> Gradients:
    """Those of the input, h, c, and each of the layer's `stacks`; empty where not needed."""
    shapes, operator = _shapes(cell, *tensors[4:]), RecurrentLayer.of(cell)
    named = _named(("workspace", *gradients_of(RESULTS), *operator.inputs), tensors)
    learnt = [needed[3] and (name != "bias" or "bias_ih" in named) for name in operator.stacks]
    found = {
        f"diff_{name}": named["src_layer"].new_empty(shapes[name] if is_wanted else 0)
        for name, is_wanted in zip(SOURCES + operator.stacks, [*needed[:3], *learnt], strict=True)
    }
    fill(operator, **named, **found)
    return tuple(found.values())


def _gradients(
    forward: TorchOperator, backward: TorchOperator, needed: Sequence[bool], *given: Any
) -> Gradients:
    dy, dh, dc, workspace, cell, is_training, *tensors = given
    if not is_training:
        workspace = forward(cell, True, *tensors)[3]
    of_sources, of_parameters = needed[2:5], needed[5:-1]
    dx, dh, dc, *stacked = backward(
        cell, [*of_sources, any(of_parameters)], workspace, dy, dh, dc, *tensors
    )
    pairs = zip(RecurrentLayer.of(cell).parameters, of_parameters, strict=True)
    learnt = [unstacked(stacked, name) if need else None for name, need in pairs]
    return None, None, dx, dh, dc, *learnt, None


def _stock_step(cell: str, x: Tensor, states: list[Tensor], *parameters: Any) -> list[Tensor]:
    if cell == "lstm_projected":  # PyTorch's cell needs h and c to have one size.
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = parameters
        gates = linear(x, weight_ih, bias_ih) + linear(states[0], weight_hh, bias_hh)
        i, f, g, o = gates.chunk(4, dim=1)
        c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
        return [linear(o.sigmoid() * c.tanh(), weight_hr), c]
    step = getattr(torch, f"{cell}_cell")
    return list(step(x, states, *parameters)) if cell == "lstm" else [step(x, *states, *parameters)]


def _stock_layer(cell: str, is_training: bool, x: Tensor, *tensors: Any) -> list[Tensor]:
    """The output and the final states, step by step in PyTorch's own operators."""
    h, c, *parameters, lengths = tensors
    steps, shapes = len(x), _shapes(cell, x, *tensors)
    is_live = torch.arange(steps)[:, None, None] < (steps if lengths is None else lengths[:, None])
    inputs, results = x.where(is_live, 0).unbind(), []
    given = {"dst_iter": h, "dst_iter_c": c} if cell.startswith("lstm") else {"dst_iter": h}
    initial = [x.new_zeros(shapes[name]) if each is None else each for name, each in given.items()]
    for direction in range(shapes["dst_iter"][0]):
        projection = parameters[len(PARAMETERS) + direction :][:1]
        own = *parameters[4 * direction : 4 * direction + 4], *projection
        states = [each[direction] for each in initial]
        outputs = [torch.zeros_like(states[0])] * steps
        for t in sorted(range(steps), reverse=direction == 1):
            after = _stock_step(cell, inputs[t], states, *own)
            states = [new.where(is_live[t], old) for new, old in zip(after, states, strict=True)]
            outputs[t] = states[0].where(is_live[t], 0)
        results.append([torch.stack(outputs), *states])
    sequences, *finals = zip(*results, strict=True)
    return [torch.cat(sequences, dim=2), *map(torch.stack, finals)]


def _define(name: str, layer: RecurrentLayer) -> TorchOperator:
    """The operator for the cells that have this layer's parameters, with its gradient."""
    parameters = (f"Tensor{'' if each in _REQUIRED else '?'} {each}" for each in layer.parameters)
    tensors = f"Tensor input, Tensor? h, Tensor? c, {', '.join(parameters)}, Tensor? lengths"
    forward = TorchOperator(
        f"{name}(str cell, bool is_training, {tensors}) -> (Tensor, Tensor, Tensor, Tensor)",
        _forward,
    )
    results = ", ".join(["Tensor"] * len(SOURCES + layer.stacks))
    backward = TorchOperator(
        f"{name}_backward(str cell, bool[] needed, Tensor workspace, Tensor? d_output, "
        f"Tensor? d_h, Tensor? d_c, {tensors}) -> ({results})",
        _backward,
    )
    # Two settings come before the tensors, and each gradient reads all of those.
    reads = [range(2, 2 + len(layer.inputs))] * (2 + len(layer.inputs))
    forward.differentiate(reads, partial(_gradients, forward, backward), _stock_layer, outputs=3)
    return forward


recurrent_layer = _define("recurrent_layer", RecurrentLayer("lstm"))
# A schema cannot gain a result, so the projection's gradient needs an operator of its own.
projected_lstm_layer = _define("projected_lstm_layer", RecurrentLayer("lstm_projected"))
