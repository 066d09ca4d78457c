"""Integers in pooling, binary, sum, concat and reorder. Every result here must be exact."""

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, MULTIPLE_SRC, SRC, SRC_0, SRC_1, algorithm, memory, prop_kind
from jitdnn.reference import pooling
from jitdnn.reference.reorder import convert
from tests.check import ISAS, describe, run_guarded
from tests.primitives.test_pooling import EXCLUDE, INCLUDE, MAX, problem
from tests.targets import every_float_target

ENGINE = jitdnn.engine()


def whole_range(desc, seed=0):
    dtype = desc.data_type.numpy_dtype
    limits = np.iinfo(dtype if dtype.kind in "iu" else np.int8)
    rng = np.random.default_rng(seed)
    return rng.integers(limits.min, limits.max, desc.dims, endpoint=True).astype(dtype)


def assert_gives(kind, pd, values, exact):
    dst = run_guarded(kind, pd, values)[DST]
    np.testing.assert_array_equal(dst, convert(exact, dst.dtype))


@pytest.mark.parametrize(
    ("name", "geometry", "tag", "types", "isa"),
    [
        (MAX, (3, 2, 1), "nhwc", ("s8", "s8"), None),
        (MAX, (2, 2), "nchw", ("u8", "u8"), ISAS[-1]),
        (MAX, (2, 2), "nhwc", ("s32", "s32"), None),
        (EXCLUDE, ((2, 3), 1, 1), "nchw", ("s8", "s8"), ISAS[0]),
        (INCLUDE, ((7, 2), 1, 1), "nChw16c", ("u8", "u8"), None),
        (INCLUDE, (2, 2), "nhwc", ("s32", "s32"), None),
        (EXCLUDE, (2, 2), "nhwc", ("u8", "f32"), None),
    ],
)
def test_pooling(name, geometry, tag, types, isa):
    (which, *images, strides, kernel, left, right), named = problem(name, (2, 37, 9, 10), *geometry)
    src, dst = (memory.desc(md.dims, type, tag) for md, type in zip(images, types, strict=True))
    kind, values = jitdnn.pooling_forward, whole_range(src)
    desc = kind.desc(prop_kind.forward_inference, which, src, dst, strides, kernel, left, right)
    assert_gives(kind, describe(kind, desc, isa), {SRC: values}, pooling.forward(values, **named))


def test_pooling_backward_lists_its_types():
    arguments, _ = problem(INCLUDE, (1, 2, 4), 2, dtype="s8")
    with pytest.raises(jitdnn.UnimplementedError, match=r"diff_src s8.* one of bf16 and f16$"):
        describe(jitdnn.pooling_backward, jitdnn.pooling_backward.desc(*arguments))


def binary_pd(types, scales, name="add", other=(3, 5, 21)):
    descs, attr = map(memory.desc, [(3, 5, 21), other, (3, 5, 21)], types), jitdnn.primitive_attr()
    for key, (mask, values) in scales.items():
        attr.set_scales(key, mask, values)
    desc = jitdnn.binary.desc(algorithm[f"binary_{name}"], *descs)
    return describe(jitdnn.binary, desc, attr=attr)


@pytest.mark.parametrize(
    ("types", "name", "other", "scales"),
    [
        (("u8", "s8", "s8"), "add", (3, 5, 21), {SRC_0: (0, [0.5]), SRC_1: (0, [0.25])}),
        (("s8", "f32", "u8"), "subtract", (1, 5, 1), {SRC_1: (2, [0.5, 1, 2, -1, 0])}),
        (("f32", "u8", "f32"), "maximum", (3, 1, 21), {SRC_0: (1, [0.5, 2, 4])}),
        (("s8", "s8", "s8"), "multiply", (3, 5, 21), {}),
    ],
)
def test_binary(types, name, other, scales):
    pd = binary_pd(types, scales, name[:3], other)
    values = {SRC_0: whole_range(pd.src_desc(0)), SRC_1: whole_range(pd.src_desc(1), 1)}
    scaled = []
    for key, value in values.items():
        mask, factors = scales.get(key, (0, [1.0]))
        scaled.append(value * np.reshape(factors, (1, -1, 1) if mask == 2 else (-1, 1, 1)))
    assert_gives(jitdnn.binary, pd, values, getattr(np, name)(*scaled))


@every_float_target
def test_binary_scales_are_data(kernels):
    one, other = (binary_pd(["u8"] * 3, {SRC_0: (0, [scale])}) for scale in (0.3, 7))
    assert one.llvm_ir() == other.llvm_ir()


@pytest.mark.parametrize(
    ("types", "scales", "message"),
    [
        (("u8", "bf16", "u8"), {}, "src_1 bf16.*any mix of f32, s8, u8"),
        (("u8", "u8", "u8"), {SRC_1: (2, [1, 2])}, "got 2 scales.*needs 5"),
        (("u8", "u8", "u8"), {DST: (0, [2])}, "takes them for src_0, src_1"),
    ],
)
def test_binary_refusals(types, scales, message):
    with pytest.raises((jitdnn.UnimplementedError, jitdnn.InvalidArgumentsError), match=message):
        binary_pd(types, scales)


def test_sum_saturates_only_at_the_end():
    srcs = [memory.desc((4, 45), dtype) for dtype in ("u8", "u8", "s8")]
    pd = jitdnn.sum.primitive_desc(srcs[2], [2, -1.5, 0.5], srcs, ENGINE)
    a, b, c = values = [whole_range(md, seed) for seed, md in enumerate(srcs)]
    assert_gives(jitdnn.sum, pd, dict(enumerate(values, MULTIPLE_SRC)), 2.0 * a - 1.5 * b + 0.5 * c)


@pytest.mark.parametrize("dtype", ["u8", "s8"])
def test_concat(dtype):
    srcs = [memory.desc((2, 19, 7), "u8", "nwc"), memory.desc((2, 40, 7), "u8", "ncw")]
    pd = jitdnn.concat.primitive_desc(memory.desc((2, 59, 7), dtype, "any"), 1, srcs, ENGINE)
    values = list(map(whole_range, srcs))
    assert_gives(jitdnn.concat, pd, dict(enumerate(values, MULTIPLE_SRC)), np.hstack(values))


@pytest.mark.parametrize(("dtype", "zero"), [("u8", 128), ("s8", -3)])
def test_quantizing_and_back(dtype, zero):
    real, stored = memory.desc((2, 3, 40), "f32"), memory.desc((2, 3, 40), dtype, "nwc")
    values, scales = whole_range(real), np.array([[0.5], [4], [-0.25]])
    values[0, :, :5] = np.nan, np.inf, -np.inf, 3e38, -1e10
    attr = jitdnn.primitive_attr()
    attr.set_output_scales(2, scales.ravel())
    attr.set_zero_points(DST, 0, [zero])
    pd = jitdnn.reorder.primitive_desc(ENGINE, real, ENGINE, stored, attr)
    assert_gives(jitdnn.reorder, pd, {SRC: values}, values * scales + zero)

    attr, values = jitdnn.primitive_attr(), whole_range(stored)
    attr.set_output_scales(2, 1 / scales.ravel())
    attr.set_zero_points(SRC, 0, [zero])
    pd = jitdnn.reorder.primitive_desc(ENGINE, stored, ENGINE, real, attr)
    assert_gives(jitdnn.reorder, pd, {SRC: values}, (values - np.float64(zero)) / scales)
