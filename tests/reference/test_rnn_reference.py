import numpy as np
import pytest

from jitdnn.reference import rnn
from jitdnn.reference.rnn import Setup
from tests.reference.gradients import finite_differences

GATES = {"vanilla_rnn": 1, "vanilla_lstm": 4, "vanilla_gru": 3, "lbr_gru": 3}


def random_tensors(setup, layers=2, steps=3, batch=3, inputs=2, state_units=2, units=2, outputs=0):
    """The arguments of the forward pass, and gradients for its results."""
    normal, gates = np.random.default_rng(0).standard_normal, GATES[setup.cell]
    stack = layers, 2 if setup.direction in ("concat", "sum") else 1
    tensors = {
        "src_layer": normal((steps, batch, inputs)),
        "src_iter": normal((*stack, batch, state_units)),
        "weights_layer": normal((*stack, inputs, gates, units)),
        "weights_iter": normal((*stack, state_units, gates, units)),
        "bias": normal((*stack, gates + (setup.cell == "lbr_gru"), units)),
    }
    if setup.cell == "vanilla_lstm":
        tensors["src_iter_c"] = normal((*stack, batch, units))
    if outputs:
        tensors["weights_peephole"] = normal((*stack, 3, units))
        tensors["weights_projection"] = normal((*stack, units, outputs))
    results = rnn.forward(setup, **tensors)
    return tensors, {f"diff_{name}": normal(each.shape) for name, each in results.items()}


@pytest.mark.parametrize(
    ("setup", "sizes", "lengths"),
    [
        (Setup("vanilla_rnn", "left2right"), {}, {}),
        (Setup("vanilla_rnn", "sum", "relu", 0.3), {}, {}),
        (Setup("vanilla_rnn", "right2left", "logistic"), {}, {}),
        (Setup("vanilla_lstm", "concat"), {}, {"seq_lengths": [2, 0, 3]}),
        (Setup("vanilla_lstm", "sum"), {"layers": 1, "steps": 1, "state_units": 3}, {}),
        (Setup("vanilla_lstm", "concat"), {"units": 3, "outputs": 2}, {"seq_lengths": [2, 0, 3]}),
        (Setup("vanilla_gru", "concat"), {"layers": 1, "inputs": 3}, {}),
        (Setup("lbr_gru", "right2left"), {}, {"seq_lengths": [1, 3, 1]}),
    ],
)
def test_gradients_match_finite_differences(setup, sizes, lengths):
    tensors, diffs = random_tensors(setup, **sizes)
    gradients = rnn.backward(setup, **tensors, **diffs, **lengths)
    assert set(gradients) == {f"diff_{name}" for name in tensors}
    for name, values in tensors.items():

        def loss(values, name=name):
            results = rnn.forward(setup, **tensors | {name: values}, **lengths)
            return sum((each * diffs[f"diff_{key}"]).sum() for key, each in results.items())

        expected = finite_differences(loss, values, step=1e-6)
        assert gradients[f"diff_{name}"] == pytest.approx(expected, abs=1e-6), name


@pytest.mark.parametrize(
    ("direction", "sums", "final"),
    [("left2right", [1, 3, 0], 3), ("right2left", [3, 2, 0], 3)],
)
def test_a_running_sum_by_hand(direction, sums, final):
    one = np.ones((1, 1, 1, 1, 1))
    results = rnn.forward(
        Setup("vanilla_rnn", direction, "relu"),
        src_layer=[[[1]], [[2]], [[4]]],
        weights_layer=one,
        weights_iter=one,
        seq_lengths=[2],
    )
    assert (results["dst_layer"].ravel().tolist(), results["dst_iter"].item()) == (sums, final)


@pytest.mark.parametrize("cell", GATES)
def test_what_lies_past_a_length_affects_nothing(cell):
    setup = Setup(cell, "concat")
    tensors, diffs = random_tensors(setup)
    given = tensors | diffs | {"seq_lengths": [3, 1, 0]}
    before = rnn.forward(setup, **given) | rnn.backward(setup, **given)
    for name in "src_layer", "diff_dst_layer":
        given[name][1:, 1] = given[name][:, 2] = np.nan
    after = rnn.forward(setup, **given) | rnn.backward(setup, **given)
    assert all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("empty", ["steps", "batch"])
def test_an_empty_problem_hands_its_states_on(empty):
    setup = Setup("vanilla_lstm", "concat")
    tensors, diffs = random_tensors(setup, **{empty: 0})
    gradients = rnn.backward(setup, **tensors, **diffs)
    assert np.array_equal(rnn.forward(setup, **tensors)["dst_iter_c"], tensors["src_iter_c"])
    assert np.array_equal(gradients["diff_src_iter"], diffs["diff_dst_iter"])
    assert not gradients["diff_weights_iter"].any()
