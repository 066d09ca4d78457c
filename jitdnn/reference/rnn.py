"""Stacks of recurrent layers, and their gradients. Tensors go by DNNL's names in lower case."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitdnn.reference import rnn_cells
from jitdnn.reference.rnn_cells import Step, through_weights
from jitdnn.reference.values import Values, widen

Tensors = dict[str, Values]
RESULTS = ("dst_layer", "dst_iter", "dst_iter_c")
ARGUMENTS = ("src_layer", "src_iter", "src_iter_c", "weights_layer", "weights_iter", "bias")
# An LSTM without these is another cell, so no zeros stand in for them.
FURTHER = ("weights_peephole", "weights_projection")


class Setup(NamedTuple):
    cell: Literal["vanilla_rnn", "vanilla_lstm", "vanilla_gru", "lbr_gru"]
    direction: Literal["left2right", "right2left", "concat", "sum"]
    activation: Literal["relu", "tanh", "logistic"] = "tanh"
    alpha: float = 0


class _Stack(NamedTuple):
    """The layers of one direction, on the samples of one length."""

    direction: int
    samples: NDArray[np.intp]
    times: list[int]
    channels: slice
    """The channels of dst_layer that this direction writes."""


def forward(setup: Setup, **tensors: ArrayLike) -> Tensors:
    """Return dst_layer, dst_iter and, for an LSTM, dst_iter_c."""
    given = _with_zeros(setup, tensors)
    dst = {name: np.zeros_like(given[f"diff_{name}"]) for name in RESULTS}
    for stack in _stacks(setup, given):
        d, samples, times, channels = stack
        for layer, steps in enumerate(_run(setup, given, stack)):
            for state, name in ("h", "iter"), ("c", "iter_c"):
                initial = given[f"src_{name}"][layer, d, samples]
                final = getattr(steps[-1][1], state) if steps else initial
                dst[f"dst_{name}"][layer, d, samples] = final
        for t, (_, step) in zip(times, steps, strict=True):
            dst["dst_layer"][t, samples, channels] += step.h
    return _for_cell(setup, dst)


def backward(setup: Setup, **tensors: ArrayLike) -> Tensors:
    """Return the gradient of each of `forward`'s arguments, even of those that were left out."""
    given = _with_zeros(setup, tensors)
    diff = {name: np.zeros_like(given[name]) for name in ARGUMENTS + FURTHER if name in given}
    for stack in _stacks(setup, given):
        d, samples, times, channels = stack
        d_outputs = [given["diff_dst_layer"][t, samples, channels] for t in times]
        for layer, steps in reversed(list(enumerate(_run(setup, given, stack)))):
            w = given["weights_layer"][layer, d].swapaxes(0, 1)
            dh, dc = (given[f"diff_dst_{name}"][layer, d, samples] for name in ("iter", "iter_c"))
            for i, (x, step) in reversed(list(enumerate(steps))):
                d_gates, dh, dc, du, db, further = step.pullback(dh + d_outputs[i], dc)
                d_outputs[i] = through_weights(d_gates, w)
                diff["weights_layer"][layer, d] += (x.T @ d_gates).swapaxes(0, 1)
                diff["weights_iter"][layer, d] += du.swapaxes(0, 1)
                diff["bias"][layer, d] += db
                for name, gradient in further.items():
                    diff[name][layer, d] += gradient
            diff["src_iter"][layer, d, samples], diff["src_iter_c"][layer, d, samples] = dh, dc
        for t, dx in zip(times, d_outputs, strict=True):
            diff["src_layer"][t, samples] += dx
    return _for_cell(setup, {f"diff_{name}": values for name, values in diff.items()})


def _run(setup: Setup, given: Tensors, stack: _Stack) -> Iterator[list[tuple[Values, Step]]]:
    """For each layer from the bottom, its steps with the input of each."""
    cell: Callable[..., Step] = getattr(rnn_cells, setup.cell)
    if setup.cell == "vanilla_rnn":
        cell = functools.partial(cell, activation=setup.activation, alpha=setup.alpha)
    d, samples, times, _ = stack
    inputs = [given["src_layer"][t, samples] for t in times]
    for layer in range(len(given["bias"])):
        w, u = (given[name][layer, d].swapaxes(0, 1) for name in ("weights_layer", "weights_iter"))
        h, c = (given[name][layer, d, samples] for name in ("src_iter", "src_iter_c"))
        further = {name: given[name][layer, d] for name in FURTHER if name in given}
        steps = []
        for x in inputs:
            h, c, _ = step = cell(x @ w, h, c, u, given["bias"][layer, d, :, None], **further)
            steps.append((x, step))
        yield steps
        inputs = [step.h for _, step in steps]


def _stacks(setup: Setup, given: Tensors) -> Iterator[_Stack]:
    """Samples are grouped by length, so that nothing past the end of a sequence is read."""
    _, directions, _, units = given["diff_dst_iter"].shape
    lengths = given["seq_lengths"]
    for d, length in itertools.product(range(directions), np.unique(lengths)):
        times = sorted(range(int(length)), reverse=d == 1 or setup.direction == "right2left")
        first = d * units if setup.direction == "concat" else 0
        yield _Stack(d, np.flatnonzero(lengths == length), times, slice(first, first + units))


def _with_zeros(setup: Setup, tensors: dict[str, Any]) -> Tensors:
    """Every tensor that the two passes read. An absent one is zero, and absent lengths are full."""
    steps, batch, _ = np.shape(tensors["src_layer"])
    layers, directions, state_units, gates, units = np.shape(tensors["weights_iter"])
    bias_rows = gates + 1 if setup.cell == "lbr_gru" else gates
    outputs = np.shape(tensors["weights_projection"])[3] if FURTHER[1] in tensors else units
    channels = 2 * outputs if setup.direction == "concat" else outputs
    states = np.zeros((layers, directions, batch, units))
    defaults = {
        "src_iter": np.zeros((layers, directions, batch, state_units)),
        "bias": np.zeros((layers, directions, bias_rows, units)),
        "diff_dst_layer": np.zeros((steps, batch, channels)),
        "seq_lengths": np.full(batch, steps),
        "diff_dst_iter": np.zeros((layers, directions, batch, outputs)),
        **dict.fromkeys(("src_iter_c", "diff_dst_iter_c"), states),
    }
    read = {*ARGUMENTS, *FURTHER, *defaults}
    return {name: widen(each) for name, each in (defaults | tensors).items() if name in read}


def _for_cell(setup: Setup, tensors: Tensors) -> Tensors:
    """Only an LSTM has a cell state."""
    has_c = setup.cell == "vanilla_lstm"
    return {name: each for name, each in tensors.items() if has_c or not name.endswith("_c")}
