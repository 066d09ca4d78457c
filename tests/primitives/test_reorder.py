import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitdnn
from jitdnn import FROM, TO, memory, reorder
from jitdnn.reference.reorder import convert
from tests.check import ISAS, check, engine_for
from tests.strategies import layouts
from tests.sweeps import examples

TYPES = ["f32", "f64", "f16", "bf16", "s32", "s8", "u8"]
ENGINE = jitdnn.engine()


def check_reorder(dims, source, target, types=("f32", "f32"), isa=None):
    src, dst = memory.desc(dims, types[0], source), memory.desc(dims, types[1], target)
    with engine_for(isa) as engine:
        pd = reorder.primitive_desc(engine, src, engine, dst)
    check(reorder, pd, lambda src: convert(src, dst.data_type.numpy_dtype))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("dims", "source", "target"),
    [
        ((1,), "a", "a"),
        ((100_003,), "a", "a"),
        ((301, 203), "ab", "ba"),
        ((2, 3, 19, 21), "nchw", "nhwc"),
        ((2, 3, 19, 21), "nhwc", "nchw"),
        ((3, 70, 9, 9), "nchw", "nChw16c"),
        ((1, 17, 9, 5), "nChw16c", "nChw8c"),
        ((35, 20, 3, 3), "oihw", "OIhw4i16o4i"),
        ((35, 20, 3, 3), "OIhw16i16o", "hwio"),
        ((7, 11), "Ab3a", "AB4a5b"),
        ((0, 5), "ab", "Ba8b"),
    ],
)
def test_layouts(dims, source, target, isa):
    check_reorder(dims, source, target, isa=isa)


@examples(60)
@given(st.data())
def test_random_layouts_and_types(data):
    dims = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 36]), min_size=1, max_size=4)))
    source, target = (data.draw(layouts(dims, is_input, False)) for is_input in (True, False))
    types = [data.draw(st.sampled_from(["f32", "f32", "f32", *TYPES])) for _ in range(2)]
    check_reorder(dims, source, target, types, data.draw(st.sampled_from(ISAS)))


def awkward_values(dtype):
    """Every value of a small type; for a wide one, the ties and ends of the small ones."""
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    brains = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    ties = np.concatenate([(grid[1:] + grid[:-1]) / 2 for grid in (halves, brains)])
    ends = [0, 65519, 65520, 2**24 + 1, 2**31 - 1, 2**31, 3.4e38, 1e300, 5e-324, np.inf, np.nan]
    values = np.concatenate([ties, ties * (1 + 2e-7), ties * (1 + 1e-12), np.arange(600) / 2, ends])
    return convert(np.concatenate([values, -values]), dtype)


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.parametrize("target", TYPES)
def test_conversions_round_once_and_saturate(source, target):
    src = awkward_values(memory.data_type[source].numpy_dtype)
    dst = np.empty(len(src), memory.data_type[target].numpy_dtype)
    reorder(memory.from_numpy(src), memory.from_numpy(dst))({FROM: src, TO: dst})
    with np.errstate(invalid="ignore"):
        actual, expected = dst.astype(np.float64), convert(src, dst.dtype).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def test_gaps_are_left_untouched():
    values = np.arange(24, dtype=np.float32).reshape(2, 2, 3, 2)
    storage = np.full(200, -1, np.float32)
    dst = memory(memory.desc(values.shape, "f32", (48, 100, 8, 3)), ENGINE, storage)
    src = memory.from_numpy(values)
    reorder(src, dst).execute(jitdnn.stream(ENGINE), src, dst)
    expected = np.full(200, -1.0)
    for index in np.ndindex(values.shape):
        expected[np.dot(index, (48, 100, 8, 3))] = values[index]
    np.testing.assert_array_equal(storage, expected)


@pytest.mark.parametrize(("size", "offset"), [(3, 8), (8, 0), (5, 16)])
def test_a_blocked_submemory_leaves_the_rest_of_its_parent(size, offset):
    parent = memory(memory.desc((2, 21, 3), "f32", "nCw8c"), ENGINE)
    parent.write(np.full((2, 21, 3), 7, np.float32))
    part = parent.get_desc().submemory_desc((2, size, 3), (0, offset, 0))
    src = np.ones((2, size, 3), np.float32)
    pd = reorder.primitive_desc(ENGINE, memory.desc(src.shape, "f32"), ENGINE, part)
    reorder(pd)({FROM: src, TO: parent})
    expected = np.full((2, 21, 3), 7.0)
    expected[:, offset : offset + size] = 1
    np.testing.assert_array_equal(parent.numpy(), expected)


@pytest.mark.parametrize(
    ("dst", "message"),
    [
        (memory.desc((3, 2), "f32"), r"src has dims \(2, 3\), but dst has \(3, 2\)"),
        (memory.desc((2, 3), "f32", "any"), "dst has the layout any"),
        (memory.desc((2, 3), "f32", (0, 1)), "for inputs only"),
        (np.zeros((2, 3)), "must be a memory.desc"),
    ],
)
def test_refusals(dst, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"reorder: .*{message}"):
        reorder.primitive_desc(ENGINE, memory.desc((2, 3), "f32"), ENGINE, dst)


def test_attributes_beside_a_primitive_desc_are_not_ignored():
    desc = memory.desc((2,), "f32")
    pd = reorder.primitive_desc(ENGINE, desc, ENGINE, desc)
    with pytest.raises(jitdnn.InvalidArgumentsError, match="give attr to the primitive_desc"):
        reorder(pd, attr=jitdnn.primitive_attr())
