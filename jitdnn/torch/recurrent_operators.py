"""One recurrent layer as a differentiable PyTorch operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitdnn.ops import _recurrent_layer as kernels
from jitdnn.torch.library import Gradients, Operator, is_traced, stock_gradients
from jitdnn.torch.tensors import accepts, as_array, as_arrays, wide_type

# Sequences are (steps, samples, features) and states (directions, samples, units).
_PARAMETERS = ", ".join(
    f"Tensor{'?' * bool(suffix or name.startswith('bias'))} {name}{suffix}"
    for suffix in ("", "_reverse")
    for name in kernels.PARAMETERS
)
_TENSORS = f"Tensor input, Tensor? h, Tensor? c, {_PARAMETERS}, Tensor? lengths"


def _allocate(cell: str, is_training: bool, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """The output, the final h and c, and the workspace. What does not apply is empty."""
    (steps, batch, _), (directions, units) = x.shape, _directions_and_units(tensors[2:])
    state = directions, batch, units
    records = kernels.workspace_shape(cell, steps, *state) if is_training else (0,)
    shapes = (steps, batch, directions * units), state, state if cell == "lstm" else (0,)
    return *[x.new_empty(shape) for shape in shapes], x.new_empty(records, dtype=wide_type(x.dtype))


def _compute(results: Sequence[Tensor], cell: str, is_training: bool, *tensors: Any) -> None:
    x, h, c, *parameters, lengths = as_arrays(tensors)
    y, *finals, workspace = map(_written, results)
    kernels.forward(cell, x, (h, c), parameters, lengths, y, finals, workspace)


def _allocate_gradients(
    cell: str, needed: Sequence[bool], workspace: Tensor, *tensors: Any
) -> tuple[Tensor, ...]:
    """Those of the input, h, c, both kinds of weight and the biases; empty where not needed."""
    x, parameters = tensors[3], tensors[6:]
    (directions, units), (rows, inputs) = _directions_and_units(parameters), parameters[0].shape
    state = directions, x.shape[1], units
    shapes = x.shape, state, state, *kernels.stacked_shapes(directions, rows, inputs, units)
    learns = needed[3]
    wanted = *needed[:3], learns, learns, learns and parameters[2] is not None
    return tuple(x.new_empty(s if w else (0,)) for s, w in zip(shapes, wanted, strict=True))


def _compute_gradients(
    results: Sequence[Tensor], cell: str, needed: Sequence[bool], *tensors: Any
) -> None:
    workspace, dy, dh, dc, x, _, _, *parameters, lengths = as_arrays(tensors)
    dx, dh0, dc0, *stacked = map(_written, results)
    kernels.backward(cell, x, parameters, lengths, workspace, dy, (dh, dc), dx, (dh0, dc0), stacked)


def _directions_and_units(parameters: Sequence[Any]) -> tuple[int, int]:
    return 1 if parameters[4] is None else 2, parameters[1].shape[1]


def _written(result: Tensor) -> Any:
    return as_array(result) if result.numel() else None


_backward = Operator(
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
    for number, need in enumerate(needed[3:-1]):
        found.append(kernels.unstacked(stacked, number) if need else None)
    return None, None, *(d if need else None for d, need in zip(found, needed, strict=False)), None


def _stock_layer(cell: str, x: Tensor, *tensors: Any) -> list[Tensor]:
    """The output and the final states, step by step in PyTorch's own cells."""
    h, c, *parameters, lengths = tensors
    (steps, batch, _), (directions, units) = x.shape, _directions_and_units(parameters)
    step, is_lstm = getattr(torch, f"{cell}_cell"), cell == "lstm"
    is_live = torch.arange(steps)[:, None, None] < (steps if lengths is None else lengths[:, None])
    inputs, zeros = x.where(is_live, 0).unbind(), x.new_zeros(batch, units)
    results = []
    for direction in range(directions):
        own, outputs = parameters[4 * direction : 4 * direction + 4], [zeros] * steps
        states = [zeros if each is None else each[direction] for each in (h, c)[: 1 + is_lstm]]
        for t in sorted(range(steps), reverse=direction == 1):
            after = step(inputs[t], states, *own) if is_lstm else [step(inputs[t], *states, *own)]
            states = [new.where(is_live[t], old) for new, old in zip(after, states, strict=True)]
            outputs[t] = states[0].where(is_live[t], 0)
        results.append([torch.stack(outputs), *states])
    sequences, *finals = zip(*results, strict=True)
    return [torch.cat(sequences, dim=2), *map(torch.stack, finals)]


recurrent_layer = Operator(
    f"recurrent_layer(str cell, bool is_training, {_TENSORS}) -> ({', '.join(['Tensor'] * 4)})",
    _allocate,
    _compute,
)
# Unlike the other operators, it has a gradient in several of its results.
recurrent_layer.set_autograd(_save, _pull_back)
