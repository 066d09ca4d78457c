"""A few kernels of every family, for run.sh. Under an emulator each takes seconds to compile."""

import mmap
import os

import numpy as np
import pytest

import jitdnn
from jitdnn import memory
from jitdnn.runtime import host
from tests.check import (
    DIRECTIONS,
    check,
    check_convolution,
    check_inner_product,
    check_matmul,
    general_kernels,
)
from tests.ops import test_attention as attention
from tests.primitives import (
    test_combining,
    test_eltwise,
    test_int8,
    test_lrn,
    test_normalization,
    test_pooling,
    test_reorder,
    test_resampling,
    test_rnn,
    test_softmax,
)
from tests.primitives.test_convolution import ANY, LAST
from tests.runtime import test_shortcut, test_threads

EXPECTED = tuple(os.environ["EXPECTED_ISAS"].split())
# The strongest, and those that differ from it only in their dot products.
DOTS = [isa for isa in EXPECTED if EXPECTED[-1].startswith(isa.split("_")[0])]


@pytest.fixture(autouse=True)
def guards_that_qemu_allows(monkeypatch):
    """On x86 it reads past some masked and narrow loads, unlike hardware. Writes still fault."""
    if "sse2" in EXPECTED:
        monkeypatch.setattr("tests.check.GUARD_ACCESS", mmap.PROT_READ)


def test_the_instruction_sets_are_detected():
    assert host.runnable_isas() == EXPECTED
    assert host.host_target().isa == EXPECTED[-1]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_inner_product(direction):
    check_inner_product(direction, (13, 37), 21, ANY)


def test_matmul_in_f64():
    check_matmul((2, 5, 19), (1, 19, 7), (1, 1, 7), dtype="f64")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_convolution(direction):
    check_convolution(direction, (2, 9, 7, 7), 11, 3, 1, 0, 1, tags=LAST)


def test_depthwise_convolution():
    check_convolution("forward", (1, 11, 7, 7), 11, 3, 2, 0, 1, groups=11, tags=LAST)


def test_deconvolution():
    check_convolution("forward", (1, 5, 6), 7, 4, 2, 0, 1, family="deconvolution", tags=ANY)


def test_general_kernels():
    with general_kernels():
        check_matmul((9, 21), (21, 37))
        check_convolution("forward", (1, 5, 7, 9), 11, 3, 1, 0, 1, tags=LAST)


def test_winograd():
    check_convolution("forward", (2, 16, 8, 8), 16, 3, 1, 0, 1, tags=ANY, algorithm="winograd")


@pytest.mark.parametrize("isa", DOTS)
@pytest.mark.parametrize("src", ["u8", "s8"])
def test_int8_inner_product(isa, src):
    test_int8.check_int8(*test_int8.linear_desc((7, 70), 19, (src, "s8", "s32", "s32"), ANY), isa)


@pytest.mark.parametrize("isa", DOTS)
def test_int8_at_the_extremes(isa):
    test_int8.test_sums_are_exact_at_the_extremes(
        isa, lambda dtype: test_int8.linear_desc((1, 8191), 3, dtype)
    )


def test_int8_convolution_with_scales_post_ops_and_zero_points():
    made = test_int8.conv_desc((1, 20, 5, 5), 9, 3, dtype=("u8", "s8", "f32", "s8"), tags=ANY)
    test_int8.check_int8(*made, scaled=True, zero_points={jitdnn.SRC: 131, jitdnn.DST: 5})


@pytest.mark.parametrize("isa", sorted({DOTS[0], DOTS[-1]}))
def test_bf16(isa):
    check_inner_product("forward", (7, 37), 19, ANY, dtype="bf16", isa=isa)


def test_bf16_convolution():
    check_convolution("backward_weights", (2, 9, 8), 11, 3, dtype="bf16", tags=ANY)


@pytest.mark.parametrize("queries", [1, 19])
def test_attention(queries):
    attention.check((queries, 23), (5, 9), mask=(bool, (1, -1, -1)), causal="bottom_right")


def test_lstm():
    test_rnn.check_rnn("lstm", "left2right", 1, 3, 2, 5, 5)


def test_pooling_with_ties_nan_and_infinity():
    test_pooling.test_ties_nan_and_infinity(None)


def test_resampling_with_post_ops():
    test_resampling.test_post_ops()


def test_lrn_with_post_ops():
    test_lrn.test_post_ops()


def test_softmax_in_both_directions():
    test_softmax.test_both_directions((3, 37), "ab", 1, "f32", False, None)


@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_normalization_in_both_directions(kind):
    test_normalization.check_both_directions(kind, (3, 5, 11), "abc", "f32", test_normalization.S)


def test_eltwise_in_both_directions():
    data = memory.desc((3, 37), "f32")
    test_eltwise.check_both("gelu_erf", data, data)


def test_binary_and_sum():
    test_combining.test_nan_passes_through_either_source_in_place("max")
    test_combining.test_sum_in_place()


def test_concat_and_shuffle():
    sources = [memory.desc((3, size), "f32") for size in (5, 14)]
    pd = jitdnn.concat.primitive_desc(1, sources, jitdnn.engine())
    check(jitdnn.concat, pd, lambda **parts: np.concatenate(list(parts.values()), 1))
    test_combining.test_shuffle_deals_out_each_group()


def test_reorder_into_blocks():
    test_reorder.check_reorder((2, 19, 5, 3), "nchw", "nChw8c")


@pytest.mark.parametrize("types", ["f32 bf16", "f32 f16", "f16 f32", "f32 s8", "f32 s32"])
def test_conversions(types):
    test_reorder.test_conversions_round_once_and_saturate(*types.split())


def test_the_fast_call():
    test_shortcut.test_usual_arguments_take_the_shortcut(np.asarray, "f32", np.float32)
    test_shortcut.test_no_reference_is_kept_or_lost()


def test_threads_give_the_same_bits():
    before, results = jitdnn.get_num_threads(), set()
    for count in 1, 2, 7, 3, before:
        jitdnn.set_num_threads(count)
        results.add(test_threads.multiply())
    [result] = results
    expected = np.float64(test_threads.X) @ test_threads.W.T
    assert np.allclose(np.frombuffer(result, np.float32), expected.ravel(), rtol=1e-5)
