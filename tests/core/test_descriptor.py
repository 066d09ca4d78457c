import pickle
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from tests.core.layouts import offsets, tagged_descs


@pytest.mark.parametrize(
    ("dims", "tag", "padded", "strides", "size"),
    [
        ((2, 17, 5, 5), "aBcd8b", (2, 24, 5, 5), (600, 200, 40, 8), 4800),
        ((32, 20, 3, 3), "ABcd16b16a", (32, 32, 3, 3), (4608, 2304, 768, 256), 36864),
        ((2, 1, 4, 5), "acdb", (2, 1, 4, 5), (20, 1, 5, 1), 160),
        ((0, 3, 4), "abc", (0, 3, 4), (1, 4, 1), 0),
        ((3,), "A16a", (16,), (16,), 64),
        ((2, 3), "any", (2, 3), (), 0),
    ],
)
def test_layout_from_a_tag(dims, tag, padded, strides, size):
    desc = MemoryDesc(dims, "f32", tag)
    assert (desc.padded_dims, desc.strides, desc.get_size()) == (padded, strides, size)
    assert (desc.tag, desc.is_any) == (tag, tag == "any")
    assert repr(desc) == f"memory.desc({dims}, 'f32', {tag!r})"


@pytest.mark.parametrize(
    ("strides", "elements"), [((8, 1), 24), ((1, 1), 5), ((0, 1), 3), ((-3, 1), 9)]
)
def test_size_covers_every_element(strides, elements):
    desc = MemoryDesc((3, 3), "f64", strides)
    assert desc.get_size() == 8 * elements
    assert str(strides) in repr(desc)


def test_strings_are_read_in_dnnl_spelling_first():
    spellings = ["u8", "f16", np.float64, "int32", data_type.bf16.numpy_dtype]
    names = [MemoryDesc((1,), dtype).data_type.name for dtype in spellings]
    assert names == ["u8", "f16", "f64", "s32", "bf16"]


def test_zero_descriptor():
    assert MemoryDesc() == MemoryDesc((), "f32", "a") == MemoryDesc((2,), "f32", "undef")
    assert MemoryDesc().is_zero()
    assert (MemoryDesc().tag, MemoryDesc().is_any) == ("undef", False)


def test_equality_ignores_only_strides_that_address_nothing():
    def distinct(channels):
        descs = [MemoryDesc((2, channels, 4, 5), "f32", tag) for tag in ("nchw", "nhwc", "nChw8c")]
        return len(set(descs)), len({repr(desc.identity()) for desc in descs})

    assert (distinct(1), distinct(2)) == ((2, 2), (3, 3))
    assert MemoryDesc((1,), "f32", "any") != MemoryDesc((1,), "f32", "a")


def test_descriptors_are_immutable_and_pickle():
    desc = MemoryDesc(np.array([4, 32]), "bf16", "aB16b").submemory_desc((2, 16), (1, 16))
    assert {pickle.loads(pickle.dumps(desc))} == {desc}
    with pytest.raises(AttributeError):
        desc.dims = (8, 32)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((2, -1), "f32"), "negative"),
        (((2.0,), "f32"), "sequence of integers"),
        ((5, "f32"), "sequence of integers"),
        (((1,) * 13, "f32"), "rank 13"),
        (((2,),), "need a data type"),
        (((2,), None), "unsupported data type None"),
        (((2,), "int64"), "unsupported data type 'int64'"),
        (((2,), ">f4"), "native byte order"),
        (((2, 3), "f32", "nchw"), "has rank 4"),
        (((2, 3), "f32", (1,)), "1 strides"),
        (((2**32, 2**32), "u8"), "overflows"),
        (((2**54,), "f32", "any"), "overflows"),
        (((2**28, 2**28), "u8", (0, 0)), "overflows"),
        (((0, 2**60), "u8"), "overflows"),
        (((5,), "f32", (-(2**53),)), "overflows"),
        (((1,), "f32", (2**70,)), "overflows"),
        (((1,), "u8", f"A{2**56}a"), "overflows"),
    ],
)
def test_bad_descriptors_name_the_cause(arguments, cause):
    with pytest.raises(InvalidArgumentsError, match=cause):
        MemoryDesc(*arguments)


@given(tagged_descs())
def test_tag_describes_the_same_addresses(desc):
    assert np.array_equal(offsets(MemoryDesc(desc.dims, "f32", desc.tag)), offsets(desc))


@given(tagged_descs(), st.data())
def test_permuted_axes_keep_their_addresses(desc, data):
    order = data.draw(st.permutations(range(desc.ndims)))
    assert np.array_equal(offsets(desc.permute_axes(order)).transpose(order), offsets(desc))


@settings(max_examples=400)
@given(tagged_descs(), st.data())
def test_reshape_keeps_addresses_and_refuses_only_what_numpy_would_copy(desc, data):
    dims, rest = [], prod(desc.dims)
    for _ in range(data.draw(st.integers(0, 4))):
        dims.append(data.draw(st.sampled_from([n for n in range(1, 9) if rest % n == 0])))
        rest //= dims[-1]
    dims = data.draw(st.permutations([*dims, rest]))
    try:
        reshaped = desc.reshape(dims)
    except InvalidArgumentsError:
        if not desc.inner_blocks:
            array = np.ndarray(desc.dims, np.uint8, bytes(desc.get_size()), strides=desc.strides)
            assert not np.shares_memory(array, array.reshape(dims))
    else:
        assert np.array_equal(offsets(reshaped), offsets(desc).reshape(dims))
        assert reshaped.get_size() == desc.get_size()


def test_reshape_keeps_blocks():
    desc = MemoryDesc((2, 17, 4, 5), "f32", "nChw8c")
    assert desc.reshape((2, 17, 20, 1)) == MemoryDesc((2, 17, 20, 1), "f32", "nChw8c")
    with pytest.raises(InvalidArgumentsError, match="as many elements"):
        desc.reshape((2, 17))


def test_submemory_keeps_addresses_and_far_padding():
    parent = MemoryDesc((4, 20), "f32", "aB8b")
    inner, edge = parent.submemory_desc((2, 8), (1, 8)), parent.submemory_desc((2, 12), (1, 8))
    assert (inner.padded_dims, edge.padded_dims) == ((2, 8), (2, 16))
    assert np.array_equal(offsets(edge), offsets(parent)[1:3, 8:])
    assert edge.get_size() == 0
    with pytest.raises(InvalidArgumentsError, match="3:5 of dim 0"):
        parent.submemory_desc((2, 8), (3, 0))
    with pytest.raises(UnimplementedError, match="blocks of 8"):
        parent.submemory_desc((2, 8), (0, 4))
