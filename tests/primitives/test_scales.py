"""oneDNN 3's attributes: scales and zero points that each call gives."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitdnn
from jitdnn import (
    ATTR_SCALES,
    ATTR_ZERO_POINTS,
    BIAS,
    DST,
    MULTIPLE_SRC,
    RUNTIME_DIM_VAL,
    SRC,
    SRC_1,
    WEIGHTS,
    InvalidArgumentsError,
    UnimplementedError,
    algorithm,
    fpmath_mode,
    matmul,
    memory,
    reorder,
)
from jitdnn.reference import convolution, deconvolution, softmax
from jitdnn.reference.compare import TOLERANCE, is_rounded_to_nearest, relative_error
from tests.check import desc_of, describe, general_kernels, run_guarded
from tests.sweeps import slow

ENGINE, INFERENCE = jitdnn.engine(), jitdnn.prop_kind.forward_inference
RANGES = {"s4": (-8, 7), "u4": (0, 15), "s8": (-128, 127), "u8": (0, 255), "s32": (-99, 99)}
md = memory.desc


class Given(NamedTuple):
    mask: int = 0
    groups: tuple = ()
    dtype: str = ""


def attributes(scales=(), zero_points=(), mode=fpmath_mode.strict, post_ops=False):
    attr = jitdnn.primitive_attr()
    attr.set_fpmath_mode(mode, apply_to_int=True)
    for key, (mask, groups, dtype) in dict(scales).items():
        attr.set_scales(key, mask, groups, dtype or "f32")
    for key, (mask, groups, dtype) in dict(zero_points).items():
        attr.set_zero_points(key, mask, groups, dtype or "s32")
    if post_ops:
        ops = jitdnn.post_ops()
        ops.append_eltwise(1, algorithm.eltwise_linear, 2, 1)
        attr.set_post_ops(ops)
    return attr


def drawn(pd):
    rng, values = np.random.default_rng(0), {}
    for key in pd.inputs:
        desc = desc_of(pd, key)
        if bounds := RANGES.get(desc.data_type.name):
            array = rng.integers(*bounds, desc.dims, endpoint=True)
        else:
            array = rng.uniform(0.5 if key & ATTR_SCALES else -1, 1, desc.dims)
        values[key] = array.astype(desc.data_type.numpy_dtype)
    if ATTR_SCALES | WEIGHTS in values and pd.dst_desc().data_type.itemsize == 1:
        values[ATTR_SCALES | WEIGHTS] /= 1024  # Or most results would saturate.
    return values


def check(kind, make_pd, compute, scales=(), zero_points=(), post_ops=False, scales_result=False):
    """`compute` takes the real numbers that the inputs stand for, by their keys."""
    pd = make_pd(attributes(scales, zero_points, post_ops=post_ops))
    values = drawn(pd)

    def spread(base, entries, key, neutral):
        if key not in entries:
            return neutral
        (mask, groups, _), dims = entries[key], desc_of(pd, key).dims
        groups = (1,) * (len(dims) - len(groups)) + groups
        counts = [size // groups[dim] if mask >> dim & 1 else 1 for dim, size in enumerate(dims)]
        array = values[base | key].astype(float).reshape(counts)
        for dim, group in enumerate(groups):
            array = array.repeat(group, dim)
        return array

    def scale(key):
        return spread(ATTR_SCALES, scales, key, 1)

    def zero(key):
        return spread(ATTR_ZERO_POINTS, zero_points, key, 0)

    real = {key: values[key].astype(float) - zero(key) for key in values}
    if scales_result:
        expected = compute(real) * scale(SRC)
    else:
        expected = compute({key: each * scale(key) for key, each in real.items()})
    expected = (2 * expected + 1 if post_ops else expected) / scale(DST) + zero(DST)
    actual, dtype = run_guarded(kind, pd, values)[DST], pd.dst_desc().data_type.name
    if dtype in RANGES:
        expected = expected if dtype == "s32" else expected.clip(*RANGES[dtype])
        assert is_rounded_to_nearest(actual, expected), pd.explain()
        assert len(np.unique(actual)) > min(4, actual.size // 4)
    else:
        assert relative_error(actual, expected) <= TOLERANCE[dtype], pd.explain()
    return pd


def check_matmul(src, weights, dst_type="f32", **given):
    dims = np.matmul(np.zeros(src.dims), np.zeros(weights.dims)).shape
    bias = md((1,) * (len(dims) - 1) + dims[-1:], "f32")
    desc = matmul.desc(src, weights, bias, md(dims, dst_type))
    return check(
        matmul,
        lambda attr: describe(matmul, desc, attr=attr),
        lambda x: x[SRC] @ x[WEIGHTS] + x[BIAS],
        **given,
    )


def check_inner_product(src, weights, dst_type="f32", **given):
    kind, (batch, *_), (outputs, *_) = jitdnn.inner_product_forward, src.dims, weights.dims
    desc = kind.desc(INFERENCE, src, weights, md((outputs,), "f32"), md((batch, outputs), dst_type))
    return check(
        kind,
        lambda attr: describe(kind, desc, attr=attr),
        lambda x: x[SRC].reshape(batch, -1) @ x[WEIGHTS].reshape(outputs, -1).T + x[BIAS],
        **given,
    )


def check_reorder(src, dst, **given):
    def make_pd(attr):
        return reorder.primitive_desc(ENGINE, src, ENGINE, dst, attr)

    return check(reorder, make_pd, lambda x: x[SRC], **given)


def convolving(kind, src, weights, dst):
    direct = algorithm[f"{kind.__name__.removesuffix('_forward')}_direct"]
    bias, ones = md(dst.dims[1:2], "f32"), (1, 1)
    return kind.desc(INFERENCE, direct, src, weights, bias, dst, ones, ones, ones)


# The order of the arithmetic, in each primitive.


def test_int8_matmul_scales_then_adds_the_bias_then_divides_by_dst():
    check_matmul(
        md((2, 5, 24), "u8"),
        md((1, 24, 19), "s8"),
        "s8",
        scales={SRC: Given(0b011), WEIGHTS: Given(0b100), DST: Given()},
        zero_points={SRC: Given(), WEIGHTS: Given(0b100, dtype="s8"), DST: Given()},
        post_ops=True,
    )


@pytest.mark.parametrize(("dst", "depth"), [("f16", 16), ("bf16", 2500), ("s32", 16)])
def test_common_scales_and_results_that_are_not_bytes(dst, depth):
    scales = {SRC: Given(), WEIGHTS: Given()}
    check_matmul(md((3, depth), "s8"), md((depth, 9), "s8"), dst, scales=scales)


def test_inner_product():
    scales = {SRC: Given(), WEIGHTS: Given(1, dtype="bf16"), DST: Given(2)}
    zero_points = {SRC: Given(2), DST: Given()}
    check_inner_product(
        md((3, 16), "s8"), md((9, 16), "s8", "any"), scales=scales, zero_points=zero_points
    )


@pytest.mark.parametrize(
    ("reference", "groups", "zero_mask"),
    [(convolution, (), 0), (convolution, (2,), 2), (deconvolution, (2,), 0)],
)
def test_convolutions(reference, groups, zero_mask):
    kind = getattr(jitdnn, f"{reference.__name__.rpartition('.')[2]}_forward")
    count = groups[0] if groups else 1
    dims = (2, 16, 5, 5), (*groups, 12 // count, 16 // count, 3, 3), (2, 12, 5, 5)
    descs = (md(each, dtype, "any") for each, dtype in zip(dims, ("u8", "s8", "s8"), strict=True))
    desc, geometry = convolving(kind, *descs), convolution.Geometry(*dims, (1, 1), (0, 0), (1, 1))
    check(
        kind,
        lambda attr: describe(kind, desc, attr=attr),
        lambda x: reference.forward(x[SRC], x[WEIGHTS], x[BIAS], geometry=geometry),
        scales={SRC: Given(zero_mask // 2), WEIGHTS: Given(3 if groups else 1), DST: Given()},
        zero_points={SRC: Given(zero_mask), DST: Given(2)},
    )


def test_binary_and_concat_scale_each_source():
    a, b = md((3, 10), "s8"), md((1, 10), "u8")
    desc = jitdnn.binary.desc(algorithm.binary_sub, a, b, md(a.dims, "f32"))
    check(
        jitdnn.binary,
        lambda attr: describe(jitdnn.binary, desc, attr=attr),
        lambda x: x[SRC] - x[SRC_1],
        scales={SRC: Given(), SRC_1: Given(2)},
    )
    check(
        jitdnn.concat,
        lambda attr: jitdnn.concat.primitive_desc(md((6, 10), "f32"), 0, [a, a], ENGINE, attr),
        lambda x: np.concatenate([x[MULTIPLE_SRC], x[MULTIPLE_SRC + 1]]),
        scales={MULTIPLE_SRC + 1: Given()},
    )


def test_softmax_and_layer_norm_apply_the_scale_of_src_to_their_result():
    given = {"scales": {SRC: Given(), DST: Given()}, "scales_result": True, "post_ops": True}
    src, dst = md((3, 20), "s8"), md((3, 20), "f32")
    kind = jitdnn.logsoftmax_forward
    desc = kind.desc(INFERENCE, src, 1, dst)
    check(
        kind,
        lambda attr: describe(kind, desc, attr=attr),
        lambda x: softmax.forward(x[SRC], axis=1, is_log=True),
        **given,
    )
    kind = jitdnn.layer_normalization_forward
    desc = kind.desc(INFERENCE, src, None, 0.0, 0, dst_desc=dst)
    check(
        kind,
        lambda attr: describe(kind, desc, attr=attr),
        lambda x: (x[SRC] - x[SRC].mean(1, keepdims=True)) / x[SRC].std(1, keepdims=True),
        **given,
    )


def test_reorder_by_groups():
    check_reorder(
        md((12, 20), "u4", "ba"),
        md((12, 20), "s8", "aB8b"),
        scales={SRC: Given(3, (4, 1), "f16"), DST: Given(3, (3, 5))},
        zero_points={SRC: Given(3, (6, 2), "u4"), DST: Given(1)},
    )


# Weights that are scaled as they are read.

BY_32 = Given(3, (32, 1))


@pytest.mark.parametrize(
    ("rows", "src", "weights", "layout", "scales", "zero_points"),
    [
        (1, "f32", "s4", "any", BY_32, None),
        (3, "bf16", "u4", "ab", BY_32, Given(3, (32, 1), "u4")),
        (40, "f32", "u4", "ba", Given(3, (16, 2), "f16"), Given(3, (48, 1), "u8")),
        (2, "f32", "s8", "any", Given(2), None),
        (2, "f16", "u8", "ab", None, Given()),
        (2, "u8", "s8", "AB3a2b", Given(1, (8, 1)), Given(2)),
    ],
)
def test_integer_weights_are_decoded_in_the_kernel(rows, src, weights, layout, scales, zero_points):
    pd = check_matmul(
        md((rows, 96), src),
        md((96, 22), weights, layout),
        scales={WEIGHTS: scales} if scales else {},
        zero_points={WEIGHTS: zero_points} if zero_points else {},
    )
    assert "real_weights" not in pd.explain()
    if layout == "any":
        assert pd.weights_desc().tag == f"BA16b{8 if weights == 's4' else 4}a"
        assert "words_weights" not in pd.explain()


@pytest.mark.parametrize(
    ("weights", "depth", "group"), [("s4", 15, 5), ("f32", 8, 1), ("s4", 0, 1)]
)
def test_groups_that_are_not_whole_words(weights, depth, group):
    scales = {WEIGHTS: Given(3, (group, 1))}
    check_matmul(md((2, depth), "f32"), md((depth, 7), weights, "any"), scales=scales)


@pytest.mark.parametrize("batches", [1, 2])
def test_integer_source_with_grouped_scales_in_batches(batches):
    check_matmul(
        md((2, 3, 32), "s8"),
        md((batches, 32, 18), "s4", "any"),
        "s32",
        scales={SRC: Given(7, (1, 16)), WEIGHTS: Given(7, (8, 1))},
        zero_points={SRC: Given(2)},
    )


@pytest.mark.parametrize(
    ("features", "layout", "scales"),
    [
        ((64,), "any", Given(3, (1, 32))),
        ((4, 2, 3), "acdb", Given(1)),
        ((4, 2, 4), "any", Given(3)),
    ],
)
def test_weight_only_inner_product(features, layout, scales):
    src, weights = md((2, *features), "f32"), md((17, *features), "s4", layout)
    check_inner_product(src, weights, scales={WEIGHTS: scales}, post_ops=True)


@slow
@pytest.mark.parametrize("seed", range(200))
def test_random_quantized_products(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def given(dims, *types):
        mask = int(rng.integers(8))
        divisors = ([n for n in range(1, size + 1) if size % n == 0] for size in dims[1:])
        groups = tuple(
            pick(*each) if mask >> dim & 1 else 1 for dim, each in enumerate(divisors, 1)
        )
        return Given(mask, groups, pick(*types))

    batch, depth = pick(1, 3), pick(1, 6, 8, 32, 96, 1280)
    src = md((batch, pick(1, 2, 7, 50), depth), pick("f32", "bf16", "u8", "s8"), pick("abc", "cab"))
    types = ("s8", "s4", "u4") if src.data_type.itemsize == 1 else ("s8", "u8", "s4", "u4")
    layout = pick("any", "any", "abc", "acb", "aCB8c2b")
    weights = md((pick(1, batch), depth, pick(1, 5, 16, 40)), pick(*types), layout)
    scales, zero_points = {}, {}
    for key, desc in (SRC, src), (WEIGHTS, weights):
        if rng.random() < 0.7:
            scales[key] = given(desc.dims, "f32", "f16")
        if rng.random() < 0.5 and desc.data_type.name in RANGES:
            zero_points[key] = given(desc.dims, "s32", "u8", "s4")
    check_matmul(src, weights, scales=scales, zero_points=zero_points)


# Sizes and values that change from call to call.


def test_rows_share_a_general_kernel_with_the_specialised_bits():
    def product(rows):
        desc = matmul.desc(md((rows, 64), "f32"), md((64, 20), "s4", "any"), md((rows, 20), "f32"))
        return describe(matmul, desc, attr=attributes({SRC: Given(1), WEIGHTS: BY_32}))

    specialised = product(5)
    with general_kernels():
        general, other = product(5), product(7)
    assert general.__lowered__.kernel == other.__lowered__.kernel
    results = [run_guarded(matmul, pd, drawn(pd))[DST] for pd in (specialised, general)]
    assert_array_equal(*results)


def test_run_time_dims_size_the_scales_and_a_pickle_keeps_the_attributes():
    unknown = md((RUNTIME_DIM_VAL, RUNTIME_DIM_VAL), "f32", "ab")
    attr = jitdnn.primitive_attr()
    attr.set_scales_mask(WEIGHTS, 2)
    pd = matmul.primitive_desc(matmul.desc(unknown, unknown, unknown), attr, ENGINE)
    product = pickle.loads(pickle.dumps(matmul(pd)))
    for columns in 5, 7:
        scales, dst = np.arange(columns, dtype=np.float32), np.empty((2, columns), np.float32)
        args = {SRC: np.ones((2, 3), np.float32), WEIGHTS: np.ones((3, columns), np.float32)}
        product(args | {DST: dst, ATTR_SCALES | WEIGHTS: scales})
        assert_array_equal(dst, [3 * scales] * 2)
    with pytest.raises(InvalidArgumentsError, match=r"weights_scales has dims \(6,\)"):
        product(args | {DST: dst, ATTR_SCALES | WEIGHTS: scales[:6]})


def test_any_value_is_safe():
    desc = matmul.desc(md((4, 16), "u8"), md((16, 8), "s8"), md((4, 8), "s8"))
    each = dict.fromkeys((SRC, WEIGHTS, DST), Given())
    pd = describe(matmul, desc, attr=attributes(each, each))
    for scale, zero, expected in (np.nan, 2**31 - 1, 0), (0, -(2**31), 0), (1, 2**31 - 1, 127):
        values = drawn(pd) | {ATTR_SCALES | key: np.float32([scale]) for key in each}
        values[ATTR_ZERO_POINTS | DST] = np.int32([zero])
        if scale != 1:
            values[ATTR_ZERO_POINTS | SRC] = values[ATTR_ZERO_POINTS | WEIGHTS] = np.int32([zero])
        assert (run_guarded(matmul, pd, values)[DST] == expected).all()


def test_scales_may_be_flat_but_not_transposed():
    src, dst, attr = np.ones((4, 3), np.float32), np.empty((4, 3), np.float32), attributes()
    attr.set_scales(SRC, 3, groups=(2, 1))
    copy = reorder(memory.from_numpy(src), memory.from_numpy(dst), attr)
    assert desc_of(copy.get_primitive_desc(), ATTR_SCALES | SRC) == md((2, 3), "f32")
    for number, shape in enumerate([(2, 3), (6,), (1, 2, 3)]):
        scales = np.arange(number, number + 6, dtype=np.float32).reshape(shape)
        for wrap in np.asarray, memory.from_numpy:
            dst[:] = -1
            copy({SRC: src, DST: dst, ATTR_SCALES | SRC: wrap(scales)})
            assert_array_equal(dst, scales.reshape(2, 3).repeat(2, 0))
    for wrong in np.ones((3, 2), np.float32), np.ones(12, np.float32)[::2], scales.ravel()[:5]:
        for wrap in np.asarray, memory.from_numpy:
            with pytest.raises(InvalidArgumentsError, match="src_scales has dims"):
                copy({SRC: src, DST: dst, ATTR_SCALES | SRC: wrap(wrong)})
    with pytest.raises(InvalidArgumentsError, match=r"src_scales is missing.*ATTR_SCALES \| SRC"):
        copy({SRC: src, DST: dst})


# Refusals.


def test_the_last_setting_for_an_argument_holds():
    attr = jitdnn.primitive_attr()
    attr.set_zero_points(SRC, 0, [3])
    attr.set_zero_points_mask(SRC, 2)
    attr.set_scales(WEIGHTS, 3, (32, 1), "f16")
    assert repr(attr) == "primitive_attr(scales:'weights:3:f16:32x1;';zero_points:'src:2:s32;';)"
    assert (attr.get_zero_points(SRC), attr.get_scales(WEIGHTS)) == ((2, []), (3, []))
    attr.set_zero_points(SRC, 0, [0])
    assert "zero_points" not in repr(attr)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("set_scales", (WEIGHTS, 3, (5, 1), "f32"), "has 16 along dim 0, which 5 does not divide"),
        ("set_scales", (WEIGHTS, 2, (8, 1), "f32"), "needs bit 0 of the mask"),
        ("set_scales", (WEIGHTS, 3, (1, 8, 1), "f32"), "has fewer dims"),
        ("set_scales", (WEIGHTS, 3, (0, 1), "f32"), "groups must be whole numbers from 1 up"),
        ("set_scales", (WEIGHTS, 3, (8, 1)), "if those were groups, give a data type"),
        ("set_zero_points", (WEIGHTS, 3, (8, 1)), "if those were groups, give a data type"),
        ("set_scales", (WEIGHTS, 0, (), "s8"), "the type s8, but expected one of f32, bf16, f16"),
        ("set_scales_mask", (WEIGHTS, 4), "has no such dim"),
        ("set_scales_mask", (WEIGHTS, -1), "a mask from 0 up"),
        ("set_scales_mask", (BIAS, 0), "scales for BIAS, but it takes them for src, weights, dst"),
        ("set_zero_points_mask", (SRC, 0), "src is f32, but only integers have zero points"),
        ("set_fpmath_mode", (fpmath_mode.bf16,), "apply_to_int=True"),
        ("set_fpmath_mode", ("bf16",), "expected an fpmath_mode"),
    ],
)
def test_matmul_refuses(method, arguments, message):
    def create():
        attr = attributes()
        getattr(attr, method)(*arguments)
        desc = matmul.desc(md((2, 16), "f32"), md((16, 4), "s8"), md((2, 4), "f32"))
        describe(matmul, desc, attr=attr)

    with pytest.raises(jitdnn.error, match=message):
        create()


def test_other_primitives_refuse_what_they_cannot_do():
    image, kind = md((1, 4, 3, 3), "f32"), jitdnn.convolution_forward
    desc = convolving(kind, image, md((2, 2, 2, 3, 3), "f32"), image)
    with pytest.raises(UnimplementedError, match="scales of src vary along dim 1"):
        describe(kind, desc, attr=attributes({SRC: Given(2)}))
    with pytest.raises(UnimplementedError, match="need the mask 0 or 3"):
        describe(kind, desc, attr=attributes({WEIGHTS: Given(1)}))
    kind = jitdnn.softmax_forward
    with pytest.raises(UnimplementedError, match="their mask must be 0"):
        describe(kind, kind.desc(INFERENCE, image, 1), attr=attributes({SRC: Given(2)}))
    with pytest.raises(UnimplementedError, match="takes them for no argument"):
        jitdnn.sum.primitive_desc([1], [image], ENGINE, attributes({MULTIPLE_SRC: Given()}))
    with pytest.raises(UnimplementedError, match="4 bits are only for reorder"):
        jitdnn.concat.primitive_desc(0, [md((2,), "s4")] * 2, ENGINE)
