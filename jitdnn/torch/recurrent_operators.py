"""One recurrent layer as a differentiable PyTorch operator."""

from collections.abc import Sequence
from functools import partial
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
from jitdnn.torch.library import (
    Gradients,
    TorchOperator,
    fill,
    fill_gradients,
    is_traced,
    stock_gradients,
)
from jitdnn.torch.tensors import accepts, as_arrays, wide_type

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


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.cell, ctx.has_workspace, *tensors = inputs
    ctx.mark_non_differentiable(*output[3 if ctx.cell == "lstm" else 2 :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[3], *tensors)


def _pull_back(ctx: Any, *gradients: Tensor | None) -> Gradients:
    (workspace, *tensors), needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
    incoming = *gradients[:2], gradients[2] if ctx.cell == "lstm" else None
    given = [each for each in incoming if each is not None]
    if not given:
        return (None,) * len(ctx.needs_input_grad)
    is_ours = ctx.has_workspace and (accepts(*given) or is_traced(given[0]))
    if torch.is_grad_enabled() or not is_ours:
        stock = partial(_stock_layer, ctx.cell)
        return None, None, *stock_gradients(stock, needed, incoming, tensors)
    wanted = [*needed[:3], any(needed[3:])]
    dx, dh, dc, *stacked = _backward(ctx.cell, wanted, workspace, *incoming, *tensors)
    found = [dx, dh, dc]
    for name, need in zip(PARAMETERS, needed[3:-1], strict=True):
        found.append(unstacked(stacked, name) if need else None)
    return None, None, *(d if need else None for d, need in zip(found, needed, strict=False)), None


def _stock_layer(cell: str, x: Tensor, *tensors: Any) -> list[Tensor]:
    """The output and the final states, step by step in PyTorch's own cells."""
    h, c, *parameters, lengths = tensors
    (steps, batch, _), (directions, _, units) = x.shape, _shapes(cell, x, *tensors)["dst_iter"]
    step, is_lstm = getattr(torch, f"{cell}_cell"), cell == "lstm"
    is_live = torch.arange(steps)[:, None, None] < (steps if lengths is None else lengths[:, None])
    inputs, zeros = x.where(is_live, 0).unbind(), x.new_zeros(batch, units)
    results = []
    for direction in range(directions):
        own, outputs = parameters[4 * direction : 4 * direction + 4], [zeros] * steps
        states = [
            zeros if each is None else each[direction] for each in ((h, c) if is_lstm else (h,))
        ]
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
# Unlike the other operators, it has a gradient in several of its results.
recurrent_layer.set_autograd(_save, _pull_back)
