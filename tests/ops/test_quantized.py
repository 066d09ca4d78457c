import pickle
import re

import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.codegen.target import TARGETS
from tests.sweeps import pairwise, slow
from tests.targets import planning_for


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def exact(x, weight, bias=0):
    return x.astype(np.float64) @ weight.dequantize().astype(np.float64).T + bias


def rounded_in_runs(x, run):
    runs = x.reshape(len(x), -1, run)
    scales = abs(runs).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(runs / scales) * scales).reshape(x.shape)


@pairwise
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("group_size", [None, 32, 5])
@pytest.mark.parametrize("zero_points", [False, True])
def test_each_weight_is_within_half_a_step(bits, group_size, zero_points):
    weight = normal(21, 160) + 1
    found = ops.quantize(weight, bits, group_size, zero_points=zero_points).dequantize()
    groups = weight.reshape(21, -1, group_size or 160)
    step = abs(groups).max(-1) / (2 ** (bits - 1) - 1)
    if zero_points:
        step = (groups.max(-1).clip(0) - groups.min(-1).clip(None, 0)) / (2**bits - 1)
    errors = abs(found.reshape(groups.shape) - groups).max(-1)
    assert found.dtype == weight.dtype
    assert (errors <= 0.501 * step).all()
    assert (errors / step).max() > 0.45


@pairwise
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 37])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"), [(70, 2304, None), (33, 96, 32), (5, 75, 25), (1, 7, None)]
)
def test_linear_multiplies_by_the_real_weights(
    bits, zero_points, rows, outputs, inputs, group_size
):
    x, bias = normal(rows, inputs) + 0.5, normal(outputs)
    weight = ops.quantize(
        normal(outputs, inputs, seed=1), bits, group_size, zero_points=zero_points
    )
    limit = 2e-5 * inputs**0.5
    np.testing.assert_allclose(ops.linear(x, weight, bias), exact(x, weight, bias), atol=limit)


@pairwise
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.parametrize(("inputs", "group_size"), [(2304, None), (128, 64), (48, 16)])
def test_quantized_activations_are_multiplied_exactly(bits, zero_points, rows, inputs, group_size):
    # Equal signs give the largest sums, which would show any that saturates.
    x, values = abs(normal(rows, inputs)) + 20, abs(normal(40, inputs, seed=1)) + 20
    weight = ops.quantize(
        values, bits, group_size, zero_points=zero_points, quantize_activations=True
    )
    expected = exact(rounded_in_runs(x, min(group_size or 32, 32)), weight)
    if "Round src" not in ops.kernels(ops.linear, x, weight)[0].explain():
        expected = exact(x, weight)  # This CPU has no instruction that would gain.
    np.testing.assert_allclose(ops.linear(x, weight), expected, rtol=5e-6)


@pytest.mark.parametrize("quantize_activations", [False, True])
def test_a_nan_reaches_only_its_own_row(quantize_activations):
    x = normal(2, 64)
    x[0, 40] = np.nan
    y = ops.linear(x, ops.quantize(normal(8, 64), quantize_activations=quantize_activations))
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1]).all()


def test_jit_fuses_an_epilogue_and_serves_any_number_of_rows():
    weight, bias = ops.quantize(normal(24, 64), 4, 32), normal(24)
    layer = jitdnn.jit(lambda x, weight: np.maximum(ops.linear(x, weight, bias), 0))
    for rows in 2, 5, 6:
        x = normal(rows, 64)
        np.testing.assert_allclose(layer(x, weight), exact(x, weight, bias).clip(0), atol=1e-4)
    assert len(layer.kernels(x, weight)) == 1


def test_the_input_and_the_bias_have_gradients():
    x, weight, bias, dy = normal(3, 20), ops.quantize(normal(6, 20), 4, 10), normal(6), normal(3, 6)
    traced = jitdnn.grad(lambda x, bias: (ops.linear(x, weight, bias) * dy).sum(), (0, 1))
    for dx, db in ops.vjp(ops.linear, x, weight, bias, wrt=(0, 2))[1](dy)[::2], traced(x, bias):
        np.testing.assert_allclose(dx, dy @ weight.dequantize(), atol=1e-5)
        np.testing.assert_allclose(db, dy.sum(0), atol=1e-5)


@pytest.mark.parametrize("zero_points", [False, True])
def test_a_group_of_zeros_stays_zeros(zero_points):
    weight = normal(3, 16)
    weight[1, 8:] = 0
    assert not ops.quantize(weight, 4, 8, zero_points=zero_points).dequantize()[1, 8:].any()


def test_it_takes_the_memory_of_its_bits_and_scales():
    assert ops.quantize(normal(32, 128), 4, 64).nbytes == 32 * 128 // 2 + 32 * 2 * 4


def test_a_pickle_gives_the_same_results():
    weight = ops.quantize(normal(20, 64), 4, 32, zero_points=True, quantize_activations=True)
    x = normal(2, 64)
    assert (ops.linear(x, pickle.loads(pickle.dumps(weight))) == ops.linear(x, weight)).all()


def with_element(value):
    weight = np.ones((3, 8), np.float32)
    weight[2, 5] = value
    return weight


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_element(np.nan),), r"weight\[2, 5\] is nan"),
        ((with_element(-np.inf),), r"weight\[2, 5\] is -inf"),
        ((normal(3, 8), 3), "bits is 3"),
        ((normal(3, 8), 8, 3), "group_size is 3, .* divide the 8 inputs"),
        ((normal(3, 8), 8, 0), "group_size is 0"),
        ((normal(8),), r"shape \(8,\)"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        ops.quantize(*arguments)


def test_only_quantize_makes_them():
    with pytest.raises(TypeError, match=r"made by ops\.quantize"):
        ops.QuantizedWeight()


def test_a_program_reads_them_where_they_are():
    weight, x = ops.quantize(normal(1024, 512), 4, 32), normal(1, 512)
    [kernel] = jitdnn.jit(lambda x: ops.linear(x, weight)).kernels(x)
    for number, name in enumerate(["weights", "scales"]):
        read = weight._constants[list(weight._arrays).index(name)]
        packed = read.packed(kernel.parameters[1 + number].desc).numpy()
        assert np.shares_memory(packed, weight._arrays[name])


def test_layers_with_one_input_are_merged_if_their_formats_agree():
    weights = [ops.quantize(normal(n, 64), 4, 32, zero_points=True) for n in (32, 16, 20)]
    weights.append(ops.quantize(normal(16, 64), 4, 32))
    x, bias = normal(3, 64), normal(16)

    def heads(x):
        ys = [ops.linear(x, w, bias if w is weights[1] else None) for w in weights]
        return [y.max(-1) for y in ys]

    fast = jitdnn.jit(heads)
    np.testing.assert_allclose(fast(x), heads(x), atol=1e-5)
    products = [each for each in fast.kernels(x) if "quantized_product" in each.explain()]
    assert [each.parameters[-1].desc.dims[1] for each in products] == [48, 20, 16]


def test_only_the_rows_that_are_read_are_computed():
    x, weight = normal(6, 64), ops.quantize(normal(24, 64))
    last = jitdnn.jit(lambda x: ops.linear(x, weight)[-1])
    np.testing.assert_allclose(last(x), exact(x, weight)[-1], atol=1e-4)
    assert "mb1ic64oc24" in last.kernels(x)[0].explain()


@pytest.mark.parametrize("bits", [8, 4])
def test_large_and_small_numbers_keep_their_digits(bits):
    for size in np.float32([1e-25, 1e25]):
        x, weight = normal(1, 64) * size, ops.quantize(normal(16, 64) / size, bits)
        np.testing.assert_allclose(ops.linear(x, weight), exact(x, weight), atol=1e-4)


@pairwise
@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "quantize_activations"), [(1, False), (3, True)])
def test_every_target_compiles_it(isa, bits, rows, quantize_activations):
    weight = ops.quantize(normal(40, 128), bits, 32, quantize_activations=quantize_activations)
    with planning_for(TARGETS[isa]):
        [kernel] = ops.kernels(ops.linear, normal(rows, 128), weight)
    has_dots = quantize_activations and isa != "neon"
    assert ("Round src" in kernel.explain()) == has_dots
    assert re.search(r"madd|dpbus|dot\s" if has_dots else r"fmadd|mulps|fmla", kernel.assembly())


@slow
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 32)])
@pytest.mark.parametrize("quantize_activations", [False, True])
def test_several_long_k_blocks_give_equal_bits_on_any_threads(
    bits, group_size, quantize_activations
):
    # Integers with a peak in each run are not changed by rounding.
    x = np.rint(normal(2, 8448) * 20)
    x[:, ::32] = 127
    options = {"zero_points": True, "quantize_activations": quantize_activations}
    weight, found = ops.quantize(normal(2100, 8448), bits, group_size, **options), []
    before = jitdnn.get_num_threads()
    try:
        for threads in 1, 3:
            jitdnn.set_num_threads(threads)
            found.append(ops.linear(x, weight))
    finally:
        jitdnn.set_num_threads(before)
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], exact(x, weight), atol=0.05)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_largest_weights_stay_finite(dtype):
    weight = np.finfo(dtype).max * np.array([[1, -1, 0], [1, -0.3, 0.1]], dtype)
    restored = ops.quantize(weight, zero_points=True).dequantize()
    np.testing.assert_allclose(restored.astype(float), weight, atol=weight.max() / 100)
