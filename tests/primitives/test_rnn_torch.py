"""Every cell against PyTorch in f64, with no use of jitdnn's own reference."""

import functools

import numpy as np
import pytest

import jitdnn
from jitdnn import algorithm, memory, prop_kind, rnn_direction, rnn_flags
from jitdnn.reference.compare import TOLERANCE, relative_error
from tests.sweeps import pairwise

torch = pytest.importorskip("torch")

STEPS, BATCH, UNITS = 5, 4, 9
GATES = {"vanilla_rnn": 1, "lstm": 4, "gru": 3, "lbr_gru": 3}


def random_tensors(cell, layers, directions, inputs):
    stack, gates = (layers, directions), GATES[cell]
    shapes = {
        "src_layer": (STEPS, BATCH, inputs),
        "src_iter": (*stack, BATCH, UNITS),
        "weights_layer": (*stack, inputs, gates, UNITS),
        "weights_iter": (*stack, UNITS, gates, UNITS),
        "bias": (*stack, gates + (cell == "lbr_gru"), UNITS),
    }
    if cell == "lstm":
        shapes["src_iter_c"] = shapes["src_iter"]
    rng = np.random.default_rng(0)
    return {
        name: torch.tensor(rng.normal(0, 0.4, shape), requires_grad=True)
        for name, shape in shapes.items()
    }


def execute(op, prop, arrays, more, **options):
    descs = {f"{name}_desc": memory.desc(each.shape, "f64") for name, each in arrays.items()}
    pd = op.primitive_desc(op.desc(prop, **descs, **options), jitdnn.engine())
    more.setdefault(jitdnn.WORKSPACE, memory(pd.workspace_desc(), jitdnn.engine()))
    op(pd)({getattr(jitdnn, name.upper()): each for name, each in arrays.items()} | more)


def assert_agrees(cell, tensors, results, activation=None, lengths=None):
    """`results` came from `tensors` in PyTorch, which so knows the gradients."""
    rng = np.random.default_rng(1)
    diffs = {f"diff_{name}": rng.normal(size=each.shape) for name, each in results.items()}
    gradients = torch.autograd.grad(
        list(results.values()), list(tensors.values()), list(map(torch.tensor, diffs.values()))
    )
    gradients = {f"diff_{name}": each for name, each in zip(tensors, gradients, strict=True)}

    is_bidirectional = tensors["bias"].shape[1] == 2
    direction = "bidirectional_concat" if is_bidirectional else "unidirectional_left2right"
    options, more = {"direction": rnn_direction[direction]}, {}
    if activation:
        options["activation"] = algorithm[f"eltwise_{activation}"]
    if lengths:
        options["flags"] = rnn_flags.use_seq_lengths
        more[jitdnn.SEQ_LENGTHS] = np.array(lengths, np.int32)

    arrays = {name: each.detach().numpy() for name, each in tensors.items()}
    arrays |= {name: np.zeros(each.shape) for name, each in results.items()}
    execute(getattr(jitdnn, f"{cell}_forward"), prop_kind.forward_training, arrays, more, **options)
    arrays |= diffs | {name: np.zeros(each.shape) for name, each in gradients.items()}
    execute(getattr(jitdnn, f"{cell}_backward"), prop_kind.backward, arrays, more, **options)
    for name, expected in (results | gradients).items():
        assert relative_error(arrays[name], expected.detach().numpy()) <= TOLERANCE["f64"], name


def module_parameters(cell, tensors):
    """PyTorch's GRU has the reset gate first, and every cell of its has two biases."""
    gates = [1, 0, 2] if cell == "lbr_gru" else list(range(GATES[cell]))
    parameters = {}
    for layer, d in np.ndindex(tensors["bias"].shape[:2]):
        w, u, bias = (tensors[name][layer, d] for name in ("weights_layer", "weights_iter", "bias"))
        second = torch.zeros_like(bias[gates])
        if cell == "lbr_gru":
            second[2] = bias[3]
        suffix = f"l{layer}{'_reverse' * d}"
        parameters |= {
            f"weight_ih_{suffix}": w[:, gates].flatten(1).T,
            f"weight_hh_{suffix}": u[:, gates].flatten(1).T,
            f"bias_ih_{suffix}": bias[gates].flatten(),
            f"bias_hh_{suffix}": second.flatten(),
        }
    return parameters


@pairwise
@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 4]], ids=["full", "packed"])
# PyTorch joins the directions after every layer, so only one layer may have two.
@pytest.mark.parametrize(("layers", "directions", "inputs"), [(2, 1, UNITS), (1, 2, 3)])
@pytest.mark.parametrize(
    ("cell", "activation"),
    [("lstm", None), ("lbr_gru", None), ("vanilla_rnn", "tanh"), ("vanilla_rnn", "relu")],
)
def test_pytorchs_modules(cell, activation, layers, directions, inputs, lengths):
    plain = functools.partial(torch.nn.RNN, nonlinearity=activation)
    make = {"lstm": torch.nn.LSTM, "lbr_gru": torch.nn.GRU, "vanilla_rnn": plain}[cell]
    module = make(inputs, UNITS, layers, bidirectional=directions == 2, dtype=torch.float64)
    tensors = random_tensors(cell, layers, directions, inputs)

    x, state = tensors["src_layer"], tensors["src_iter"].flatten(0, 1)
    if cell == "lstm":
        state = state, tensors["src_iter_c"].flatten(0, 1)
    if lengths:
        x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, state = torch.func.functional_call(module, module_parameters(cell, tensors), (x, state))
    if lengths:
        y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=STEPS)

    states = (
        {"dst_iter": state[0], "dst_iter_c": state[1]} if cell == "lstm" else {"dst_iter": state}
    )
    results = {name: each.unflatten(0, (layers, directions)) for name, each in states.items()}
    assert_agrees(cell, tensors, {"dst_layer": y, **results}, activation, lengths)


def gru_step(x, h, w, u, b):
    update, reset = (torch.sigmoid(x @ w[:, g] + h @ u[:, g] + b[g]) for g in (0, 1))
    candidate = torch.tanh(x @ w[:, 2] + (reset * h) @ u[:, 2] + b[2])
    return update * h + (1 - update) * candidate


def logistic_step(x, h, w, u, b):
    return torch.sigmoid(x @ w[:, 0] + h @ u[:, 0] + b[0])


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    ("cell", "activation", "step"),
    [("gru", None, gru_step), ("vanilla_rnn", "logistic", logistic_step)],
)
def test_equations_under_autograd(cell, activation, step, directions):
    tensors = random_tensors(cell, 1, directions, 3)
    sequences, finals = [], []
    for d in range(directions):
        h, *parameters = (each[0, d] for name, each in tensors.items() if name != "src_layer")
        outputs = [None] * STEPS
        for t in sorted(range(STEPS), reverse=d == 1):
            outputs[t] = h = step(tensors["src_layer"][t], h, *parameters)
        sequences.append(torch.stack(outputs))
        finals.append(h)
    results = {"dst_layer": torch.cat(sequences, dim=2), "dst_iter": torch.stack(finals)[None]}
    assert_agrees(cell, tensors, results, activation)
