"""Tensors of 4-bit integers: how they lie, and reorders to and from them."""

import pickle

import numpy as np
import pytest

import jitdnn
from jitdnn import (
    DST,
    SRC,
    InvalidArgumentsError,
    UnimplementedError,
    memory,
    reorder,
)
from tests.primitives.test_scales import ENGINE, check_reorder, md


def test_four_bits_lie_two_to_a_byte_with_the_low_half_first():
    tensor = memory(md((1, 3), "s4"), ENGINE)
    tensor.write([[1, -2, -8]])
    assert tensor.get_desc().get_size() == 2
    assert tensor.get_data_handle().tolist() == [0xE1, 0x08]
    assert pickle.loads(pickle.dumps(tensor)).numpy().tolist() == [[1, -2, -8]]
    assert not tensor.numpy().flags.writeable
    padded = memory(md((2, 3), "u4", "Ba2b"), ENGINE, np.uint8([0x21, 0x54, 0xF3, 0xF6]))
    assert padded.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]
    assert padded.get_data_handle().tolist() == [0x21, 0x54, 0x03, 0x06]
    with pytest.raises(InvalidArgumentsError, match="s4 cannot hold"):
        tensor.write(np.int8([[0, 8, 0]]))
    with pytest.raises(BufferError, match="two elements to a byte"):
        np.from_dlpack(tensor)
    with pytest.raises(UnimplementedError, match="s4 takes no gaps"):
        md((2, 4), "s4", (6, 1))
    with pytest.raises(UnimplementedError, match="submemories"):
        md((2, 4), "s4").submemory_desc((1, 4), (1, 0))


@pytest.mark.parametrize(
    ("src", "dst", "layout"), [("s8", "s4", "ab"), ("s4", "u4", "BA16b8a"), ("u4", "f32", "ba")]
)
def test_reorders_of_four_bits_saturate(src, dst, layout):
    check_reorder(md((9, 35), src), md((9, 35), dst, layout))


def test_a_sum_reads_a_result_of_four_bits_and_an_array_cannot_hold_one():
    src, dst = memory.from_numpy(np.float32([0.5, 1.5, np.nan])), memory(md((3,), "s4"), ENGINE)
    dst.write([-3, 7, 1])
    ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    ops.append_sum()
    attr.set_post_ops(ops)
    reorder(src, dst, attr)({SRC: src, DST: dst})
    assert dst.numpy().tolist() == [-2, 7, 0]
    with pytest.raises(InvalidArgumentsError, match="dst is an array, but s4"):
        reorder(src, dst, attr)({SRC: src, DST: np.zeros(3, np.int8)})
