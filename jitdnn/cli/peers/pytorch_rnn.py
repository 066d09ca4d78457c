"""An `rnn` problem in PyTorch, whose parameters are converted outside the timed call."""

import functools
from typing import Any

import numpy as np
import torch

from jitdnn import prop_kind
from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.array_libraries import Work
from jitdnn.cli.problems.tensor import Array, Arrays

# PyTorch's GRU has the reset gate first. Swapping the two gates converts in either direction.
GRU_GATES = [1, 0, 2]


def rnn_work(problem: Rnn, arrays: Arrays) -> Work:
    function = getattr(torch, _function_name(problem, arrays))
    training = problem.prop is not prop_kind.forward_inference
    is_gru = problem.kind == "lbr_gru"

    def tensor(array: Array) -> torch.Tensor:
        """PyTorch's states have one axis for layers and directions."""
        return torch.from_numpy(array).flatten(0, 1 if array.ndim == 4 else 0)

    sources = [tensor(array) for name, array in arrays.items() if name.startswith("src")]
    parameters = [tensor(array) for array in _parameters(arrays, is_gru)]
    leaves = [leaf.requires_grad_(training) for leaf in sources + parameters]
    states = sources[1:] if problem.kind == "lstm" else sources[1]
    layers, directions = arrays["bias"].shape[:2]
    options = True, layers, 0.0, training, directions == 2, False  # Biases, dropout, batch_first.
    forward = functools.partial(function, sources[0], states, parameters, *options)
    if not problem.is_backward:
        return Work(forward, lambda results: [result.detach() for result in results])

    def read(gradients: Any) -> list[Any]:
        by_parameter = [gradient.numpy() for gradient in gradients[len(sources) :]]
        return [*gradients[: len(sources)], *_gradients(by_parameter, arrays, is_gru)]

    diff_dsts = [tensor(arrays[name]) for name in problem.inputs if name.startswith("diff_")]
    graph = forward(), leaves, diff_dsts
    return Work(functools.partial(torch.autograd.grad, *graph, retain_graph=True), read)


def _function_name(problem: Rnn, arrays: Arrays) -> str:
    layers, directions, state_units, _, units = arrays["weights_iter"].shape
    activation = problem.settings.activation
    if problem.settings.with_peephole:
        raise PeerError("it has no peepholes")
    if problem.kind == "gru":
        raise PeerError("its GRU is LBR_GRU")
    if problem.kind == "vanilla_rnn" and activation == "logistic":
        raise PeerError("it has no logistic RNN")
    if problem.settings.direction in ("right2left", "sum"):
        raise PeerError("its directions are left2right and concat")
    if layers > 1 and directions > 1:
        raise PeerError("it joins the directions after every layer, not only the last")
    outputs = arrays["weights_projection"].shape[3] if problem.settings.with_projection else units
    if problem.settings.with_projection and outputs >= units:
        raise PeerError("its projections need dic to be below dhc")
    if state_units != outputs or not arrays["src_layer"].size:
        size = "dic" if problem.settings.with_projection else "dhc"
        raise PeerError(f"it needs sic to equal {size}, and a step and a sample at least")
    return {"lstm": "lstm", "lbr_gru": "gru"}.get(problem.kind, f"rnn_{activation}")


def _parameters(arrays: Arrays, is_gru: bool) -> list[Array]:
    """weight_ih, weight_hh, bias_ih, bias_hh and any weight_hr of each layer and direction."""
    gates: Any = GRU_GATES if is_gru else slice(None)
    parameters = []
    for place in np.ndindex(arrays["bias"].shape[:2]):
        for name in "weights_layer", "weights_iter":
            weights = arrays[name][place][:, gates]
            parameters.append(weights.reshape(len(weights), -1).T.copy())
        bias = arrays["bias"][place]
        bias_hh = np.zeros_like(bias[gates])
        if is_gru:
            bias_hh[2] = bias[3]
        parameters += bias[gates].flatten(), bias_hh.flatten()
        if "weights_projection" in arrays:
            parameters.append(arrays["weights_projection"][place].T.copy())
    return parameters


def _gradients(by_parameter: list[Array], arrays: Arrays, is_gru: bool) -> list[Array]:
    """The gradients of the weights and the bias, from those of `_parameters`."""
    gates: Any = GRU_GATES if is_gru else slice(None)
    layers, directions, _, units = arrays["bias"].shape
    count = len(by_parameter) // (layers * directions)
    stacks = [np.stack(by_parameter[first::count]) for first in range(count)]
    projections = [s.reshape(layers, directions, *s.shape[1:]).swapaxes(2, 3) for s in stacks[4:]]
    w_ih, w_hh, b_ih, b_hh = (
        s.reshape(layers, directions, -1, units, *s.shape[2:]) for s in stacks[:4]
    )
    bias = np.concatenate([b_ih[:, :, gates], b_hh[:, :, 2:]], axis=2) if is_gru else b_ih
    return [*(np.moveaxis(w[:, :, gates], -1, 2) for w in (w_ih, w_hh)), *projections, bias]
