"""Operators that are spelled out are recognised, and their lookalikes are not."""

import cProfile
import math
import pstats

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitdnn
from jitdnn import grad, jit, ops
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.passes import optimized
from jitdnn.graph.tracer import Trace
from tests.graph.as_eager import cases, check, check_gradient, kernels_in, normal

ROWS, MATRIX = normal(5, 8), normal(8, 8)
GAIN, OFFSET, VARIANCE = *normal(2, 8), normal(4, seed=1) ** 2 + 0.5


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


# With all the other passes.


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
