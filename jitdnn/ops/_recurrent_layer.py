"""Both passes of one recurrent layer, as stateless functions that fill the arrays they are given.

Sequences are (steps, samples, features), and states (directions, samples, units) come as a pair of
h and c. `parameters` are the `PARAMETERS` of both directions in turn. None marks what is absent or
not wanted.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine
from jitdnn.core.enums import algorithm, prop_kind
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.ops._arguments import Array, refusal, wide_type
from jitdnn.ops._calls import Call, per_shape
from jitdnn.ops._layouts import describe
from jitdnn.primitives.rnn.layer import PARAMETERS as PARAMETERS
from jitdnn.primitives.rnn.layer import parameter_name, rnn_layer

Arrays = Sequence[Array | None]

CELLS = {
    "lstm": Cell(algorithm.vanilla_lstm),
    "gru": Cell(algorithm.lbr_gru, is_reset_first=True),
    "rnn_tanh": Cell(algorithm.vanilla_rnn, algorithm.eltwise_tanh),
    "rnn_relu": Cell(algorithm.vanilla_rnn, algorithm.eltwise_relu),
}
_PARAMETERS = [parameter_name(name, direction) for direction in (0, 1) for name in PARAMETERS]
_SHARED = "src_layer", "seq_lengths", *_PARAMETERS
# Inputs come before outputs, as a `Call` takes them.
_FORWARD = *_SHARED, "src_iter", "src_iter_c", "workspace", "dst_layer", "dst_iter", "dst_iter_c"
_BACKWARD = (
    *_SHARED,
    "workspace",
    *(f"diff_{side}_{name}" for side in ("dst", "src") for name in ("layer", "iter", "iter_c")),
    *("diff_weights_layer", "diff_weights_iter", "diff_bias"),
)


def forward(
    cell: str,
    x: Array,
    states: Arrays,
    parameters: Arrays,
    lengths: Array | None,
    y: Array,
    finals: Arrays,
    workspace: Array | None,
) -> None:
    """Fills `y`, `finals` and, for training, a wide, C-ordered workspace of `workspace_shape`."""
    prop = prop_kind.forward_inference if workspace is None else prop_kind.forward_training
    _run(prop, cell, (x, lengths, *parameters, *states, workspace, y, *finals))


def backward(
    cell: str,
    x: Array,
    parameters: Arrays,
    lengths: Array | None,
    workspace: Array,
    dy: Array | None,
    d_finals: Arrays,
    dx: Array | None,
    d_states: Arrays,
    stacked: Arrays,
) -> None:
    """Fills `dx`, `d_states` and the parameters' gradients, which have `stacked_shapes`."""
    gradients = dy, *d_finals, dx, *d_states, *stacked
    _run(prop_kind.backward, cell, (x, lengths, *parameters, workspace, *gradients))


def workspace_shape(
    cell: str, steps: int, directions: int, batch: int, units: int
) -> tuple[int, ...]:
    return directions, steps + 2, batch, len(CELLS[cell].equations.slots) * units


def stacked_shapes(directions: int, rows: int, inputs: int, units: int) -> list[tuple[int, ...]]:
    """The gradients of every `weight_ih`, of every `weight_hh`, and of all the biases."""
    return [(directions, rows, inputs), (directions, rows, units), (2, directions, rows)]


def unstacked(stacked: Sequence[Any], number: int) -> Any:
    """The part of the stacked gradients that belongs to `parameters[number]`."""
    direction, kind = divmod(number, len(PARAMETERS))
    return stacked[kind][direction] if kind < 2 else stacked[2][kind - 2, direction]


def _run(prop: prop_kind, cell: str, arrays: Arrays) -> None:
    _plan(prop, cell, *arrays).run(*[each for each in arrays if each is not None])


@per_shape
def _plan(prop: prop_kind, cell: str, *arrays: Array | None) -> Call:
    named = zip(_BACKWARD if prop is prop_kind.backward else _FORWARD, arrays, strict=True)
    tensors = {name: describe(array) for name, array in named if array is not None}
    _check(cell, tensors)
    desc = rnn_layer.desc(prop, CELLS[cell], tuple(tensors.items()))
    return Call(rnn_layer, rnn_layer.primitive_desc(desc, Engine()))


def _check(cell: str, tensors: Mapping[str, MemoryDesc]) -> None:
    """A last guard for the kernel. Only a direct call to a `torch.ops` operator can fail it."""
    x, recurrent = tensors["src_layer"], tensors[_PARAMETERS[1]]
    if cell not in CELLS or x.ndims != 3 or recurrent.ndims != 2 or 0 in recurrent.dims:
        raise refusal(
            "recurrent_layer", f"no {cell!r} has input {x.dims} and weight_hh {recurrent.dims}"
        )
    (steps, batch, inputs), units = x.dims, recurrent.dims[1]
    directions, rows = 1 + (_PARAMETERS[5] in tensors), CELLS[cell].equations.gates * units
    own = [(rows, inputs), (rows, units), (rows,), (rows,)]
    shapes: dict[str, tuple[int, ...]] = {
        "src_layer": x.dims,
        "dst_layer": (steps, batch, directions * units),
        "seq_lengths": (batch,),
        "workspace": workspace_shape(cell, steps, directions, batch, units),
    }
    stacked = stacked_shapes(directions, rows, inputs, units)
    shapes |= zip(("weights_layer", "weights_iter", "bias"), stacked, strict=True)
    for state in ("iter", "iter_c")[: 1 + (cell == "lstm")]:
        shapes[f"src_{state}"] = shapes[f"dst_{state}"] = directions, batch, units
    for number, name in enumerate(_PARAMETERS[: 4 * directions]):
        if number % 4 < 2 or _PARAMETERS[2] in tensors:
            shapes[name] = own[number % 4]
            if name not in tensors:
                raise refusal("recurrent_layer", f"a {PARAMETERS[number % 4]} is None")
    stored = recurrent.data_type.numpy_dtype
    types = {"seq_lengths": np.dtype(np.int32), "workspace": wide_type(stored)}
    for name, desc in tensors.items():
        shape = shapes.get(name.removeprefix("diff_"))
        dtype = types.get(name, stored)
        if name.endswith(("src_layer", "dst_layer")) and desc.data_type.numpy_dtype != stored:
            dtype = wide_type(stored)
        is_scattered = name == "workspace" and desc != MemoryDesc(desc.dims, dtype)
        if desc.dims != shape or desc.data_type.numpy_dtype != dtype or is_scattered:
            raise refusal(
                "recurrent_layer", f"{name} is {desc}, but the rest implies {shape} of {dtype}"
            )
