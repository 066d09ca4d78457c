"""What each pass does and leaves alone, by the graph and by the values."""

import cProfile
import math
import pstats

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import grad, jit, ops
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.passes import optimized
from jitdnn.graph.tracer import Trace
from tests.graph.as_eager import check, check_gradient, kernels_in, normal

IMAGE, FILTERS, ROWS, MATRIX = normal(2, 4, 6, 6), normal(4, 4, 3, 3), normal(5, 8), normal(8, 8)
MEAN, VARIANCE, SCALE, SHIFT = normal(4), normal(4, seed=1) ** 2 + 0.5, *normal(2, 4)
GAIN, OFFSET = normal(2, 8)


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=list(table))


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


# Activations, softmax and norms.


def erf(x):
    """NumPy has none, but other front ends do."""
    if isinstance(x, np.ndarray):
        return np.vectorize(math.erf, [x.dtype])(x)
    return compute("erf", jitdnn.math.erf, x, dtype=x.dtype)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_sum_exp(x):
    largest = x.max(-1)[:, None]
    return np.log(np.exp(x - largest).sum(-1))[:, None] + largest


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def layer_norm(x, gain=GAIN, offset=OFFSET, axis=-1):
    return gain * (x - mean(x, axis)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5) + offset


def rms_norm(x, gain=GAIN):
    return x * (mean(x**2) + 1e-6) ** -0.5 * gain


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


SPELLINGS = [
    ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    ("silu", lambda x: x / (np.exp(-x) + 1)),
    ("silu", lambda x: x * (1 / (1 + np.exp(-x)))),
    ("silu", lambda x: ops.sigmoid(x) * x),
    ("gelu", gelu),
    ("gelu", lambda x: x * (1 + ops.tanh(x * 0.79788456 * (1 + 0.044715 * x * x))) / 2),
    ("gelu", lambda x: x * 0.5 * (1.0 + erf(x / math.sqrt(2)))),
    ("mish", lambda x: x * np.tanh(ops.softplus(x))),
    ("softmax", softmax),
    ("softmax", lambda x: softmax(x, 0)),
    ("softmax", lambda x: np.exp(x) * (1 / np.exp(x).sum(1, keepdims=True))),
    ("log_softmax", log_softmax),
    ("log_softmax", lambda x: x - log_sum_exp(x)),
]


@pytest.mark.parametrize(("name", "f"), SPELLINGS)
def test_a_spelling_is_recognised(name, f):
    assert check(f, ROWS) == [name]


@cases(
    "f",
    {
        "another cubic": lambda x: gelu(x, 0.0447),
        "two inputs": lambda x: x[::-1] / (1 + np.exp(-x)),
        "two axes": lambda x: np.exp(x) / np.exp(x).sum(keepdims=True),
        "sums along the wrong axis": lambda x: np.exp(x[:, :5]) / np.exp(x[:, :5]).sum(1),
        "rounded within": lambda x: x / (1 + np.exp(-x).astype(np.float16)),
    },
)
def test_a_lookalike_is_not_recognised(f):
    assert not {name for name, _ in SPELLINGS} & set(" ".join(check(f, ROWS)).split())


def test_a_shift_along_another_axis_stays_before_the_softmax():
    def f(x):
        powers = np.exp(x - x.max(0, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    assert check(f, ROWS) == ["max subtract", "softmax"]


def test_numpys_types_are_kept():
    """A NumPy number widens the result."""
    assert check(lambda x: x / (np.float64(1) + np.exp(-x)), ROWS) == ["astype silu"]


@pytest.mark.parametrize(("name", "f"), [("softmax", softmax), ("gelu", gelu)])
def test_a_gradient_is_the_operators(name, f):
    steps = " ".join(check_gradient(f, ROWS)).split()
    assert f"{name}_gradient" in steps
    assert not {"exp_gradient", "tanh_gradient"} & set(steps)


@cases(
    "f",
    {
        "weight first": layer_norm,
        "weight within": lambda x, w, b: (
            b + (x - mean(x)) * (w * (mean((x - mean(x)) ** 2) + 1e-5) ** -0.5)
        ),
        "by squares": lambda x, w, b: (
            (x - mean(x)) / np.sqrt(mean(x * x) - mean(x) ** 2 + 1e-5) * w + b
        ),
        "kept dims later": lambda x, w, b: (
            (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None] * w + b
        ),
        "over the batch": lambda x, w, b: layer_norm(x, w, b, axis=0),
        "named": lambda x, w, b: ops.layer_norm(x, 8) * w + b,
    },
)
def test_a_norms_gradients_are_one_kernel(f):
    assert check_gradient(f, ROWS, GAIN, OFFSET) == ["moments", "layer_norm_gradient"]


@cases(
    "f",
    {
        "unbiased": lambda x: (x - mean(x)) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5),
        "mixed axes": lambda x: (x - mean(x, 0)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
        "epsilon outside": lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1),
    },
)
def test_what_is_nearly_a_norm_keeps_its_own_gradient(f):
    assert "layer_norm" not in check_gradient(f, ROWS)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_a_spelled_norm_is_one_kernel_with_the_work_round_it(norm):
    assert len(check(lambda x: ops.relu(norm(x + OFFSET)), ROWS)) == 1


def test_a_stopped_gradient_is_respected():
    def stopped(x):
        variance = ops.stop_gradient(x.var(-1, keepdims=True))
        return ((x - mean(x)) / np.sqrt(variance + 1e-5))[:, 0].sum()

    def shifted(x):
        powers = np.exp(x - ops.stop_gradient(x.max(-1, keepdims=True)))
        return (powers / powers.sum(-1, keepdims=True))[:, 0].sum()

    expected = (np.eye(8)[0] - 1 / 8) / np.sqrt(ROWS.var(-1, keepdims=True) + 1e-5)
    assert_allclose(grad(stopped)(ROWS), expected, 1e-5)
    assert "max" not in str(jit(grad(shifted)).graph(ROWS)).replace("softmax", "")


def test_a_spelling_has_a_second_derivative():
    def first(x):
        return grad(lambda x: softmax(x)[0])(x)[0]

    p = softmax(GAIN)
    assert_allclose(grad(first)(GAIN), (1 - 2 * p[0]) * p[0] * (np.eye(8)[0] - p), atol=1e-6)


def test_values_inside_a_spelling_outlive_its_gradient():
    def f(x):
        inside = []

        def loss(x):
            inside.append(np.exp(-x))
            return (1 / (1 + inside[0])).sum()

        return grad(loss)(x), inside[0]

    slope, powers = jit(f)(ROWS)
    assert_allclose(powers, np.exp(-ROWS), 1e-6)
    assert_allclose(slope, powers / (1 + powers) ** 2, 1e-5)


# Attention.

Q, K, V = normal(3, 2, 4, 6, 8)
SEEN = normal(2, 1, 6, 6) > -0.3
SEEN[0, 0, 2] = False
PADDING = np.where(normal(2, 1, 1, 6) > -0.5, np.float32(0), np.finfo(np.float32).min)
CAUSAL = np.tri(6, dtype=bool)


def attention(q, k, v, on_scores=lambda s: s / math.sqrt(8)):
    return softmax(on_scores(q @ k.mT)) @ v


def attention_in(f, *args):
    """The one equation's operator, and the shapes of its inputs."""
    check(f, *args)
    graph = jit(f).graph(*args)
    assert not {"softmax", "matmul"} & set(" ".join(kernels_in(graph)).split())
    (found,) = (each for each in graph.equations if each.names == ("attention",))
    return found.operator, {name: value.shape for name, value in found.inputs.items()}


def in_three_axes(q, k, v):
    """As PyTorch writes it."""
    scores = (q.reshape(8, 6, 8) @ k.mT.reshape(8, 8, 6)).reshape(2, 4, 6, 6)
    return (ops.softmax(scores * 0.25, -1).reshape(8, 6, 6) @ v.reshape(8, 6, 8)).reshape(q.shape)


@cases(
    "f",
    {
        "scores": lambda q, k, v: attention(q, k, v, lambda s: 0.5 * s / 2),
        "query": lambda q, k, v: ops.softmax((q / 4) @ k.mT, -1) @ v,
        "both": lambda q, k, v: softmax((q * 0.5) @ (k * 0.5).mT) @ v,
        "einsum": lambda q, k, v: np.einsum(
            "bhqk,bhkd->bhqd", softmax(np.einsum("bhqd,bhkd->bhqk", q, k) / 4), v
        ),
        "three axes": in_three_axes,
    },
)
def test_attention_takes_its_scale(f):
    assert check(f, Q, K, V) == ["attention"]
    assert attention_in(f, Q, K, V)[0].scale == 0.25


@cases(
    "masked",
    {
        "where": lambda s: np.where(CAUSAL, s, -np.inf),
        "filled": lambda s: np.where(~CAUSAL, -1e9, s) / 3,
        "added": lambda s: s + (1 - np.tri(6, dtype=np.float32)) * -1e10,
    },
)
def test_a_constant_causal_mask_is_not_read(masked):
    operator, shapes = attention_in(lambda *own: attention(*own, lambda s: masked(s * 3)), Q, K, V)
    assert (operator.causal, "mask" in shapes) == ("top_left", False)


@pytest.mark.parametrize(("offset", "corner"), [(0, "top_left"), (3, "bottom_right"), (1, None)])
def test_the_corner_of_a_causal_mask(offset, corner):
    def f(q, k, v):
        return attention(q, k, v, lambda s: np.where(np.tri(3, 6, offset, bool), s, -np.inf))

    assert attention_in(f, Q[:, :, :3], K, V)[0].causal == corner


MASKS = {
    "-inf": lambda s, seen: np.where(seen, s, -np.inf),
    "finite": lambda s, seen: np.where(seen, s, -1e9),
    "added": lambda s, seen: np.where(seen, np.float32(0), -np.inf) + s,
    "subtracted": lambda s, seen: (s - seen) * 0.5,
    "causal too": lambda s, seen: np.where(CAUSAL, s + PADDING, -np.inf),
    "two finite": lambda s, seen: np.where(seen, s, np.finfo(np.float32).min) + PADDING,
}


@cases("masked", MASKS)
def test_attention_takes_a_mask(masked):
    """One query sees no key, which gives NaN or the mean of the values, as without `jit`."""
    _, shapes = attention_in(lambda *x: attention(*x[:3], lambda s: masked(s, x[3])), Q, K, V, SEEN)
    assert "mask" in shapes


def test_attention_with_a_wider_softmax():
    def f(q, k, v):
        return ops.softmax((q @ k.mT / 4).astype(np.float32), -1).astype(v.dtype) @ v

    assert check(f, *(x.astype(np.float16) for x in (Q, K, V)), tolerance=4e-3) == ["attention"]


def test_a_scale_may_be_known_only_at_run_time():
    attention_in(lambda *x: attention(*x[:3], lambda s: s / x[3]), Q, K, V, VARIANCE[:, None, None])


@cases(
    "repeated",
    {
        "repeat": lambda x: np.repeat(x, 2, 1),
        "before a transpose": lambda x: np.repeat(x.swapaxes(1, 2), 2, 2).swapaxes(1, 2),
    },
)
def test_repeated_heads_are_grouped_queries(repeated):
    def spelled(q, k, v):
        return attention(q, repeated(k), repeated(v))

    def named(q, k, v):
        return ops.scaled_dot_product_attention(q, repeated(k), repeated(v), CAUSAL)

    assert check(spelled, Q, K[:, :2], V[:, :2]) == ["attention"]
    assert check(named, Q, K[:, :2], V[:, :2]) == ["scaled_dot_product_attention"]


def test_tiled_heads_are_not_grouped_queries():
    def f(q, k, v):
        return attention(q, np.tile(k, (1, 2, 1, 1)), np.tile(v, (1, 2, 1, 1)))

    assert attention_in(f, Q, K[:, :2], V[:, :2])[1]["key"] == K.shape


@cases(
    "f",
    {
        "causal": lambda *own: attention(*own, lambda s: np.where(CAUSAL, s / 3, -np.inf)),
        "hidden row": lambda *own: attention(*own, lambda s: np.where(SEEN, s / 3, -1e9)),
        "learned bias": lambda q, k, v: attention(q, k, v, lambda s: s / 3 + v[:1, ..., :6]),
        "one head": lambda q, k, v: attention(q, k[:, :1], v[:, :1]),
    },
)
def test_attention_is_recognised_before_its_gradient(f):
    kernels = check_gradient(f, Q, K, V)
    assert "attention_gradient" in kernels
    assert not [each for each in kernels if "matmul" in each]


def test_recognition_ties_no_size():
    lengths = []

    def f(x):
        lengths.append(x.shape[0])
        h = gelu(layer_norm(x))
        h = np.concatenate([h, h[:1]])[: x.shape[0]]
        return attention(h @ MATRIX, h @ MATRIX.T, h * 1)

    compiled = jit(f)
    for length in 3, 4, 8, 9:
        x = normal(length, 8)
        assert_allclose(compiled(x), f(x), 1e-4, 1e-4)
    assert len(lengths) == 4 + 2
    assert "attention" in kernels_in(compiled.graph(x))


def test_a_causal_mask_may_be_cut_from_a_table():
    def f(x):
        seen = np.asarray(np.tri(16, dtype=bool), like=x)[: x.shape[0], : x.shape[0]]
        return attention(x, x, x, lambda s: np.where(seen, s, -1e9))

    compiled = jit(f)
    for length in 3, 4, 9:
        x = normal(length, 8)
        assert_allclose(compiled(x), f(x), 1e-4, 1e-4)
    assert "f32[n,8] = attention(x0, x0, x0, scale=1.0, causal='top_left'" in str(compiled.graph(x))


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


# All of them.


def block(x):
    h = layer_norm(x)
    x = x + attention(h @ MATRIX, h @ MATRIX.T, h, lambda s: np.where(CAUSAL[:5, :5], s, -np.inf))
    return x + gelu(rms_norm(x) @ MATRIX * GAIN + OFFSET)


@cases(
    "f",
    {
        "blocks": lambda x, n: [x := block(x) for _ in range(n)][-1],
        "one product": lambda x, n: [x := x * x * 2 for _ in range(5 * n)][-1],
        "pieces": lambda x, n: sum(np.stack([x + each for each in range(10 * n)])),
    },
)
def test_the_passes_work_in_proportion_to_the_graph(f):
    def calls(depth):
        trace = Trace()
        with trace.running():
            graph = trace.graph([f(trace.input(ROWS.shape, ROWS.dtype), depth).value])
        with cProfile.Profile() as profile:
            optimized(graph)
        return pstats.Stats(profile).total_calls

    calls(1)  # It compiles what folding needs.
    assert calls(12) < 4.5 * calls(3)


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
