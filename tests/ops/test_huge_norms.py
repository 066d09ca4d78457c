"""The norms of elements so large that their squares, or their sums, overflow."""

import ml_dtypes
import numpy as np
import pytest

from jitdnn import ops

# Exact values need a wider range than f64 has.
WIDE = np.longdouble
pytestmark = pytest.mark.skipif(np.finfo(WIDE).maxexp <= 1024, reason="needs a long double")
TOLERANCES = {np.float32: 1e-4, ml_dtypes.bfloat16: 2e-2, np.float64: 1e-11}
LINES, LENGTH, EPSILON = 9, 70, 1e-5


def lines_of(dtype):
    """Ordinary lines lie between the huge ones, since they may share a vector."""
    noise = np.random.default_rng(0).uniform(-1, 1, (LINES, LENGTH))
    most = float(ml_dtypes.finfo(dtype).max)
    lines = [
        noise[0] * most**0.5 / 2,  # Only the sum of the squares overflows.
        noise[1],
        noise[2] * most**0.8,
        (noise[3] / 4 + 1) * most**0.8,
        np.full(LENGTH, -most),
        np.full(LENGTH, most**0.8),
        np.where(noise[6] > 0, -most, noise[6]),
        np.where(noise[7] > 0.8, most, -most),  # Even a distance from the mean overflows.
        noise[8],
    ]
    return np.array(lines).astype(dtype)


def assert_lines_close(found, expected, dtype):
    """Each is judged by its own size. What is nearly subnormal may be flushed."""
    floor = 100 * float(ml_dtypes.finfo(dtype).tiny)
    allowed = TOLERANCES[dtype] * abs(expected).max(axis=-1, keepdims=True) + floor
    assert (abs(widened(found) - expected) <= allowed).all(axis=-1).tolist() == [True] * len(found)


def widened(values):
    return values.astype(np.float64).astype(WIDE)


# Each takes lines, and a weight with a value for each line or, for the first, for each column.
NORMS = {
    "layer": (ops.layer_norm, [LENGTH], lambda a: a, lambda a: a),
    "batch": (ops.batch_norm, [None, None], lambda a: a[None], lambda a: a[0]),
    "batch in parts": (ops.batch_norm, [None, None], lambda a: a.T.copy(), lambda a: a.T),
    "instance": (ops.instance_norm, [None, None], lambda a: a[None], lambda a: a[0]),
    "group": (ops.group_norm, [LINES], lambda a: a.T.copy().T[None], lambda a: a[0]),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, np.float32) for name in NORMS),
        ("layer", ml_dtypes.bfloat16),
        ("layer", np.float64),
        ("batch in parts", np.float64),
    ],
)
def test_norms_by_mean_and_variance(name, dtype):
    (op, arguments, arranged, as_lines), lines = NORMS[name], lines_of(dtype)
    dy = np.random.default_rng(1).uniform(-1, 1, lines.shape).astype(dtype)
    weight = np.full(LENGTH if name == "layer" else LINES, 2, dtype)
    options = {"training": True} if op is ops.batch_norm else {}
    y, pullback = ops.vjp(op, arranged(lines), *arguments, weight, **options)
    dx, *_, dweight = pullback(arranged(dy))

    gaps = widened(lines) - widened(lines)[:, :1]
    gaps, g = gaps - gaps.mean(1, keepdims=True), widened(dy)
    deviation = np.sqrt((gaps**2).mean(1, keepdims=True) + EPSILON)
    z = gaps / deviation
    slope = g - g.mean(1, keepdims=True) - z * (g * z).mean(1, keepdims=True)
    assert_lines_close(as_lines(y), 2 * z, dtype)
    assert_lines_close(as_lines(dx), 2 * slope / deviation, dtype)
    assert_lines_close(dweight[None], (g * z).sum(0 if name == "layer" else 1)[None], dtype)


@pytest.mark.parametrize("op", [ops.batch_norm, ops.instance_norm])
def test_running_statistics_overflow_only_if_they_must(op):
    lines, mean, variance = lines_of(np.float32), *np.zeros((2, LINES), np.float32)
    x = np.stack([lines.T, lines.T]).transpose(0, 2, 1)
    op(x, mean, variance, None, None, True, momentum=1)
    count = LENGTH * 2 if op is ops.batch_norm else LENGTH
    exact = lines.astype(float)
    np.testing.assert_allclose(mean, exact.mean(1), rtol=1e-4)
    with np.errstate(over="ignore"):
        expected = (exact.var(1) * count / (count - 1)).astype(np.float32)
    np.testing.assert_allclose(variance, expected, rtol=1e-4)


@pytest.mark.parametrize(("beta", "dtype"), [(0.75, np.float32), (0.5, ml_dtypes.bfloat16)])
def test_local_response(beta, dtype):
    lines = lines_of(dtype)
    dy = np.random.default_rng(1).uniform(-1, 1, lines.shape).astype(dtype)
    y, pullback = ops.vjp(ops.local_response_norm, lines, 4, 0.1, beta)

    x, offsets = widened(lines), np.subtract.outer(range(LENGTH), range(LENGTH))
    windows = (offsets >= -2) & (offsets <= 1)
    w = 1 + 0.025 * (x * x) @ windows
    pulls = (widened(dy) * x * w ** (-beta - 1)) @ windows.T
    assert_lines_close(y, x * w**-beta, dtype)
    assert_lines_close(pullback(dy)[0], widened(dy) * w**-beta - 0.05 * beta * x * pulls, dtype)
