"""LLVM's time grows faster than a function's length, so long kernels are many short functions."""

from functools import reduce

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, MULTIPLE_SRC, algorithm, concat, math, memory, ops
from jitdnn.reference import eltwise, rearrange
from tests.check import check

ENGINE, INFERENCE = jitdnn.engine(), jitdnn.prop_kind.forward_inference
DIMS = 3, 21


def md(dims=DIMS, tag=(), dtype="f32"):
    return memory.desc(dims, dtype, tag)


def matmul_then(append, count=1):
    chain, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    for _ in range(count):
        append(chain)
    attr.set_post_ops(chain)
    desc = jitdnn.matmul.desc(md((3, 8)), md((8, 21)), md())
    return jitdnn.matmul.primitive_desc(desc, attr, ENGINE)


def nested(function, count):
    return lambda x: reduce(lambda value, _: function(value), range(count), x)


def gelus(count):
    return matmul_then(lambda chain: chain.append_eltwise(1.25, algorithm.eltwise_gelu_erf), count)


def tanhs(count):
    return matmul_then(lambda chain: chain.append_function(nested(math.tanh, count)))


def additions(count):
    return matmul_then(lambda chain: chain.append_binary(algorithm.binary_add, md()), count)


def summed(count):
    return jitdnn.sum.primitive_desc([1] * count, [md()] * count, ENGINE)


def joined(count):
    return concat.primitive_desc(0, [md((n % 4, 21)) for n in range(count)], ENGINE)


@pytest.mark.parametrize("make", [gelus, tanhs, additions, summed, joined])
def test_code_grows_no_faster_than_the_input_and_its_functions_far_slower(make):
    short, long = (
        [function.count("\n") for function in make(count).llvm_ir().split("define ")]
        for count in (128, 256)
    )
    assert sum(long) < 2.1 * sum(short)
    assert max(long) < 1.25 * max(short)


def test_an_elementary_function_is_written_once_however_often_it_is_used():
    assert tanhs(1000).llvm_ir().count("fdiv") == tanhs(100).llvm_ir().count("fdiv") > 0


def test_a_short_epilogue_stays_in_its_loop_and_an_elementary_function_is_a_call():
    assert "outlined" not in additions(8).llvm_ir()
    assert "outlined" in gelus(1).llvm_ir()


def test_layers_are_a_loop():
    def lines(layers):
        data, weights = md((3, 2, 8)), md((layers, 1, 8, 3, 8))
        direction, none = jitdnn.rnn_direction.unidirectional_left2right, memory.desc()
        kind = jitdnn.gru_forward
        desc = kind.desc(INFERENCE, direction, data, none, weights, weights, none, data, none)
        return kind.primitive_desc(desc, ENGINE).llvm_ir().count("\n")

    assert lines(1000) == lines(10)


def test_a_long_chain_of_activations():
    chain = nested(lambda x: 1.25 * eltwise.forward("gelu_erf", x), 40)
    check(jitdnn.matmul, gelus(40), lambda src, weights: chain(src.astype(float) @ weights))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_and_conditions_pass_between_the_pieces_of_a_function(dtype):
    def function(x, y, library=math):
        is_low, early = x < y, x * y
        late = nested(lambda value: library.tanh(value + y) / 2, 100)(x)
        return library.where(is_low, late, early) + late * x

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, *DIMS)).astype(dtype)
    identity = np.eye(21, dtype=dtype)
    result, pullback = ops.vjp(ops.linear, x, identity, epilogue=(function, y))
    x = x.astype(float)
    slope = (function(x + 1e-6, y, np) - function(x - 1e-6, y, np)) / 2e-6
    np.testing.assert_allclose(result, function(x, y, np), atol=1e-5)
    np.testing.assert_allclose(pullback(np.ones_like(y))[0], slope, atol=1e-5)


@pytest.mark.parametrize("used", [0, 90])
def test_a_function_of_many_tensors_of_any_layout(used):
    def function(x, *operands):
        return reduce(lambda value, operand: operand - value, operands[:used], x)

    rng = np.random.default_rng(0)
    x, *operands = (
        rng.integers(-9, 9, shape).astype(np.float32, order=order)
        for shape, order in [(DIMS, "C"), (DIMS, "F"), *[(DIMS, "C"), ((21,), "C")] * 45]
    )
    result = ops.linear(x, np.eye(21, dtype=np.float32), epilogue=(function, *operands))
    np.testing.assert_array_equal(result, function(x, *operands))


def test_a_sum_of_many_rounds_once_and_works_in_place():
    count, half = 70, md(dtype="f16")
    sources = np.random.default_rng(0).integers(0, 999, (count, *DIMS)).astype(np.float16)
    scales = np.resize([1, -0.5, 0.25], count)
    expected = np.tensordot(scales, sources, 1).astype(np.float16)
    pd = jitdnn.sum.primitive_desc(half, scales, [half] * count, ENGINE)
    jitdnn.sum(pd)({DST: sources[0]} | dict(enumerate(sources, MULTIPLE_SRC)))
    np.testing.assert_array_equal(sources[0], expected)


def test_a_concat_of_many():
    check(concat, joined(100), lambda **pieces: rearrange.concat(list(pieces.values()), axis=0))
