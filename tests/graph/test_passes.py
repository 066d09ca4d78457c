"""What each pass does and leaves alone, by the graph and by the values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn import grad, jit, ops
from tests.graph.as_eager import cases, check, normal

IMAGE, FILTERS, ROWS, MATRIX = normal(2, 4, 6, 6), normal(4, 4, 3, 3), normal(5, 8), normal(8, 8)
MEAN, VARIANCE, SCALE, SHIFT = normal(4), normal(4, seed=1) ** 2 + 0.5, *normal(2, 4)
GAIN, OFFSET = normal(2, 8)


def batch_norm(x):
    return ops.batch_norm(x, MEAN, VARIANCE, SCALE, SHIFT)


def conv(x, weights=FILTERS):
    return ops.conv(x, weights, padding=1)


# Scales and shifts.


@cases(
    "layer",
    {
        "plain": conv,
        "bias": lambda x: ops.conv(x, FILTERS, SHIFT, padding=1),
        "groups": lambda x: ops.conv(x, FILTERS[:, :2], padding=1, groups=2),
        "transposed": lambda x: ops.conv_transpose(x, FILTERS[:, :2], padding=1, groups=2),
        "product": lambda x: x.reshape(36, 8) @ MATRIX[:, :4],
    },
)
def test_a_batch_norm_folds_into_the_layer_before_it(layer):
    (kernel,) = check(lambda x: batch_norm(layer(x)), IMAGE)
    assert " " not in kernel


def test_scales_and_shifts_fold_through_views():
    def f(x):
        y = (x.reshape(1, 5, 8) @ MATRIX + OFFSET).mT
        return ops.relu(1 - (y * GAIN[:, None] - 2) / 3)

    assert check(f, ROWS) == ["inner_product relu"]


@cases(
    "work",
    {
        "by row": lambda y: y * ROWS[:, :1],
        "not linear": lambda y: GAIN / (y * y + 1),
        "infinite": lambda y: y * np.where(GAIN > 0, np.inf, GAIN),
        "huge": lambda y: y * 3e37,
    },
)
def test_other_work_is_an_epilogue(work):
    (kernel,) = check(lambda x: work(ops.linear(x / 1024, MATRIX * 16)), ROWS)[1:]
    assert kernel.startswith("linear multiply")


def test_narrow_weights_are_not_rounded_again():
    x, weights, gain = (each.astype(np.float16) for each in (ROWS, MATRIX, GAIN))
    assert check(lambda x: ops.linear(x, weights) * gain, x, tolerance=2e-3) == ["linear multiply"]


def test_what_is_known_only_at_run_time_is_an_epilogue():
    assert check(lambda x, b: x @ MATRIX + b, ROWS, OFFSET) == ["inner_product add"]
    assert check(lambda x, w: batch_norm(conv(x, w)), IMAGE, FILTERS) == ["conv batch_norm"]


def test_a_batch_norm_that_cannot_fold_fuses():
    assert check(lambda x: ops.relu(batch_norm(x + 1)), IMAGE) == ["add batch_norm relu"]
    # It subtracts the mean first, so a large one cancels nothing.
    far = MEAN + 1000
    check(lambda x: ops.batch_norm(x, far, VARIANCE * 1e-4), IMAGE / 100 + far[:, None, None])


# Padding.

AROUND = (0, 0), (0, 0), (1, 1), (1, 1)
UNEVEN = (0, 0), (0, 0), (0, 1), (2, 1)


@cases(
    "f",
    {
        "conv": lambda x: ops.conv(np.pad(x, UNEVEN), FILTERS, stride=2, padding=1),
        "channels last": lambda x: ops.conv(
            np.pad(x[..., :4], [(0, 0), (1, 0), (0, 2), (0, 0)]).transpose(0, 3, 1, 2), FILTERS
        ),
        "average": lambda x: ops.avg_pool(np.pad(x, AROUND), 3, 2, padding=1, ceil_mode=True),
        "maximum": lambda x: ops.max_pool(np.pad(x - 9, UNEVEN, constant_values=-np.inf), 3, 2),
    },
)
def test_padding_folds_into_a_window(f):
    assert "concat" not in check(f, IMAGE)


@cases(
    "f",
    {
        "ones": lambda x: conv(np.pad(x, AROUND, constant_values=1)),
        "channels": lambda x: conv(np.pad(x[:, :2], [(0, 0), (1, 1), (0, 0), (0, 0)])),
        "transposed": lambda x: ops.conv_transpose(np.pad(x, AROUND), FILTERS),
        "uneven average": lambda x: ops.avg_pool(np.pad(x, UNEVEN), 3),
        "empty window": lambda x: ops.max_pool(np.pad(x, AROUND, constant_values=-np.inf), 1),
    },
)
def test_other_padding_stays(f):
    assert "concat" in check(f, IMAGE)


# Linear layers with one input.


def test_layers_with_one_input_merge():
    def f(x):
        q, k, v = x @ MATRIX + OFFSET, ops.linear(x, MATRIX[:4]), x @ MATRIX[::-1] * 0.5
        return q.max(1) + k.max(1) + v.max(1)

    assert [each for each in check(f, ROWS) if "product" in each] == ["inner_product"]


def test_layers_keep_an_epilogue_and_are_not_merged_from_afar():
    def gated(x):
        return ops.silu(x @ MATRIX) * (x @ MATRIX[::-1])

    def far_apart(x):
        return ((x @ MATRIX) @ MATRIX.T).max(1) + (x @ MATRIX[::-1]).max(1)

    assert check(gated, ROWS) == ["inner_product", "inner_product silu multiply"]
    assert check(far_apart, ROWS).count("inner_product") == 3
    assert check(lambda x: (x @ MATRIX, x @ MATRIX.T), ROWS) == ["inner_product"] * 2


# Algebra.

SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1.1, 1e30], np.float32)


@cases(
    "f",
    {
        "ones": lambda x: np.ones_like(x) * (1 * x / 1 - 0.0),
        "there and back": lambda x: x.astype(np.float64).astype(np.float32),
        "a piece": lambda x: np.concatenate([np.exp(x), x, np.sin(x)])[15:7:-1][::-1],
    },
)
def test_work_that_changes_nothing_goes(f):
    assert check(f, SPECIAL) == []
    assert jit(f)(SPECIAL).tobytes() == SPECIAL.tobytes()


@cases(
    "f",
    {
        "plus zero": lambda x: x + 0.0,
        "times zero": lambda x: x * 0,
        "nearly one": lambda x: x * (1 + 2**-23),
        "through a narrow type": lambda x: x.astype(np.float16).astype(np.float32),
        "across two pieces": lambda x: np.concatenate([x, -x])[4:12],
    },
)
def test_work_that_changes_something_stays(f):
    found = jit(f)(SPECIAL)
    with np.errstate(all="ignore"):
        expected = f(SPECIAL)
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def test_a_formula_of_a_broadcast_is_computed_once():
    def f(x):
        return np.exp(np.broadcast_to(x, (5, 8)))

    assert check(f, GAIN) == ["exp"]
    assert "f32[1,8] = exp" in str(jit(f).graph(GAIN))
    check(lambda x: np.broadcast_to(x, (5, 8)).sum(0), GAIN)


# What a backward pass keeps, and when it runs.


def two_layers(activation):
    return lambda weights, x: (activation(x @ weights[0]) @ weights[1]).sum()


@pytest.mark.parametrize("name", ["relu", "relu6", "hardtanh", "tanh", "sigmoid"])
def test_an_activation_whose_result_shows_its_slope_is_an_epilogue_in_training(name):
    activation, x = getattr(ops, name), np.array([-np.inf, -1, -0.5, 0, 1, 6, 7, np.inf, np.nan])
    expected = ops.vjp(activation, x)[1](np.ones_like(x))[0]
    assert_allclose(grad(lambda x: activation(x).sum())(x), expected, atol=1e-15)
    graph = jit(grad(two_layers(activation))).graph((MATRIX, MATRIX), ROWS)
    assert f"matmul(x2, x0) | {name}\n" in str(graph)


def test_a_costly_slope_is_computed_beside_its_activation():
    graph = jit(grad(two_layers(ops.gelu))).graph((MATRIX, MATRIX), ROWS)
    assert "fused[gelu, gelu_gradient]" in str(graph)


def test_weights_are_updated_while_the_backward_pass_runs():
    def loss(weights, x):
        for each in weights:
            x = ops.tanh(x @ each)
        return x.sum()

    def step(weights, x):
        return [w - 0.1 * dw for w, dw in zip(weights, grad(loss)(weights, x), strict=True)]

    x = normal(64, 8)
    assert jit(step).profile([MATRIX] * 12, x).arena_bytes <= (12 + 2) * x.nbytes
