from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitdnn
from jitdnn import BIAS, DST, SRC, WEIGHTS, memory
from jitdnn.reference import inner_product, matmul
from tests.check import (
    DOT_ISAS,
    convolution_desc,
    desc_of,
    describe,
    inner_product_desc,
    run_guarded,
)
from tests.primitives.test_convolution import ANY, LAST, PLAIN, problems
from tests.sweeps import pairwise
from tests.targets import every_target, typical

every_isa = pytest.mark.parametrize("isa", DOT_ISAS)


def matmul_desc(m, k, n, dtype, batch=()):
    dims = (*batch, m, k), (*[1] * len(batch), k, n), (*batch, 1, n), (*batch, m, n)
    return jitdnn.matmul, jitdnn.matmul.desc(*map(memory.desc, dims, dtype)), matmul.forward


def linear_desc(src, outputs, dtype, tags=PLAIN):
    return *inner_product_desc("forward", src, outputs, tags, dtype), inner_product.forward


def conv_desc(*problem, **options):
    return convolution_desc("forward", *problem, algorithm="auto", **options)


def integers(desc, rng):
    low = 0 if desc.data_type.name == "u8" else -128
    return rng.integers(low, low + 256, desc.dims).astype(desc.data_type.numpy_dtype)


def check_int8(kind, desc, reference, isa=None, scaled=False, zero_points=(), plan=None):
    """Exact without scales. With them, as DNNL does it: in f32, and rounded once."""
    rng, attr, dst = np.random.default_rng(0), jitdnn.primitive_attr(), desc.dst_desc
    axis = dst.ndims - 1 if kind is jitdnn.matmul else 1
    scales = np.float32(
        2.0 ** rng.integers(-14, -9, [n if d == axis else 1 for d, n in enumerate(dst.dims)])
    )
    if scaled:
        ops = jitdnn.post_ops()
        ops.append_sum(0.5)
        ops.append_eltwise(1, jitdnn.algorithm.eltwise_relu, 0.25)
        attr.set_post_ops(ops)
        attr.set_output_scales(1 << axis, scales.ravel())
    zeros = dict.fromkeys([SRC, WEIGHTS, DST], 0) | dict(zero_points)
    for key, value in zeros.items():
        attr.set_zero_points(key, 0, [value])
    pd = describe(kind, desc, isa, attr, plan)
    values = {key: integers(desc_of(pd, key), rng) for key in (*pd.inputs, DST)}
    result = run_guarded(kind, pd, values)[DST]

    src, weights = (np.float64(values[key]) - zeros[key] for key in (SRC, WEIGHTS))
    expected = reference(src=src, weights=weights, bias=values.get(BIAS))
    if scaled:
        expected = expected * scales + 0.5 * values[DST]
        expected = np.where(expected > 0, expected, expected / 4)
    expected = expected + zeros[DST]
    if result.dtype != np.float32:
        expected = np.rint(expected).clip(np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
    assert np.allclose(result, expected, 3e-7 * (result.dtype == np.float32), 0), pd.explain()
    return pd


@pairwise
@every_isa
@pytest.mark.parametrize("src", ["u8", "s8"])
@pytest.mark.parametrize(
    "make",
    [
        partial(linear_desc, (13, 72), 40, tags=ANY),
        partial(linear_desc, (1, 131), 7),
        partial(conv_desc, (2, 20, 9, 9), 35, 3, 1, 0, 1, tags=ANY),
    ],
    ids=["panels", "dot products", "convolution"],
)
def test_every_instruction_set(isa, src, make):
    check_int8(*make(dtype=(src, "s8", "s32", "s32")), isa)


@every_isa
@pytest.mark.parametrize(
    "make",
    [
        partial(linear_desc, (7, 8191), 20),
        partial(conv_desc, (1, 2, 1100), 2, 1025, groups=2),
        partial(conv_desc, (1, 3, 9, 9), 8, 7),
    ],
    ids=["long", "one channel", "summed in f32"],
)
def test_sums_are_exact_at_the_extremes(isa, make):
    kind, desc, _ = make(dtype=("u8", "s8", "s32", "s32"))
    pd = describe(kind, desc, isa)
    values = {
        key: np.full(desc_of(pd, key).dims, n, desc_of(pd, key).data_type.numpy_dtype)
        for key, n in {SRC: 255, WEIGHTS: -128, BIAS: 1}.items()
    }
    terms = values[WEIGHTS].size // values[BIAS].size
    assert (run_guarded(kind, pd, values)[DST] == 1 - 255 * 128 * terms).all()


@pytest.mark.parametrize("dst", ["f32", "s32", "s8", "u8"])
@pytest.mark.parametrize(
    "make",
    [
        partial(linear_desc, (70, 2500), 90, tags=ANY),
        partial(linear_desc, (2, 6, 5, 5), 20),
        partial(matmul_desc, 9, 33, 21, batch=(2,)),
        partial(conv_desc, (2, 260, 6, 6), 24, 3, 1, 0, 1, tags=LAST),
        partial(conv_desc, (2, 9, 5, 6), 7, 4, 2, 0, 1, family="deconvolution"),
    ],
    ids=["long", "spatial", "matmul", "convolution", "deconvolution"],
)
def test_scales_post_ops_and_zero_points(dst, make):
    zero_points = {SRC: 131, WEIGHTS: -3, DST: 5} if dst == "s8" else {}
    check_int8(*make(dtype=("u8", "s8", "f32", dst)), scaled=True, zero_points=zero_points)


@settings(max_examples=25)
@given(problems(), st.data())
def test_random_convolutions(problem, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    dtype = one_of("u8", "s8"), "s8", one_of("s32", "s8", "f32"), one_of("s32", "f32", "u8")
    made = conv_desc(*problem[0], **problem[1], dtype=dtype, tags=one_of(ANY, PLAIN, LAST))
    check_int8(*made, one_of(*DOT_ISAS), one_of(False, True), one_of({}, {}, {SRC: 100}))


@every_target
def test_other_scales_and_zero_points_compile_nothing(kernels):
    kind, desc, _ = linear_desc((4, 16), 8, ("u8", "s8", "s32", "u8"))

    for number in 3, 7:
        attr = jitdnn.primitive_attr()
        attr.set_output_scales(2, [number / 8] * 8)
        attr.set_zero_points(SRC, 0, [number])
        kind(describe(kind, desc, attr=attr))
    assert len(kernels) == 1


@pytest.mark.parametrize(
    ("isa", "src", "instruction"),
    [
        ("sse2", "u8", "pmaddwd"),
        ("avx2", "u8", "vpmaddwd"),
        ("avx512", "s8", "vpmaddwd"),
        ("avx2_vnni", "u8", "vpdpbusd"),
        ("avx512_vnni", "u8", "vpdpbusd"),
        ("avx512_vnni", "s8", "vpdpwssd"),
        ("avx512_bf16", "bf16", "vdpbf16ps"),
        ("neon", "u8", "smlal"),
        ("neon_dot", "s8", "sdot"),
        ("neon_bf16", "u8", "usdot"),
        ("neon_bf16", "bf16", "bfdot"),
    ],
)
def test_each_instruction_is_in_a_loop_without_spills(isa, src, instruction):
    dtype = src if src == "bf16" else (src, "s8", "s32", "u8")
    pd = typical(*linear_desc((96, 256), 128, dtype, ANY)[:2], isa)
    assert instruction in pd.assembly()
    assert pd.hot_loops()
    assert not any(loop.spills for loop in pd.hot_loops())


@pytest.mark.parametrize(
    ("dtype", "set_up", "message"),
    [
        (("u8", "u8", "s32", "s32"), None, "weights u8.*all f64.*src u8 or s8 with weights s8"),
        (("f16", "bf16", "f32", "f32"), None, "one of bf16 and f16"),
        (None, ("set_output_scales", 2, [1, 2]), r"2 output scales with the mask 2.*needs 8"),
        (None, ("set_zero_points", SRC, 2, [1]), r"1 zero points with the mask 2.*needs 16"),
        (None, ("set_zero_points", SRC, 0, [300]), "zero point 300.*at most 255"),
        (None, ("set_zero_points", SRC, 0, [0.5]), "expected integers"),
        (None, ("set_zero_points", BIAS, 0, [1]), "takes them for src, weights, dst"),
        (None, ("set_scales", SRC, 0, [2]), "each call must give them"),
        ("f32", ("set_zero_points", SRC, 0, [1]), "only integers have zero points"),
    ],
)
def test_bad_types_and_attributes_are_explained(dtype, set_up, message):
    def create():
        attr = jitdnn.primitive_attr()
        if set_up:
            getattr(attr, set_up[0])(*set_up[1:])
        describe(*linear_desc((4, 16), 8, dtype or ("u8", "s8", "s32", "s8"))[:2], attr=attr)

    with pytest.raises(jitdnn.error, match=message):
        create()
