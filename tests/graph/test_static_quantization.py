"""Quantizing and dequantizing, and the integer layers that they fuse into."""

from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.codegen.target import TARGETS
from jitdnn.runtime import host
from tests.check import engine_for

U8, S8 = np.uint8, np.int8


class Simulated:
    """The same calls in float64, with NumPy's rounding."""

    @staticmethod
    def quantize_linear(x, scale, zero, axis=1):
        scale, zero = (along(x, each, axis) for each in (scale, zero))
        limits = np.iinfo(zero.dtype)
        return (np.rint(x / scale) + zero).clip(limits.min, limits.max).astype(zero.dtype)

    @staticmethod
    def dequantize_linear(x, scale, zero=0, axis=1):
        return (np.float64(x) - along(x, zero, axis)) * np.float64(along(x, scale, axis))

    def __getattr__(self, name):
        return getattr(ops, name)


def along(x, vector, axis):
    return np.reshape(vector, [-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)])


def integers(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def rounded(on, x, scale, zero):
    scale = np.float32(scale)
    return on.dequantize_linear(on.quantize_linear(x, scale, zero), scale, zero)


def weights(on, shape, dtype=S8, zero=0, axis=0):
    """With a scale for each output, which keeps the layer's results near 1."""
    outputs, seed = shape[axis], int(np.prod(shape))
    scales = np.linspace(0.5, 1, outputs) / 64 / np.sqrt(seed / outputs)
    return on.dequantize_linear(
        integers(shape, dtype, seed), np.float32(scales), dtype(zero), axis=axis
    )


def bias(on, outputs):
    return on.dequantize_linear(np.int32(integers(outputs, S8)) * 40, np.float32(1e-4))


def residual_network(on, image, byte=U8):
    """Quantized as ONNX Runtime's tool does it: after each layer, pooling and sum."""
    low, middle = (byte(np.iinfo(byte).min + each) for each in (0, 121))
    x = rounded(on, image, 0.031, middle)
    x = on.conv(x, weights(on, (16, 3, 3, 3)), bias(on, 16), padding=1)
    x = rounded(on, on.relu(x), 0.017, low)
    x = rounded(on, on.max_pool(x, 3, 2, 1), 0.017, low)
    y = rounded(on, on.conv(x, weights(on, (24, 16, 1, 1)), bias(on, 24)), 0.043, middle)
    y = on.conv(on.pad(y, (0, 2, 1, 1)), weights(on, (24, 1, 3, 3)), groups=24)
    y = rounded(on, on.relu6(y), 0.023, middle)
    y = rounded(on, on.conv(y, weights(on, (16, 24, 3, 3)), padding=1), 0.037, middle)
    x = rounded(on, on.relu(x + y), 0.029, low)
    x = on.linear(x.reshape(len(x), -1), weights(on, (10, 16 * 36)), bias(on, 10))
    return on.quantize_linear(x, np.float32(0.05), middle)


def kernels_of(function, *arguments):
    """The lines of the optimised graph that are not inputs, constants or views."""
    lines = str(jitdnn.jit(function).graph(*arguments)).splitlines()
    others = "= input", "= constant", "= reshape(", "= transpose(", "= slice(", "return "
    return [line for line in lines if not any(word in line for word in others)]


def check(function, *arguments, tolerance=2e-6):
    got = jitdnn.jit(lambda *x: function(ops, *x))(*arguments)
    expected = function(Simulated(), *arguments)
    assert got.shape == expected.shape
    assert np.abs(np.float64(got) - expected).max() <= tolerance * np.abs(expected).max()
    return kernels_of(lambda *x: function(ops, *x), *arguments)


IMAGE = np.random.default_rng(1).standard_normal((2, 3, 12, 12), np.float32)


@pytest.mark.parametrize("dtype", [U8, S8, np.int32])
def test_ties_go_to_even_before_the_zero_point_is_added(dtype):
    x = np.float32([-np.inf, -1e12, -300, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 3e6, np.inf])
    for zero in dtype(0), dtype(7):
        expected = Simulated.quantize_linear(np.float64(x), 0.5, zero, 0)
        traced = jitdnn.jit(lambda x, zero=zero: ops.quantize_linear(x, 0.5, zero))
        for got in ops.quantize_linear(x, 0.5, zero), traced(x):
            assert got.dtype == dtype
            assert got.tolist() == expected.tolist()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scales_along_an_axis(axis):
    count = IMAGE.shape[axis]
    scale, zero = np.float32(np.linspace(0.01, 0.03, count)), integers(count, S8)
    q = ops.quantize_linear(IMAGE, scale, zero, axis=axis)
    assert np.array_equal(q, Simulated.quantize_linear(IMAGE, scale, zero, axis))
    expected = np.float32(Simulated.dequantize_linear(q, scale, zero, axis))
    assert np.array_equal(ops.dequantize_linear(q, scale, zero, axis=axis), expected)


def test_types_and_defaults():
    assert ops.quantize_linear([1.0, 300.0], 1).tolist() == [1, 255]
    assert ops.quantize_linear(np.float32(-3), 2, -1, dtype=S8) == S8(-3)
    assert ops.dequantize_linear(U8([1, 5]), 0.5, 2).dtype == np.float32
    for dtype in np.float16, ml_dtypes.bfloat16, np.float64:
        real = ops.dequantize_linear(U8([1, 5]), dtype(0.5), 2)
        assert real.dtype == dtype
        assert ops.quantize_linear(real, dtype(0.5), 2).tolist() == [1, 5]
    assert ops.quantize_linear(np.float32(np.empty((0, 3))), 1).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize_linear(IMAGE, 0), "scale has the value 0"),
        (lambda: ops.dequantize_linear(U8([1]), np.nan), "scale has the value nan"),
        (lambda: ops.quantize_linear(IMAGE, [1, 2]), r"scale has shape \(2,\).*\(3,\) for axis 1"),
        (lambda: ops.quantize_linear(IMAGE, [1, 2], axis=4), "axis is 4"),
        (lambda: ops.quantize_linear(IMAGE, 1, 256), "256, which uint8 cannot hold"),
        (lambda: ops.quantize_linear(IMAGE, 1, 0.5), "zero_point has type float64"),
        (lambda: ops.quantize_linear(IMAGE, 1, dtype="f4"), "dtype has type float32"),
        (lambda: ops.dequantize_linear(IMAGE, 1), "input has type float32"),
        (lambda: ops.dequantize_linear(U8([1]), 1, S8(0)), "int8, but the integers have uint8"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        call()


@pytest.mark.parametrize(("isa", "byte"), [(None, U8), (None, S8), ("spelled_out", U8)])
def test_a_residual_network_agrees_with_its_simulation(isa, byte):
    with engine_for(isa):
        got = jitdnn.jit(lambda x: residual_network(ops, x, byte))(IMAGE)
    expected = residual_network(Simulated(), np.float64(IMAGE), byte)
    assert got.dtype == byte
    assert len(np.unique(expected)) > 10
    # A sum that lies within rounding error of a tie may go either way.
    assert np.abs(np.int32(got) - expected).max() <= 1
    assert np.mean(got != expected) <= 0.1


@pytest.mark.parametrize(("isa", "inner"), [("avx512_vnni", "u8"), ("neon_dot", "s8")])
@pytest.mark.parametrize("byte", [U8, S8])
def test_it_stays_in_the_bytes_that_suit_the_cpu(isa, inner, byte):
    dots = tuple(replace(dot, intrinsic=None) for dot in TARGETS[isa].dots)
    target = replace(host.host_target(), dots=dots)
    with mock.patch.object(host, "host_target", return_value=target):
        *lines, last = kernels_of(lambda x: residual_network(ops, x, byte), IMAGE)
    names = [line.split(" = ")[1].split("(")[0] for line in (*lines, last)]
    assert names == [
        "quantize",
        "integer_conv",
        "max_pool",
        *["integer_conv"] * 3,
        "integer_linear",
    ]
    assert all(f": {inner}[" in line for line in lines)
    assert not any("| relu |" in line for line in lines)  # Saturation does their work.


@pytest.mark.parametrize(("dtype", "zero"), [(S8, 0), (U8, 128), (U8, 101), (S8, -9), (U8, 0)])
def test_weights_of_either_type_with_zero_points(dtype, zero):
    def layers(on, x):
        x = on.dequantize_linear(x, np.float32(0.02), U8(99))
        y = on.conv(x, weights(on, (6, 4, 3, 3), dtype, zero), padding=1, groups=2)
        return y, x.reshape(2, 4, 50) @ weights(on, (50, 20), dtype, zero, axis=1)

    for number in 0, 1:
        lines = check(lambda on, x, n=number: layers(on, x)[n], integers((2, 8, 5, 5), U8))
        assert "integer_" in lines[-1]


@pytest.mark.parametrize("isa", [None, "spelled_out"])
def test_a_linear_layers_weights_stay_bytes_and_exact_whatever_their_zero_points(isa):
    w, zeros = integers((20, 2000), U8), integers(20, U8, 1)

    def layer(on, x):
        one = np.ones(20, np.float32)
        return on.linear(
            on.dequantize_linear(x, one[0], U8(3)), on.dequantize_linear(w, one, zeros, axis=0)
        )

    with engine_for(isa):
        compiled = jitdnn.jit(lambda x: layer(ops, x))
        for rows in 3, 7, 13:
            x = integers((rows, 2000), U8, rows)
            assert np.array_equal(compiled(x), np.float32(layer(Simulated(), x)))
        assert "s16" not in str(compiled.graph(x))


def test_a_transposed_convolution():
    def layer(on, x):
        x = on.dequantize_linear(x, np.float32(0.02), S8(-7))
        return on.conv_transpose(x, weights(on, (8, 6, 3, 3), axis=1), stride=2, padding=1)

    (line,) = check(layer, integers((1, 8, 5, 5), S8))
    assert "integer_" in line


def test_scales_zero_points_and_weights_may_be_arguments():
    def layer(on, x, scale, zero, w, w_scale, w_zero):
        w = on.dequantize_linear(w, w_scale, w_zero, axis=0)
        return on.linear(on.dequantize_linear(x, scale, zero), w)

    x, w = integers((30, 40), U8), integers((7, 40), U8, 1)
    lines = check(layer, x, np.float32(0.1), U8(77), w, np.float32(np.arange(7)), w[:, 0].copy())
    assert any("integer_linear" in line for line in lines)


def test_a_range_that_is_found_at_run_time_for_any_length():
    def layer(on, x):
        low, high = np.minimum(x.min(), 0), np.maximum(x.max(), 0)
        scale = (high - low) / 255
        zero = on.quantize_linear(-low.reshape(1), scale, U8(0))
        return rounded_by(on, x, scale, zero) @ weights(on, (48, 20), axis=1)

    def rounded_by(on, x, scale, zero):
        return on.dequantize_linear(on.quantize_linear(x, scale, zero), scale, zero)

    compiled = jitdnn.jit(lambda x: layer(ops, x))
    for length in 5, 9, 12:
        x = IMAGE.reshape(-1, 48)[:length]
        assert np.allclose(compiled(x), layer(Simulated(), x), atol=1e-5)
    assert "integer_matmul" in kernels_of(lambda x: layer(ops, x), x)[-1]


@pytest.mark.parametrize("other_scale", [0.02, 0.03])
def test_only_equal_scales_are_joined_as_bytes(other_scale):
    def layer(on, a, b):
        a = on.dequantize_linear(a, np.float32(0.02), U8(9))
        b = on.dequantize_linear(b, np.float32(other_scale), U8(9))
        return on.linear(np.concatenate([a, b.T], 1), weights(on, (5, 24)))

    lines = check(layer, integers((4, 8), U8), integers((16, 4), U8))
    assert ("integer_linear" in lines[-1]) == (other_scale == 0.02)


def test_what_integers_cannot_compute_stays_in_floating_point():
    def scales_along_the_sum(on, x):
        return on.linear(on.dequantize_linear(x, np.float32(1)), weights(on, (5, 36), axis=1))

    def maximum_under_a_negative_scale(on, x):
        return on.max_pool(on.dequantize_linear(x.reshape(1, 4, 6, 6), np.float32(-1)), 2)

    for function in scales_along_the_sum, maximum_under_a_negative_scale:
        assert "dequantize" in check(function, integers((4, 36), U8))[0]


def test_weights_that_are_quantized_in_the_graph():
    w = IMAGE.reshape(-1, 48)

    def layer(on, x):
        return on.linear(rounded(on, x, 0.03, S8(3)), rounded(on, w, 0.02, S8(0)))

    assert len(lines := check(layer, w[:4])) == 2
    assert "integer_linear" in lines[1]


def test_a_fused_formula_rounds_once_where_twice_would_do_the_same():
    bf16 = ml_dtypes.bfloat16

    def layer(x):
        return ops.relu((np.float32(1.1) * x.astype(np.float32)).astype(bf16).astype(np.float32))

    x = IMAGE.astype(bf16)
    twice = jitdnn.jit(lambda x: layer(x).astype(bf16).astype(np.float32))
    assert np.array_equal(twice(x), layer(x))
    (equation,) = twice.graph(x).equations
    assert repr(equation.operator.formula).count("Cast") == 1


def test_a_padded_layer_serves_images_of_any_size():
    def layer(on, x):
        x = on.dequantize_linear(x, np.float32(0.02), U8(99))
        return on.conv(x, weights(on, (6, 4, 3, 3)), padding=1, stride=2)

    compiled = jitdnn.jit(lambda x: layer(ops, x))
    for shape in (2, 4, 9, 9), (3, 4, 12, 10), (3, 4, 11, 13), (0, 4, 5, 5):
        x = integers(shape, U8)
        assert np.allclose(compiled(x), layer(Simulated(), x), atol=1e-5)


def test_slices_of_weights_keep_their_own_scales():
    def layer(on, x):
        w = weights(on, (12, 20))[9:2:-2, 4:]
        return on.linear(on.dequantize_linear(x, np.float32(0.02)), w)

    (line,) = check(layer, integers((3, 16), S8))
    assert "integer_linear" in line


def test_a_scale_has_a_gradient():
    q = integers((4, 3), U8)
    gradient = jitdnn.grad(lambda scale: ops.dequantize_linear(q, scale, 7).sum())
    for each in gradient, jitdnn.jit(gradient):
        assert each(np.ones(3, np.float32)).tolist() == (np.int32(q) - 7).sum(0).tolist()


@pytest.mark.parametrize("zero", [U8(100), U8(101)])
def test_an_integer_layers_ties_go_to_even(zero):
    def layer(on, x):
        x, w = (on.dequantize_linear(each, np.float32(1)) for each in (x, np.eye(8, dtype=S8)))
        return on.quantize_linear(on.linear(x, w), np.float32(2), zero)

    check(layer, integers((9, 8), S8), tolerance=0)
