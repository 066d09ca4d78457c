"""An `rnn` problem in PyTorch, whose parameters are converted outside the timed call."""

import functools
from typing import Any

import numpy as np

from jitdnn import prop_kind
from jitdnn.cli.errors import PeerError
from jitdnn.cli.problems.problem import Call
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference.rnn import RESULTS, Setup

# Its GRU has the reset gate first. Swapping two gates is its own inverse.
GRU_GATES = [1, 0, 2]


def torch_call(torch: Any, setup: Setup, prop: prop_kind, arrays: Arrays) -> Call:
    function = getattr(torch, _function_name(setup, arrays))
    training = prop is not prop_kind.forward_inference
    is_lstm, is_gru = setup.cell == "vanilla_lstm", setup.cell == "lbr_gru"

    def tensor(array: Array) -> Any:
        """States have one axis for layers and directions."""
        merged = torch.from_numpy(array).flatten(0, 1 if array.ndim == 4 else 0)
        return merged.requires_grad_(training)

    def logical(name: str, values: Any) -> Array:
        return np.reshape(values.detach().numpy(), arrays[name].shape)

    sources = {name: tensor(array) for name, array in arrays.items() if name.startswith("src")}
    x, *states = sources.values()
    parameters = [tensor(each) for each in _parameters(arrays, is_gru)]
    layers, directions = arrays["bias"].shape[:2]
    options = True, layers, 0.0, training, directions == 2, False  # Biases, dropout, batch_first.
    run = functools.partial(function, x, states if is_lstm else states[0], parameters, *options)

    def results(made: tuple[Any, ...]) -> Arrays:
        return {name: logical(name, each) for name, each in zip(RESULTS, made, strict=False)}

    if prop is not prop_kind.backward:
        return lambda: functools.partial(results, run())

    def gradients(made: tuple[Any, ...]) -> Arrays:
        by_source = zip(sources, made, strict=False)
        found = {f"diff_{name}": logical(f"diff_{name}", each) for name, each in by_source}
        return found | _gradients([each.numpy() for each in made[len(sources) :]], arrays, is_gru)

    outputs, inputs = run(), [*sources.values(), *parameters]
    diffs = [tensor(arrays[f"diff_{name}"]).detach() for name in RESULTS[: len(outputs)]]
    backward = functools.partial(torch.autograd.grad, outputs, inputs, diffs, retain_graph=True)
    return lambda: functools.partial(gradients, backward())


def _function_name(setup: Setup, arrays: Arrays) -> str:
    layers, directions, state_units, _, units = arrays["weights_iter"].shape
    if setup.cell == "vanilla_gru":
        raise PeerError("its GRU is LBR_GRU")
    if setup.cell == "vanilla_rnn" and setup.activation == "logistic":
        raise PeerError("it has no logistic RNN")
    if setup.direction in ("right2left", "sum"):
        raise PeerError("its directions are left2right and concat")
    if layers > 1 and directions > 1:
        raise PeerError("it joins the directions after every layer, not only the last")
    if state_units != units or not arrays["src_layer"].size:
        raise PeerError("it needs sic to equal dhc, and a step and a sample at least")
    return {"vanilla_lstm": "lstm", "lbr_gru": "gru"}.get(setup.cell, f"rnn_{setup.activation}")


def _parameters(arrays: Arrays, is_gru: bool) -> list[Array]:
    """weight_ih, weight_hh, bias_ih and bias_hh of each layer and direction in turn."""
    gates: Any = GRU_GATES if is_gru else slice(None)
    parameters = []
    for place in np.ndindex(arrays["bias"].shape[:2]):
        for name in "weights_layer", "weights_iter":
            weights = arrays[name][place][:, gates]
            parameters.append(weights.reshape(len(weights), -1).T.copy())
        bias = arrays["bias"][place]
        second = np.zeros_like(bias[gates])
        if is_gru:
            second[2] = bias[3]
        parameters += bias[gates].flatten(), second.flatten()
    return parameters


def _gradients(by_parameter: list[Array], arrays: Arrays, is_gru: bool) -> Arrays:
    """The gradients of `_parameters`, as DNNL holds them."""
    gates: Any = GRU_GATES if is_gru else slice(None)
    layers, directions, _, units = arrays["bias"].shape
    w, u, bias, second = (np.stack(by_parameter[i::4]) for i in range(4))
    w, u = (each.reshape(layers, directions, -1, units, each.shape[-1]) for each in (w, u))
    bias, second = (each.reshape(layers, directions, -1, units) for each in (bias, second))
    bias_rows = [bias[:, :, gates], second[:, :, 2:]] if is_gru else [bias]
    return {
        "diff_weights_layer": np.moveaxis(w[:, :, gates], -1, 2),
        "diff_weights_iter": np.moveaxis(u[:, :, gates], -1, 2),
        "diff_bias": np.concatenate(bias_rows, axis=2),
    }
