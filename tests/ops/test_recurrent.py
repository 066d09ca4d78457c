"""`lstm`, `gru` and `rnn` against the reference, layer by layer. Tests share sizes, and kernels."""

import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.reference import rnn as reference
from tests.targets import every_target

STEPS, BATCH, UNITS = 4, 3, 5
# Every layer of a bidirectional stack then has the same kernel.
INPUTS = 2 * UNITS
LENGTHS = [2, 4, 0]
CELLS = {ops.lstm: "vanilla_lstm", ops.gru: "lbr_gru", ops.rnn: "vanilla_rnn"}
# Where the reference has each of PyTorch's gates.
GATES = {ops.lstm: [0, 1, 2, 3], ops.gru: [1, 0, 2], ops.rnn: [0]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_weights(rng, op, layers=2, directions=2, inputs=INPUTS, units=UNITS, bias=True):
    rows, weights = len(GATES[op]) * units, {}
    for layer, direction in np.ndindex(layers, directions):
        shapes = {"weight_ih": (rows, directions * units if layer else inputs)}
        shapes["weight_hh"] = rows, units
        if bias:
            shapes |= {"bias_ih": rows, "bias_hh": rows}
        for name, shape in shapes.items():
            weights[f"{name}_l{layer}{'_reverse' * direction}"] = rng.normal(0, 0.4, shape)
    return weights


def make_problem(rng, op, steps=STEPS, batch=BATCH):
    h, c = rng.normal(size=(2, 4, batch, UNITS))
    x = rng.normal(size=(steps, batch, INPUTS))
    return x, make_weights(rng, op), (h, c) if op is ops.lstm else h


def leaves(nest):
    if isinstance(nest, tuple | list | dict):
        parts = nest.values() if isinstance(nest, dict) else nest
        return [leaf for part in parts for leaf in leaves(part)]
    return [] if nest is None else [nest]


def mapped(function, nest):
    if isinstance(nest, dict):
        return {name: function(each) for name, each in nest.items()}
    return tuple(mapped(function, n) for n in nest) if isinstance(nest, tuple) else function(nest)


def assert_close(found, expected, tolerance=1e-11):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 0, tolerance, equal_nan=False)
        assert a.shape == b.shape


def expected(op, x, weights, hx=None, lengths=None, activation="tanh"):
    suffixes = ["", "_reverse"][: 1 + ("weight_ih_l0_reverse" in weights)]
    setup = reference.Setup(CELLS[op], "concat" if suffixes[1:] else "left2right", activation)
    units, gates, finals = weights["weight_hh_l0"].shape[1], GATES[op], []

    def by_gate(name, layer):
        absent = np.zeros(len(gates) * units)
        both = np.stack([weights.get(f"{name}_l{layer}{s}", absent) for s in suffixes])
        return both.reshape(1, len(both), len(gates), units, *both.shape[2:])[:, :, gates]

    for layer in range(sum("weight_ih" in name for name in weights) // len(suffixes)):
        w, u = (np.moveaxis(by_gate(name, layer), -1, 2) for name in ("weight_ih", "weight_hh"))
        first, second = by_gate("bias_ih", layer), by_gate("bias_hh", layer)
        bias = first + second
        if op is ops.gru:
            bias = np.concatenate([bias[:, :, :2], first[:, :, 2:], second[:, :, 2:]], axis=2)
        more = {} if lengths is None else {"seq_lengths": lengths}
        for name, state in zip(("src_iter", "src_iter_c"), leaves(hx), strict=False):
            more[name] = state.reshape(-1, 1, len(suffixes), *state.shape[1:])[layer]
        x, *states = reference.forward(
            setup, src_layer=x, weights_layer=w, weights_iter=u, bias=bias, **more
        ).values()
        finals.append([state[0] for state in states])
    return x, [np.concatenate(each) for each in zip(*finals, strict=True)]


def check(rng, op, arguments, expect, **options):
    """Values against `expect`, and each gradient against its slope in a random direction."""
    result, pullback = ops.vjp(op, *arguments, **options)
    assert_close(result, expect(*arguments))
    incoming = mapped(lambda each: rng.normal(size=each.shape), result)
    for array, gradient in zip(leaves(arguments), leaves(pullback(incoming)), strict=True):
        direction, before, losses = rng.normal(size=array.shape), array.copy(), []
        for step in 1e-6, -1e-6:
            array[...] = before + step * direction
            losses.append(sum(map(np.vdot, leaves(expect(*arguments)), leaves(incoming))))
        array[...] = before
        slope = (losses[0] - losses[1]) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, abs=1e-6)


@pytest.mark.parametrize("op", [ops.lstm, ops.gru])
def test_a_bidirectional_stack_of_unequal_lengths(rng, op):
    arguments = make_problem(rng, op)
    check(rng, op, arguments, lambda *a: expected(op, *a, LENGTHS), lengths=LENGTHS)


def test_projections_agree_with_pytorch_at_once_and_under_jit(rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.LSTM(6, UNITS, 2, bidirectional=True, proj_size=3).double()
    weights = {name: each.numpy() for name, each in module.state_dict().items()}
    x, h, c = (rng.normal(size=(STEPS, BATCH, size)) for size in (6, 3, UNITS))

    def expect(x, weights, hx):
        with torch.no_grad():  # The module shares its memory with `weights`.
            return mapped(torch.Tensor.numpy, module(torch.tensor(x), mapped(torch.tensor, hx)))

    check(rng, ops.lstm, (x, weights, (h, c)), expect)
    y, pullback = ops.vjp(ops.lstm, x, weights)
    traced = jitdnn.jit(jitdnn.grad(lambda weights: ops.lstm(x, weights)[0].sum()))(weights)
    assert_close(traced, pullback((np.ones_like(y[0]), None))[1])
    with pytest.raises(jitdnn.InvalidArgumentsError, match=r"batch, projected\) = \(4, 3, 3\)"):
        ops.lstm(x, weights, (c, c))
    with pytest.raises(jitdnn.InvalidArgumentsError, match="weights has 'weight_hr_l0', but its"):
        ops.gru(x, weights)


def test_a_plain_rnn_with_batch_first_and_no_bias(rng):
    def expect(x, weights):
        y, h = expected(ops.rnn, x.swapaxes(0, 1), weights, activation="relu")
        return y.swapaxes(0, 1), h

    x, weights = (
        rng.normal(size=(BATCH, STEPS, INPUTS)),
        make_weights(rng, ops.rnn, 1, 1, bias=False),
    )
    check(rng, ops.rnn, (x, weights), expect, batch_first=True, nonlinearity="relu")


def test_no_batch_axis(rng):
    def expect(x, weights, h):
        y, [h] = expected(ops.rnn, x[:, None], weights, h[:, None])
        return y[:, 0], h[:, 0]

    x, h = rng.normal(size=(STEPS, INPUTS)), rng.normal(size=(1, UNITS))
    check(rng, ops.rnn, (x, make_weights(rng, ops.rnn, 1, 1), h), expect)


def test_a_stack_with_another_input_size_is_its_layers_chained(rng):
    weights = mapped(np.float32, make_weights(rng, ops.lstm, 2, 1, inputs=5, units=10))
    x = rng.normal(size=(3, 1, 5)).astype(np.float32)
    y, (h, c) = result = ops.lstm(x, weights)
    assert y.dtype == h.dtype == c.dtype == np.float32
    assert_close(result, expected(ops.lstm, x, weights), 1e-5)
    for layer in 0, 1:
        x, _ = ops.lstm(x, {n[:-1] + "0": w for n, w in weights.items() if n[-1] == str(layer)})
    assert np.array_equal(x, y)


def training_step(x, weights, hx, lengths, dy):
    result, pullback = ops.vjp(ops.lstm, x, weights, hx, lengths)
    return result, pullback((dy, None))


def test_nan_past_a_length_and_in_fresh_buffers_affects_nothing(rng, monkeypatch):
    (x, weights, hx), dy = make_problem(rng, ops.lstm), rng.normal(size=(STEPS, BATCH, 2 * UNITS))
    clean = training_step(x, weights, hx, LENGTHS, dy)
    is_past = np.arange(STEPS)[:, None] >= LENGTHS
    x[is_past] = dy[is_past] = np.nan
    empty = np.empty

    def dirty(*arguments):
        array = empty(*arguments)
        array.reshape(-1).view(np.uint8)[:] = 0xFF
        return array

    monkeypatch.setattr(np, "empty", dirty)
    (y, _), (dx, *_, d_lengths) = found = training_step(x, weights, hx, LENGTHS, dy)
    monkeypatch.undo()
    assert_close(found, clean, 0)
    assert not y[is_past].any()
    assert not dx[is_past].any()
    assert d_lengths is None


@every_target
def test_new_lengths_and_batch_sizes_compile_nothing(rng, kernels):
    def step(steps, batch):
        dy = rng.normal(size=(steps, batch, 2 * UNITS))
        training_step(*make_problem(rng, ops.lstm, steps, batch), [steps] * batch, dy)

    for steps in 4, 40:
        step(steps, BATCH)
    before = len(kernels)
    for steps in range(41, 45):
        step(steps, BATCH)
    assert len(kernels) == before


def test_gradients_that_vanish_are_zero_and_not_subnormal(rng):
    weights = mapped(np.float32, make_weights(rng, ops.lstm, 1, 1, inputs=5, units=10))
    weights["bias_ih_l0"][10:20] = -3  # The forget gate is nearly shut.
    (_, (h, _)), pullback = ops.vjp(ops.lstm, np.ones((500, 5), np.float32), weights, wrt=(0,))
    dx, d_weights = pullback((None, (np.ones_like(h), None)))
    assert d_weights is None
    assert dx[-1].all()
    assert not dx[0].any()
    assert np.abs(dx[dx != 0]).min() >= np.finfo(np.float32).tiny


def test_views_lists_and_changed_weights(rng):
    weights = make_weights(rng, ops.gru, 1, 1)
    weights["weight_ih_l0"] = np.asfortranarray(weights["weight_ih_l0"])[::-1]
    weights["bias_hh_l0"] = np.broadcast_to(0.5, 3 * UNITS)
    x = np.broadcast_to(rng.normal(size=(STEPS, 1, INPUTS)), (STEPS, BATCH, INPUTS))[::-1]
    for _ in range(2):
        listed = weights | {"bias_ih_l0": weights["bias_ih_l0"].tolist()}
        assert_close(ops.gru(x, listed), expected(ops.gru, x, weights))
        weights["weight_hh_l0"] *= 2


@pytest.mark.parametrize(("steps", "batch"), [(0, BATCH), (STEPS, 0)])
def test_empty_input(rng, steps, batch):
    x, weights, h = make_problem(rng, ops.gru, steps, batch)
    (y, last), pullback = ops.vjp(ops.gru, x, weights, h)
    dx, d_weights, dh = pullback((y, h))
    assert (y.shape, dx.shape) == ((steps, batch, 2 * UNITS), x.shape)
    assert_close((last, dh), (h, h), 0)
    assert_close(d_weights, mapped(np.zeros_like, weights), 0)


def test_out_lets_a_stream_keep_its_state(rng):
    x, weights, (h, c) = make_problem(rng, ops.lstm)
    right, before = expected(ops.lstm, x, weights, (h, c)), h.copy()
    with pytest.raises(ValueError, match="out has shape"):
        ops.lstm(x, weights, (h, c), out=(None, (h, c[1:])))
    assert np.array_equal(h, before)
    found = ops.lstm(x, weights, (h, c), out=(None, (h, c)))
    assert found[1][0] is h
    assert_close(found, right)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": np.ones(3)}, r"input has shape \(3,\)"),
        ({"input": np.ones((4, 3, 7))}, r"weight_ih_l0 has shape \(20, 10\), but input"),
        ({"input": np.ones((4, 3, 10), np.float32)}, "weight_ih_l0 has type float64"),
        ({"weights": [np.ones(3)]}, "must map PyTorch's parameter names"),
        ({"weights": {}}, "lacks 'weight_ih_l0'"),
        ({"weight_ih_l3": np.ones(3)}, "lacks 'weight_ih_l2'"),
        ({"weight_hr_l0": np.ones(3)}, "lacks 'weight_hr_l0_reverse'"),
        ({"weight_hh_l0": np.ones((15, 5))}, "4 x hidden"),
        ({"bias_hh_l1": np.ones(5)}, r"bias_hh_l1 has shape \(5,\)"),
        ({"hx": np.ones((4, 3, 5))}, "pair"),
        ({"hx": (None, np.ones((2, 3, 5)))}, r"hx\[1\] has shape .* = \(4, 3, 5\)"),
        ({"lengths": [1, 2]}, "3 sequences"),
        ({"lengths": [1, 2**32, 1]}, r"lengths\[1\] is 4294967296"),
        ({"lengths": [1.5, 2, 1]}, "integers"),
        ({"batch_first": "no"}, "True or False"),
    ],
)
def test_errors_are_in_the_callers_terms(rng, changes, message):
    x, weights, _ = make_problem(rng, ops.lstm)
    arguments = {"input": x, "weights": weights}
    for name, value in changes.items():
        (weights if name[-1].isdigit() else arguments)[name] = value
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"^lstm: .*{message}"):
        ops.lstm(**arguments)


def test_relu_lets_the_gradient_through_at_nan(rng):
    x, weights, _ = make_problem(rng, ops.rnn)
    x[0, 0, 0] = np.nan
    results, pullback = ops.vjp(ops.rnn, x, weights, nonlinearity="relu")
    # Only the first step of the first sample has a gradient, and all its units are NaN.
    dy, dh = mapped(np.zeros_like, results)
    dy[0, 0] = 1
    assert pullback((dy, dh))[0][0, 0].all()
